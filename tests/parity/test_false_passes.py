"""Dumps in which no tensor is over its limit, or none is there to be, and which still must not pass."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests import hf_port
from tests.helpers import (
    LONG,
    SHORT,
    VERDICT_ONLY,
    checked,
    copy_model,
    dumped,
    editing_json,
    editing_tensors,
    faults_of,
    gguf,
    hf_model,
    keep_gates,
    model,
    rewritten,
)
from tests.planted import after, picking, planted_dump, repeat_guard
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.engines.engine import Job
from voxgate.engines.transcribe_cpp import TranscribeCpp
from voxgate.parity.report import summary
from voxgate.request import Request

CAPPED = Request(max_tokens=12)


def by_the_engine(name, kind, folder, request=None):
    file = gguf(name, kind)
    TranscribeCpp().run(Job(runtime.load(file).hp, load_audio(SHORT), request or Request(), file), folder)
    return folder


def statuses(report):
    return {gate.name: gate.status for gate in report.gates}


@pytest.mark.slow
def test_later_logits_that_no_tokens_could_give(tmp_path):
    def judged(logits):
        logits.astype(np.float32).tofile(tmp_path / "dec.logits_raw.gen8.f32")
        options = {"gguf": gguf("tiny-2507", "q8_0"), "gate": ["proj.out", "dec"], **VERDICT_ONLY}
        return statuses(checked("tiny-2507", candidate=tmp_path, **options))["dec.logits_raw.gen8"]

    by_the_engine("tiny-2507", "q8_0", tmp_path)
    assert judged(np.zeros(4096)) == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zeros", "noise", "stale"])
def test_wrong_logits_among_many_near_ties(kind, tmp_path, monkeypatch):
    """With room for one branch, every near-tie is dropped. Only logits that the head could give stay open."""
    keep_gates(dumped("2507", tmp_path), "dec.logits_raw", "dec.logits_raw.gen8")
    first = np.fromfile(tmp_path / "dec.logits_raw.f32", np.float32)
    wrong = {"zeros": 0 * first, "noise": np.random.default_rng(0).permutation(first), "stale": first}[kind]
    rewritten("dec.logits_raw.gen8", lambda _: wrong)(tmp_path)
    monkeypatch.setattr("voxgate.parity.measure.decoding.BRANCHES", 1)
    report = checked("2507", candidate=tmp_path, arithmetic="bf16", screen=False)
    assert report.verdict == ("inconclusive" if kind == "stale" else "fail")
    assert ("dump `tokens`" in " ".join(summary.explanation(report))) == (kind == "stale")


@pytest.mark.parametrize("name", ["2507", "2602"])
@pytest.mark.parametrize("text", ["", "An invented sentence."])
def test_right_first_logits_with_a_wrong_text(name, text, tmp_path):
    keep_gates(dumped(name, tmp_path), "dec.logits_raw", "text")
    (tmp_path / "text.txt").write_text(text)
    request = CAPPED if name == "2507" else Request()
    report = checked(name, candidate=tmp_path, arithmetic="bf16", request=request, screen=False)
    assert faults_of(report) == [("text", None)]


@pytest.fixture(scope="module")
def trained():
    return hf_model(model("trained-2507"), "bfloat16")


def judged_by_its_logits(hf, folder, **options):
    gates = hf_port.generated_gates(hf, model("trained-2507"), load_audio(SHORT), max_new_tokens=9, **options)
    hf_port.save(gates, folder, hf_port.LOGITS_ONLY)
    return checked("trained-2507", candidate=folder, arithmetic="bf16", request=Request(max_tokens=9), **VERDICT_ONLY)


@pytest.mark.slow
@pytest.mark.parametrize("skipped", ["enc.block.1.out", "dec.block.3.out"])
def test_a_skipped_block_under_a_wide_limit(skipped, trained, tmp_path):
    with hf_port.modules_by_gate(trained)[skipped].register_forward_hook(lambda _, inputs, __: inputs[0]):
        assert not judged_by_its_logits(trained, tmp_path).passed


@pytest.mark.slow
def test_a_port_that_always_takes_its_fifth_best_token(trained, tmp_path):
    class FifthBest(transformers.LogitsProcessor):
        def __call__(self, _, scores):
            return scores.scatter(1, scores.topk(4).indices, -torch.inf)

    report = judged_by_its_logits(trained, tmp_path, logits_processor=[FifthBest()])
    assert faults_of(report) == [("tokens", "tokens-not-argmax")]


def test_lost_near_ties_add_up(tmp_path):
    """Each token alone could be a near-tie, but no rounding loses all of them."""

    def second_best_when_close(loaded, _):
        def pick(hidden):
            top = loaded.dec.logits_raw(hidden[-1:])[0].topk(2)
            steps.append(top.values[0] - top.values[1])
            return [int(top.indices[int(len(steps) > 1 and steps[-1] < 0.04)])]

        steps, loaded.dec.pick = [], pick

    request = Request(max_tokens=200)
    keep_gates(planted_dump("2507", tmp_path, second_best_when_close, request=request), "dec.logits_raw", "tokens")
    (fault,) = checked("2507", candidate=tmp_path, arithmetic="bf16", screen=False).faults
    assert fault.gate == "tokens" and "not as often" in fault.message


@pytest.mark.parametrize(("share", "verdict"), [(0.05, "fail"), (0.0003, "inconclusive")])
def test_a_weak_block_is_ruled_out_by_replay_or_left_open(share, verdict, tmp_path, cli):
    source = copy_model("2602", tmp_path / "weak")
    with editing_tensors(source / "model.safetensors") as tensors:
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            weight = tensors[f"language_model.model.layers.1.{name}.weight"]
            weight[:] = weight * share
    hf = hf_model(source, "bfloat16")
    hf.model.language_model.layers[1].register_forward_hook(lambda _, inputs, __: inputs[0])
    hf_port.save(hf_port.generated_gates(hf, source, load_audio(SHORT)), tmp_path / "dump", hf_port.LOGITS_ONLY)
    options = ["--arithmetic", "bf16", "--no-screen", "--json", "r.json", "--junit", "r.xml"]
    result = cli("check", source, "--candidate", "dump", "--audio", SHORT, *options)
    report = json.loads(Path("r.json").read_text())
    assert (result.status, report["verdict"], report["passed"]) == (1, verdict, False)
    assert all(gate["rel_l2"] < gate["limit"] for gate in report["gates"] if gate["rel_l2"])
    assert "dec.block.1.out" in result.out and 'failures="0"' not in Path("r.xml").read_text()
    assert [(fault["cause"], fault["value"]) for fault in report["faults"]] == [("dec-block-skipped", 1)] * (
        share > 0.01
    )


def test_the_text_gate_judges_the_tokens_that_it_trusts(tmp_path):
    planted_dump("2507", tmp_path, picking(3, from_step=10))
    assert faults_of(checked("2507", candidate=tmp_path, gate=["text"])) == [("tokens", None)]


def test_a_port_that_only_calls_itself_cpp_is_held_to_float32(tmp_path):
    planted_dump("2507", tmp_path, lambda loaded, _: after(loaded.enc.block[1], lambda rows: rows * 1.0002))
    for sidecar in tmp_path.glob("*.json"):
        with editing_json(sidecar) as content:
            content["source"] = {"kind": "cpp"}
    report = checked("2507", candidate=tmp_path, screen=False)
    assert (report.arithmetic, report.first_failure) == ("f32", "enc.block.1.out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stream"), [("speaking-2507", False), ("speaking-2602", False), ("speaking-2602", True)]
)
def test_the_engines_text_is_compared(name, stream, tmp_path):
    text = by_the_engine(name, "auto", tmp_path, Request(stream=stream)) / "text.txt"
    assert statuses(checked(name, candidate=tmp_path, screen=False))["text"] == "pass"
    text.write_bytes(text.read_bytes().replace(b"gate", b"goat"))
    assert faults_of(checked(name, candidate=tmp_path, screen=False)) == [("text", None)]


@pytest.mark.slow
def test_a_repeat_guard_is_named_and_no_cap_is_advised(tmp_path):
    planted_dump("tiny-2507", tmp_path, repeat_guard(5), audio=LONG)
    keep_gates(tmp_path, "proj.out", "dec.logits_raw", "tokens")
    report = checked("tiny-2507", LONG, candidate=tmp_path, screen=False)
    assert faults_of(report) == [("tokens", "tokens-repeat-guard")]
    assert "--max-tokens" not in " ".join(summary.explanation(report))


def test_a_cap_where_a_known_guard_stops_decides_nothing(tmp_path):
    def verdict(count, stated=None):
        folder = shutil.copytree(whole, tmp_path / f"{count}-{stated}")
        rewritten("tokens", lambda ids: ids[:count])(folder)
        (folder / "tokens.json").write_text(json.dumps({"stop_reason": stated}))
        return checked(source, candidate=folder, request=Request(max_tokens=count), screen=False).verdict

    source = copy_model("2507", tmp_path / "stuck")
    with editing_tensors(source / "model-00001-of-00002.safetensors") as tensors:
        table = tensors["language_model.model.embed_tokens.weight"]
        table[:] = table[1500] * 1000  # so that it says one token for ever
    whole = hf_port.dump(source, load_audio(SHORT), tmp_path / "whole", max_new_tokens=12)
    keep_gates(whole, "dec.logits_raw", "tokens")
    assert [verdict(12), verdict(11), verdict(11, "max_tokens"), verdict(11, "repetition")] == [
        *("pass", "inconclusive", "pass", "fail")
    ]


def test_tokens_get_no_second_pass_where_the_dump_shows_one_pass(tmp_path):
    def second_best_once(loaded, _):
        def pick(hidden):
            top = loaded.dec.logits_raw(hidden[-1:])[0].topk(2)
            leads.append(float(top.values[0] - top.values[1]))
            close = [step for step, lead in enumerate(leads) if step > 8 and 0.12 < lead < 0.14]
            return [int(top.indices[int(close == [len(leads) - 1])])]

        leads, loaded.dec.pick = [], pick

    planted_dump("tiny-2602", tmp_path, second_best_once)
    assert faults_of(checked("tiny-2602", candidate=tmp_path, arithmetic="bf16", screen=False)) == [("tokens", None)]
