"""`--allow-gate` accepts one gate whatever it holds, and nothing else."""

import json

import pytest
import torch

from tests import hf_port, rounding_ports
from tests.helpers import SHORT, VERDICT_ONLY, assert_passes, checked, hf_model, keep_gates, model
from voxgate.errors import VoxgateError
from voxgate.parity.check import check
from voxgate.parity.options import Options
from voxgate.parity.report.data import as_json, as_junit

NAME = "speaking-2602"


def bent(*gates):
    """A deviation that has no name."""
    hf = hf_model(model(NAME))
    modules = hf_port.modules_by_gate(hf) | {"dec.logits_raw": hf.lm_head}
    for gate in gates:
        modules[gate].register_forward_hook(lambda _, __, rows: rows + 0.05 * torch.sin(rows))
    return hf


def test_the_gate_is_accepted_with_its_error_and_the_rest_is_judged_from_it(tmp_path):
    rounding_ports.dump(bent("enc.block.1.out"), NAME, tmp_path)
    (fault,) = checked(NAME, candidate=tmp_path, **VERDICT_ONLY).faults
    report = checked(NAME, candidate=tmp_path, allow_gate=[fault.gate])
    assert_passes(report)
    found = json.loads(as_json(report))
    (gate,) = (gate for gate in found["gates"] if gate["status"] != "pass" and gate["rel_l2"])
    (entry,) = (entry for entry in found["accepted"] if entry["gate"] == "enc.block.1.out")
    assert (gate["name"], gate["status"]) == ("enc.block.1.out", "allowed")
    assert entry["value"] == gate["rel_l2"] > gate["limit"]
    assert f"{gate['rel_l2']:.1e}" in entry["message"]
    assert 'failures="0"' in as_junit(report) and '<skipped message="allowed: It is off by' in as_junit(report)


def test_it_does_not_cover_the_same_deviation_elsewhere(tmp_path):
    rounding_ports.dump(bent("enc.block.0.out", "enc.block.1.out"), NAME, tmp_path)
    report = checked(NAME, candidate=tmp_path, allow_gate=["enc.block.0"], **VERDICT_ONLY)
    assert [fault.gate for fault in report.faults] == ["enc.block.1.out"]


def test_logits_can_be_allowed_while_the_tokens_are_judged(tmp_path):
    rounding_ports.dump(bent("dec.logits_raw"), NAME, tmp_path)
    assert_passes(checked(NAME, candidate=tmp_path, allow_gate=["dec.logits_raw"], screen=False))
    for name in ("tokens.npy", "text.txt"):
        (tmp_path / name).unlink()
    report = checked(NAME, candidate=tmp_path, allow_gate=["dec.logits_raw"], screen=False)
    assert not report.passed and "at least one" in report.problems[0]


@pytest.mark.parametrize(
    ("patterns", "said"), [(["*"], "at least one"), (["dec.*", "tokens", "text"], "at least one"), (["mel"], "no gate")]
)
def test_patterns_that_are_refused(patterns, said, tmp_path):
    with pytest.raises(VoxgateError, match=said):
        checked(NAME, SHORT, candidate=tmp_path, allow_gate=patterns)


def test_text_that_fits_allowed_tokens_proves_nothing_by_itself(tmp_path):
    options = {"candidate": rounding_ports.dump(bent(), NAME, tmp_path), "allow_gate": ["dec.logits_raw", "tokens"]}
    assert_passes(checked(NAME, **options, **VERDICT_ONLY))
    keep_gates(tmp_path, "dec.logits_raw", "tokens", "text")
    assert "nothing tests the decoder" in checked(NAME, **options, **VERDICT_ONLY).problems[0]


def test_pytest_may_select_only_allowed_gates(tmp_path):
    dump = rounding_ports.dump(bent("dec.logits_raw"), NAME, tmp_path)
    options = Options(model(NAME), audio=[SHORT], candidate=dump, allow_gate=["dec.logits_raw"], **VERDICT_ONLY)
    report = check(options, focus=["dec.logits_raw"])
    assert not report.problems and report.gates[-1].is_right_for_its_input
