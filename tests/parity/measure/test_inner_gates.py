"""Gates inside a block or the stem: any of them may be dumped, and a fault is then placed at one operation."""

import numpy as np
import pytest

from tests.generated import drawing, trial
from tests.generated.plants import Plant
from tests.generated.sources import Source
from tests.helpers import FAMILIES, SHORT, accepted_by, assert_passes, checked, gguf, model, relative
from tests.planted import after, planted_dump, skewed
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.files.dumps import Dump
from voxgate.model.gates import inner_gates
from voxgate.parity.export import export_reference
from voxgate.parity.result import Status
from voxgate.request import Request

PLACES = ["enc.conv", "enc.block.0", "dec.block.1", "dec.block.2"]


def names_of(report):
    return {gate.name for gate in report.gates}


@pytest.mark.slow
@pytest.mark.parametrize(("arithmetic", "adjacent_pairs"), [("f32", False), ("ggml", True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_passes_at_every_inner_gate(family, arithmetic, adjacent_pairs):
    right = Plant(Source(family), "nothing", lambda port: None, "dec.block.0.out")
    report = trial.judge(right, arithmetic, PLACES, adjacent_pairs).report
    assert_passes(report)
    compared = {gate.name for gate in report.gates if gate.status is Status.PASS}
    assert compared >= set(inner_gates(right.source.hp, PLACES))
    assert ("rope-pairs" in accepted_by(report)) == adjacent_pairs


@pytest.mark.parametrize("family", FAMILIES)
def test_the_runtime_and_the_reference_give_them_on_request(family, tmp_path):
    request = Request(max_tokens=2) if family == "2507" else Request(stream=True, stream_chunk_ms=700)
    loaded = runtime.load(gguf(family))
    runtime.transcribe(loaded, load_audio(SHORT), request, dump=tmp_path / "ours", dump_inner=PLACES)
    export_reference(model(family), SHORT, tmp_path / "theirs", request, inner=PLACES)
    ours, theirs = Dump(tmp_path / "ours"), Dump(tmp_path / "theirs")
    wanted = inner_gates(loaded.hp, PLACES)
    assert ours.names & set(inner_gates(loaded.hp)) == set(wanted)
    assert max(relative(ours.read(name), theirs.read(name)) for name in wanted) < 2e-5


def test_they_are_listed_only_if_dumped_or_asked_for(cli, tmp_path):
    cli("transcribe", gguf("2602"), SHORT, "--dump", "dump", "--inner", "enc.block.1.attn.v")
    judged = {"candidate": tmp_path / "dump", "screen": False}
    statuses = {gate.name: gate.status for gate in checked("2602", **judged, inner=["enc.block.1.ffn.in"]).gates}
    inner = {name: status for name, status in statuses.items() if ".attn." in name or ".ffn." in name}
    assert inner == {"enc.block.1.attn.v": "pass", "enc.block.1.ffn.in": "absent"}
    assert names_of(checked("2602", **judged, gate=["enc.block.1"])) == {"enc.block.1.attn.v", "enc.block.1.out"}
    assert checked("2602", **judged, gate=["enc.block.1.ffn"]).first_failure == "enc.block.1.ffn.in"
    assert names_of(checked("2602", gate=["enc.block.1.attn.k_rot"])) == {"enc.block.1.attn.k_rot"}
    cli("check", model("2602"), "--inner", "enc.block.9").refused("matches no inner gate")
    cli("transcribe", gguf("2602"), SHORT, "--inner", "enc").refused("needs --dump")


@pytest.mark.slow
def test_an_unexplained_block_lists_the_gates_to_dump_next(tmp_path):
    planted_dump("2602", tmp_path, lambda loaded, _: after(loaded.enc.block[1].ffn, skewed()))
    (fault,) = checked("2602", candidate=tmp_path, gate=["enc"]).faults
    assert "enc.block.1.attn.q_rot" in fault.message and "enc.block.1.ffn.out" in fault.message


def test_a_named_fault_is_placed_at_its_operation_and_listed_once():
    seed = next(seed for seed in range(99) if "theta" in drawing.kind_of(seed, "2602"))
    plant = drawing.plant(seed, "2602")
    place = plant.gate.removesuffix(".out")
    score = trial.judge(plant, inner=[place], adjacent_pairs=True)
    assert score.named and [fault.gate for fault in score.report.faults] == [f"{place}.attn.q_rot"]


@pytest.mark.slow
def test_q_and_k_must_be_in_the_same_order(tmp_path):
    runtime.transcribe(
        runtime.load(gguf("2602")), load_audio(SHORT), dump=tmp_path, dump_inner=["enc.block.0.attn.[qk]"]
    )
    keys = Dump(tmp_path).read("enc.block.0.attn.k")
    np.ascontiguousarray(keys.reshape(len(keys), -1, 2, 24).swapaxes(2, 3)).tofile(tmp_path / "enc.block.0.attn.k.f32")
    report = checked("2602", candidate=tmp_path, gate=["enc"])
    assert (report.first_failure, report.faults[0].blame) == ("enc.block.0.attn.k", "dump")
