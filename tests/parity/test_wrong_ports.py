"""A wrong port never passes, and the failure says where and why."""

import json
import shutil

import numpy as np
import pytest

from tests import sensitivity
from tests.helpers import (
    LONG,
    SHORT,
    EditedGguf,
    checked,
    dumped,
    editing_json,
    excerpt,
    faults_of,
    gguf,
    keep_gates,
    model,
    rewritten,
    wav,
)
from tests.planted import BY_LABEL, PLANTS, after, masked, planted_dump
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.parity.catalogue.listed import REPLAYED
from voxgate.parity.check import check
from voxgate.parity.export import export_reference
from voxgate.parity.options import Options
from voxgate.parity.report import summary
from voxgate.parity.result import Status
from voxgate.request import Request
from voxgate.runtime.layers import Block, Linear

QUICK = [
    *("mel-window-symmetric (2507)", "mel-chunks-padded-alone (2507)", "padding-left-missing (2602)"),
    *("feed-context-lost (2602)", "enc-gelu-tanh and in the stem (2507)", "proj-gelu-tanh (2507)"),
    *("enc-bias-dropped in block 2 (2602)", "dec-rope-adjacent (2507)", "dec-norm-eps (2507)"),
    *("ada-stale-delay (2602)", "weight-scaled (2507)"),
    *("a matrix with one column lost (2507)", "head-tied (2507)", "dec-position-offset in the cache (2507)"),
    *(
        "prompt-begin-audio-missing (2507)",
        "a text token taken for a stop (2507)",
        "last syllable doubled at flush (2602)",
    ),
    "text-split-characters (2602)",
    *("padding-last-token-unfilled (2602)", "padding-right-miscounted (2602)"),
    *("enc-positions-16-bit (2507)", "tokens-not-argmax (2507)", "proj-pooled (2602)"),
]


@pytest.mark.parametrize("arithmetic", ["f32", pytest.param("ggml", marks=pytest.mark.slow)])
@pytest.mark.parametrize("label", QUICK)
def test_planted_faults(label, arithmetic):
    outcome = sensitivity.run(BY_LABEL[label], arithmetic)
    assert outcome.located and not outcome.misnamed and not outcome.surplus, str(outcome)
    assert outcome.named == bool(outcome.ids)


@pytest.mark.parametrize(("arithmetic", "gate"), [("f32", "dec.block.0.out"), ("ggml", "dec.out_before_head")])
def test_a_fault_that_the_blocks_drown_is_named_where_nothing_is_rounded(arithmetic, gate):
    report = sensitivity.run(BY_LABEL["dec-norm-eps (2602)"], arithmetic).report
    assert (report.first_failure, report.cause) == (gate, "dec-norm-eps")


def test_a_number_that_one_gate_shows_clearly_is_not_fitted_again_under_the_noise():
    (fault,) = sensitivity.run(BY_LABEL["enc-norm-eps (2602)"], "ggml").report.faults
    assert (fault.gate, fault.cause, fault.value) == ("enc.block.0.out", "enc-norm-eps", 1e-6)


def test_every_fault_that_a_check_screens_for_is_planted():
    assert {fault.id for fault in REPLAYED} <= {plant.name.split()[0] for plant in PLANTS}


@pytest.mark.slow
def test_a_fault_in_a_few_rows_is_not_cleared_on_a_sample_of_them(tmp_path):
    """The cache is trimmed after each token's four frames, so that they see 747 to 750 keys."""

    def in_bf16(loaded, _):
        sensitivity.round_like_ggml(loaded)
        for module in (module for module in loaded.modules() if isinstance(module, Linear | Block)):
            after(module, lambda rows: rows.bfloat16().float())

    planted_dump(
        "2602", tmp_path, masked("enc", lambda q, k, size: (k > q) | (k <= (q | 3) - size)), in_bf16, audio=LONG
    )
    report = checked("2602", LONG, candidate=tmp_path, arithmetic="bf16", gate=["enc"])
    assert faults_of(report) == [("enc.block.0.out", "enc-window-too-narrow")]


@pytest.mark.slow
def test_a_gate_fails_alike_whatever_else_is_selected(tmp_path):
    """Under rounding, this fault shows only in several blocks together."""
    patches = BY_LABEL["enc-norm-eps (2507)"].patch, lambda loaded, _: sensitivity.round_like_ggml(loaded)
    options = Options(
        model("2507"), audio=[SHORT], candidate=planted_dump("2507", tmp_path, *patches), arithmetic="ggml"
    )
    assert faults_of(check(options, ["enc.block.0.out"])) == [("enc.block.0.out", "enc-norm-eps")]


@pytest.mark.slow
@pytest.mark.parametrize(("side", "row"), [("enc", 750), ("dec", 300)])
def test_a_window_one_too_wide_fails_at_its_row(side, row):
    report = sensitivity.run(BY_LABEL[f"{side}-window-too-wide (2602)"], "f32").report
    assert (report.first_failure, report.faults[0].first_row) == (f"{side}.block.0.out", row)
    assert report.cause == f"{side}-window-too-wide"


@pytest.mark.slow
def test_a_runtime_fault_still_fails_on_four_bits():
    from dataclasses import replace

    outcome = sensitivity.run(replace(BY_LABEL["enc-gelu-tanh (2507)"], model="wide-2507"), "f32", "q4_k_m")
    assert outcome.located and outcome.named


@pytest.mark.slow
def test_the_engine_ignores_the_decoder_window_offline_only():
    report = checked("2602", LONG, engine="transcribe-cpp")
    (fault,) = report.faults
    assert (fault.gate, fault.first_row, fault.cause, fault.blame) == (
        "dec.block.0.out",
        300,
        "dec-window-ignored",
        "port",
    )
    assert checked("2602", LONG, engine="transcribe-cpp", request=Request(stream=True)).passed


WRONG_FILES = {
    "dec-norm-eps": ("dec.block.0.out", lambda file: file.set("decoder.rms_norm_eps", 1e-6)),
    "dec-rope-theta": ("dec.block.0.out", lambda file: file.set("decoder.rope_theta", 1e4)),
    "mel-window-symmetric": ("enc.mel.in", lambda file: file.change(lambda _: np.hanning(400), "frontend.window")),
    None: ("enc.block.1.out", lambda file: file.change(lambda rows: rows[::-1], "enc.blocks.1.ffn.fc2.weight")),
}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["runtime", "transcribe-cpp"])
@pytest.mark.parametrize("cause", WRONG_FILES)
def test_a_wrong_file_is_blamed_and_not_the_port(cause, engine, tmp_path):
    gate, edit = WRONG_FILES[cause]
    edit(file := EditedGguf(gguf("2507")).as_another_tools())
    report = checked("2507", gguf=file.write(tmp_path / "wrong.gguf"), engine=engine)
    assert [(fault.gate, fault.cause, fault.blame) for fault in report.faults] == [(gate, cause, "file")]
    assert f"The file is at fault, not {engine}" in next(summary.explanation(report))
    assert next(result for result in report.gates if result.wrong).name == gate


def test_one_wrong_block_stands_alone(tmp_path):
    WRONG_FILES[None][1](file := EditedGguf(gguf("2507")))
    statuses = {gate.name: gate.status for gate in checked("2507", gguf=file.write(tmp_path / "wrong.gguf")).gates}
    assert [gate for gate, status in statuses.items() if status is Status.FAIL] == ["enc.block.1.out"]
    assert [statuses[gate] for gate in ("enc.block.0.out", "dec.token_emb", "enc.block.2.out", "dec.logits_raw")] == [
        *["pass"] * 2,
        *["inherited"] * 2,
    ]


@pytest.mark.parametrize(
    "edit", [lambda file: file.tensors.pop("enc.conv.0.bias"), lambda file: file.set("frontend.center", False)]
)
def test_a_file_that_cannot_run_is_a_failure_and_no_error(edit, cli, tmp_path):
    edit(file := EditedGguf(gguf("2507")))
    result = cli("check", model("2507"), "--gguf", file.write(tmp_path / "wrong.gguf"))
    assert result.status == 1 and "The file is at fault" in result.out


def sidecar(**changes):
    def damage(folder):
        with editing_json(folder / "enc.out.json") as content:
            content.update(changes)

    return damage


def from_other_audio(folder):
    dumped("2507", folder, wav(folder.parent / "other.wav", load_audio(SHORT)[::-1]))


def from_the_reference(folder):
    shutil.rmtree(folder)
    export_reference(model("2507"), SHORT, folder, Request(max_tokens=3))


def one_nan(rows):
    rows[7, 3] = np.nan
    return rows


# fmt: off
BAD_DUMPS = {
    "holds no gates": (None, keep_gates),
    "own reference wrote": (None, from_the_reference),
    "It is missing": ("dec.logits_raw", lambda folder: keep_gates(folder, "enc.mel.in")),
    "NaN or infinity in 1 of 1500 rows, from row 7": ("enc.out", rewritten("enc.out", one_nan)),
    "enc.out.f32 is truncated": ("enc.out", lambda folder: (folder / "enc.out.f32").write_bytes(bytes(1001))),
    "[1500, 48] in enc.out.json is wrong": ("enc.out", sidecar(shape=[1500, 48])),
    "It has the shape [3000, 48], not [time, 96]": ("enc.out", sidecar(shape=[3000, 48])),
    "dtype is 'f16'": ("enc.out", sidecar(dtype="f16")),
    "has no enc.out.json": ("enc.out", lambda folder: (folder / "enc.out.json").unlink()),
    "It is transposed": ("enc.out", rewritten("enc.out", np.transpose)),
    "lie in the order [width, time]": ("enc.out", rewritten("enc.out", lambda rows: rows.T.reshape(rows.shape))),
    "376 audio placeholders for 375": ("prompt.ids", rewritten("prompt.ids", lambda ids: np.insert(ids, 9, 24))),
    "It has 750 of 1500 rows, and all 750 agree": ("enc.out", rewritten("enc.out", lambda rows: rows[:750])),
    "It has the shape [0, 96]": ("enc.out", rewritten("enc.out", lambda rows: rows[:0])),
    "not a whole .npy": ("enc.out", rewritten("enc.out", lambda rows: rows.astype(object))),
    "made from other audio?": ("enc.mel.in", from_other_audio),
    "no token ids": ("tokens", rewritten("tokens", lambda ids: ids + 0.5)),
    "Token 11 is": ("tokens", rewritten("tokens", lambda ids: np.append(ids[:-1], 1234))),
}
# fmt: on


@pytest.mark.parametrize("message", BAD_DUMPS)
def test_a_bad_dump_gets_its_own_message(message, cli, tmp_path):
    gate, damage = BAD_DUMPS[message]
    damage(dumped("2507", tmp_path / "dump"))
    result = cli("check", model("2507"), "--candidate", "dump", "--audio", SHORT, "--no-screen", "--json", "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (result.status, report["passed"], report["first_failure"]) == (1, False, gate)
    assert report["cause"] in (None, "tap-wrong-tensor")
    assert message in result.out


@pytest.mark.slow
def test_one_wrong_row_fails_though_the_tensor_is_within_its_limit(tmp_path):
    rewritten("enc.block.2.out", lambda rows: rows * np.where(np.arange(1500) == 9, 1.01, 1)[:, None])(
        dumped("2507", tmp_path)
    )
    result = next(
        gate for gate in checked("2507", candidate=tmp_path, arithmetic="ggml", screen=False).gates if gate.wrong
    )
    assert (result.name, result.first_row) == ("enc.block.2.out", 9) and result.error.rel_l2 < result.limit


def test_a_wrong_step_fails_without_ids(tmp_path):
    rewritten("dec.logits_raw.gen8", lambda logits: logits * 1.01)(dumped("2507", tmp_path))
    keep_gates(tmp_path, "dec.logits_raw", "dec.logits_raw.gen8")
    assert checked("2507", candidate=tmp_path).first_failure == "dec.logits_raw.gen8"


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", ["f32", "ggml"])
@pytest.mark.parametrize("name", ["speaking-2507", "speaking-2602"])
def test_text_is_judged_without_ids(name, arithmetic, tmp_path):
    keep_gates(dumped(name, tmp_path, request=Request()), "dec.logits_raw", "text")
    said, statuses = (tmp_path / "text.txt").read_text(encoding="utf-8"), []
    for text in (said, said.replace("gate", "goat"), said[:-8], said + " Again.", ""):
        (tmp_path / "text.txt").write_text(text, encoding="utf-8")
        statuses.append(checked(name, candidate=tmp_path, arithmetic=arithmetic, screen=False).gates[-1].status)
    assert statuses == ["pass", *["fail"] * 4]


def test_a_file_that_cannot_run_the_second_clip(cli, tmp_path):
    file = EditedGguf(gguf("2602")).as_another_tools()
    file.set("decoder.rope_theta", 1e4)
    file.set("decoder.max_position_embeddings", 200)
    result = cli("check", model("2602"), "--gguf", file.write(tmp_path / "wrong.gguf"), "--no-screen")
    assert result.status == 1 and "dec-rope-theta" in result.out and "could not be run on long.wav" in result.out


def test_a_forgotten_file_is_hinted_at(tmp_path):
    runtime.transcribe(runtime.load(gguf("2602", "q8_0")), load_audio(SHORT), dump=tmp_path)
    assert "pass --gguf" in " ".join(summary.explanation(checked("2602", candidate=tmp_path)))


def test_selected_gates(cli, tmp_path):
    def status(*patterns, options=()):
        selection = [part for pattern in patterns for part in ("--gate", pattern)]
        return cli("check", model("2507"), "--candidate", "dump", "--audio", SHORT, "--no-screen", *selection, *options)

    keep_gates(dumped("2507", tmp_path / "dump"), "enc.mel.in", "enc.block.0.out")
    assert [status(*patterns).status for patterns in ([], ["enc.*"], ["enc.block.0"], ["enc", "dec"])] == [1, 0, 0, 1]
    halfway = status("enc.*", "proj.out").out
    assert "FAIL at proj.out" in halfway and "did not dump them: enc.block.1.out," in halfway
    status("encoder.*").refused("matches no gate")
    # A gate that is left out still feeds the one after it, and the report says so.
    dumped("2507", tmp_path / "dump", excerpt(1))
    assert "other gates were recomputed from them: dec.block.2.out." in status("dec.out_before_head").out
    assert status("dec.logits_raw").status == 0
    assert status("enc.mel.in", "dec.logits_raw", options=["--no-naming"]).status == 1
