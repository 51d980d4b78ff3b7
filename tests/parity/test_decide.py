"""The rules of the verdict, on plain values."""

import ast
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

import voxgate
from voxgate.fixtures.shapes import SHAPES
from voxgate.model.gates import Graph
from voxgate.parity import decide
from voxgate.parity.allowances import Allowances
from voxgate.parity.result import Distance, Evidence, Fault, Report

GRAPH = Graph(SHAPES["tiny-2507"])
FIRST, SECOND, THIRD = (f"enc.block.{n}.out" for n in range(3))


def right(name, drift=1e-6):
    return Evidence(name, limit=2e-5, row_limit=1e-3, accumulated=Distance(drift, drift, 0, 0), within_limits=True)


def faulty(name, *causes, replayed=True):
    faults = tuple(Fault(name, "It is off.", (cause,) if cause else ()) for cause in causes)
    return Evidence(name, faults=faults, replayed=right(name) if replayed else None)


def statuses(*gates, allow=()):
    counted = decide.counted({gate.name: gate for gate in gates}, GRAPH, Allowances(allow))
    return [decide.status(gate) for gate in counted.values()]


def verdict(*gates, names=(FIRST, SECOND), **more):
    clip = decide.clip_result("a.wav", names, {gate.name: gate for gate in gates}, [], Allowances(()))
    return decide.verdict(Report("m", "port", "", order=names, clips=(clip,), **more))


def test_only_a_gate_within_its_limits_with_nothing_against_it_passes():
    for within, faults, inputs, is_open in product((False, True), repeat=4):
        gate = Evidence(SECOND, within_limits=within, open_question=is_open, wrong_inputs=(FIRST,) * inputs)
        gate = gate.with_unnamed_fault() if faults else gate
        assert decide.passes(gate) == (within and not (faults or inputs or is_open))
        assert gate.is_wrong == (decide.status(gate) in ("fail", "inherited"))
    assert decide.status(Evidence(FIRST)) == "fail"


def test_a_convention_clears_a_gate_only_if_its_replay_holds_and_no_fault_was_found():
    assert statuses(Evidence(FIRST, replayed=right(FIRST))) == ["pass"]
    assert statuses(Evidence(FIRST, replayed=Evidence(FIRST))) != ["pass"]
    assert statuses(faulty(FIRST, "enc-norm-eps")) == ["fail"]


def test_a_gate_inherits_only_a_drift_that_is_past_its_limits_and_unusual():
    assert statuses(faulty(FIRST, None), right(SECOND, 1e-5), right(THIRD, 1e-2)) == ["fail", "pass", "inherited"]
    assert statuses(right(FIRST, 1e-2), faulty(SECOND, None), right(THIRD, 2.9e-2))[2] == "pass"
    assert statuses(right(FIRST, 1e-2), faulty(SECOND, None), right(THIRD, 3.1e-2))[2] == "inherited"


def test_allowing_takes_every_fault_of_a_gate_by_name_and_a_replay():
    both = faulty(FIRST, "enc-norm-eps", "enc-gelu-tanh"), right(SECOND, 1e-2)
    assert statuses(*both, allow=["enc-norm-eps"]) == ["fail", "inherited"]
    assert statuses(*both, allow=["enc-*"]) == ["pass", "pass"]
    assert statuses(faulty(FIRST, None), allow=["*"]) == ["fail"]
    follower = Evidence(SECOND).following([FIRST])
    assert statuses(faulty(FIRST, "enc-norm-eps"), follower, allow=["*"]) == ["pass", "undecided"]


def test_the_verdict():
    assert verdict(right(FIRST)) == "pass"  # beside a gate that was not dumped
    assert verdict() == verdict(right(FIRST), replace(right(SECOND), open_question=True)) == "inconclusive"
    assert verdict(right(FIRST), Evidence(SECOND)) == verdict(right(FIRST), problems=("It crashed.",)) == "fail"
    assert verdict(right(FIRST), faults=(Fault(FIRST, "The file is wrong."),)) == "fail"
    assert Report("m", "port", "").verdict == "error"


@pytest.mark.parametrize("keyword", ["status", "verdict"])
def test_no_other_module_sets_one(keyword):
    """A result takes its status only by that keyword. A report's verdict is set once, to what `decide` gives."""
    found = set()
    for path in (Path(voxgate.__file__).parent / "parity").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        values = [ast.unparse(node.value) for node in nodes if isinstance(node, ast.keyword) and node.arg == keyword]
        found |= {path.name if path.name == "decide.py" else value for value in values}
    assert found == {"decide.py" if keyword == "status" else "decide.verdict(report)"}
