"""One run shows every fault, each once and with its own cause."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import (
    SHORT,
    EditedGguf,
    accepted_by,
    assert_passes,
    checked,
    dumped,
    faults_of,
    gguf,
    model,
    rewritten,
)
from tests.planted import PLANTS, after, planted_dump, right_padding, skewed, tanh_gelu, unfilled
from voxgate.parity.catalogue.registry import FAULTS
from voxgate.parity.report import summary

BY_LABEL = {plant.label: plant for plant in PLANTS}
# Plants that can go together. Those of one group change the same weights or code, so one would undo another.
# fmt: off
GROUPS = {
    "2507": [
        ["mel-window-symmetric", "mel-natural-log"], ["mel-filterbank-htk"], ["prompt-begin-audio-missing"],
        ["enc-positions-missing", "enc-positions-16-bit"], ["enc-gelu-tanh"], ["enc-query-unscaled"],
        ["proj-gelu-tanh", "proj-frame-order reversed"], ["audio-rounded-to-bf16"],
        ["dec-rope-theta", "dec-rope-adjacent"], ["dec-gate-up-swapped", "dec-norms-swapped"], ["dec-norm-eps"],
        ["a matrix with one column lost"], ["head-tied"], ["tokens-not-argmax"],
    ],
    "2602": [
        ["mel-window-symmetric", "mel-filterbank-unnormalised"], ["padding-right-missing", "padding-left-missing"],
        ["stem-gelu-tanh"], ["enc-rope-theta", "enc-gate-up-swapped"], ["enc-bias-dropped in block 2"],
        ["proj-frame-order by channel"], ["audio-spliced"], ["dec-query-scaled-twice", "dec-rope-theta"],
        ["ada-scale-missing", "ada-sines-first"], ["dec-norm-eps"], ["prompt-one-short"],
    ],
}
# fmt: on


def planted_together(seed, folder):
    draw, family = random.Random(seed), list(GROUPS)[seed % 2]
    plants = [BY_LABEL[f"{draw.choice(group)} ({family})"] for group in draw.sample(GROUPS[family], draw.randint(2, 4))]
    file = EditedGguf(gguf(family))
    for edit in filter(None, (plant.edit for plant in plants)):
        edit(file)
    patches = filter(None, (plant.patch for plant in plants))
    planted_dump(family, folder / "dump", *patches, file=file.write(folder / "wrong.gguf"))
    ids = (plant.name.split()[0] for plant in plants)
    return family, [(plant.gate, id if id in FAULTS else None) for plant, id in zip(plants, ids, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_two_to_four_faults_at_once(seed, tmp_path):
    family, planted = planted_together(seed, tmp_path)
    report = checked(family, candidate=tmp_path / "dump")
    assert sorted(faults_of(report), key=str) == sorted(planted, key=str)
    assert [fault.gate for fault in report.faults] == sorted((gate for gate, _ in planted), key=report.order.index)


def skewing(*modules):
    def patch(loaded, _):
        for name in modules:
            after(loaded.get_submodule(name), skewed())

    return patch


@pytest.mark.slow
def test_an_unknown_mistake_in_every_block_is_one_fault_and_in_some_blocks_several(tmp_path):
    planted_dump(
        "2507", tmp_path, skewing(*(f"dec.block.{n}.ffn" for n in range(3)), "enc.block.0.ffn", "enc.block.2.ffn")
    )
    gates = ["enc.block.0.out", "enc.block.2.out", "dec.block.0.out"]
    assert faults_of(checked("2507", candidate=tmp_path)) == [(gate, None) for gate in gates]


@pytest.mark.slow
def test_a_fault_of_the_decoding_step_shows_beside_a_named_one_in_the_blocks(tmp_path):
    patches = (BY_LABEL[f"{name} (2507)"].patch for name in ("dec-kv-heads-tiled", "dec-position-offset in the cache"))
    report = checked("2507", candidate=planted_dump("2507", tmp_path, *patches))
    assert faults_of(report) == [
        ("dec.block.0.out", "dec-kv-heads-tiled"),
        ("dec.logits_raw.gen1", "dec-position-offset"),
    ]


def test_a_gate_inherits_only_from_its_ancestors(tmp_path):
    rewritten("prompt.ids", lambda ids: ids + 0.5)(dumped("2602", tmp_path))
    rewritten("enc.mel.in", lambda mel: mel[:, :785] * np.where(np.arange(785) < 263, 1, 1.1))(tmp_path)
    prompt, mel, *_ = checked("2602", candidate=tmp_path).faults
    assert (prompt.gate, mel.gate, mel.first_row, mel.cause) == ("prompt.ids", "enc.mel.in", 263, None)
    assert mel.message.startswith("It has 785 of 792 frames, wrong from frame 263.") and mel.blame == "dump"


def test_an_absurd_input_blames_nothing_after_it(tmp_path):
    def garbage(loaded, _):
        after(loaded.proj, lambda rows: rows.index_fill(0, rows.new_tensor([len(rows) - 1]).long(), 3e30))

    report = checked("2602", candidate=planted_dump("2602", tmp_path, garbage))
    assert faults_of(report) == [("proj.out", None)] and "far too large" in report.faults[0].message


def test_the_stages_after_a_wrong_length_are_judged_on_that_length(tmp_path):
    report = checked("2602", candidate=planted_dump("2602", tmp_path, unfilled, skewing("dec.block.1.ffn")))
    assert faults_of(report) == [("enc.mel.in", "padding-last-token-unfilled"), ("dec.block.1.out", None)]
    assert report.faults[0].message == "It has 786 of 792 frames, and all 786 agree."


def test_a_mel_one_token_short_is_a_fault_if_a_token_is_lost(tmp_path):
    (fault,) = checked("2602", candidate=planted_dump("2602", tmp_path, right_padding(10))).faults
    assert (fault.gate, fault.cause, fault.value) == ("enc.mel.in", "padding-right-miscounted", 16)
    assert not checked("2602", candidate=tmp_path, gate=["enc.mel.in"]).passed


@pytest.mark.slow
@pytest.mark.parametrize("family", ["2507", "2602"])
def test_an_allowed_fault_is_replayed_and_the_rest_is_judged_as_tightly(family, tmp_path):
    kept = [tanh_gelu("enc", "proj"), BY_LABEL["dec-kv-heads-tiled (2507)"].patch]
    allow = ["*-gelu-tanh", "dec-kv-*"]
    report = checked(family, candidate=planted_dump(family, tmp_path, *kept), allow=allow)
    assert_passes(report)
    assert {"stem-gelu-tanh", "proj-gelu-tanh", "dec-kv-heads-tiled"} <= set(accepted_by(report))
    assert max(gate.limit for gate in report.gates if gate.error) == 2e-5
    assert faults_of(checked(family, candidate=tmp_path, allow=allow[:1])) == [
        ("dec.block.0.out", "dec-kv-heads-tiled")
    ]

    planted_dump(family, tmp_path, *kept, lambda loaded, _: after(loaded.proj, skewed(1.0002)))
    assert faults_of(checked(family, candidate=tmp_path, allow=allow)) == [("proj.out", None)]


@pytest.mark.slow
def test_every_view_shows_every_fault(cli, tmp_path):
    planted_dump("tiny-2602", tmp_path / "dump", right_padding(5), tanh_gelu("proj"), skewing("dec.block.20.ffn"))
    views = ["--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--html", "r.html"]
    arguments = ["check", model("tiny-2602"), "--candidate", "dump", "--audio", SHORT, "--no-screen"]
    result = cli(*arguments, *views)
    report = json.loads(Path("r.json").read_text())
    assert [[fault[key] for key in ("gate", "cause", "value", "weight", "blame")] for fault in report["faults"]] == [
        ["enc.mel.in", "padding-right-miscounted", 11, None, "port"],
        ["proj.out", "proj-gelu-tanh", None, None, "port"],
        ["dec.block.20.out", None, None, None, "port"],
    ]
    assert (report["verdict"], report["first_failure"], report["causes"]) == (
        "fail",
        "enc.mel.in",
        ["padding-right-miscounted"],
    )
    for view in (result.out, *(Path(name).read_text() for name in views[3::2])):
        assert all(line in view for line in ("1. enc.mel.in", "2. proj.out", "3. dec.block.20.out"))
    assert "enc.block.0-31.out" in result.out and "enc.block.7.out" not in result.out
    assert "enc.block.7.out" in cli(*arguments, "--verbose").out


@pytest.mark.slow
def test_a_wrong_tensor_is_named_beside_the_ports_own_fault(tmp_path):
    (file := EditedGguf(gguf("2507"))).change(lambda rows: rows[::-1], "enc.blocks.1.ffn.fc2.weight")
    path = file.write(tmp_path / "wrong.gguf")
    report = checked("2507", gguf=path, candidate=planted_dump("2507", tmp_path / "d", tanh_gelu("proj"), file=path))
    found = [(fault.gate, fault.blame, fault.weight) for fault in report.faults]
    assert found == [("enc.block.1.out", "file", "enc.blocks.1.ffn.fc2.weight"), ("proj.out", "port", None)]
    assert "The file is at fault as well" in next(summary.explanation(report))
