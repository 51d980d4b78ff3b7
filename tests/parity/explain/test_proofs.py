"""A convention that widens a limit must be proved or declared, and no gate that holds may refute a cause."""

import numpy as np
import pytest
import torch

from tests import hf_port
from tests.helpers import (
    LONG,
    SHORT,
    VERDICT_ONLY,
    accepted_by,
    assert_passes,
    checked,
    dumped,
    faults_of,
    gguf,
    hf_model,
    keep_gates,
    model,
    rewritten,
)
from tests.planted import BY_LABEL, after, planted_dump, wrap
from voxgate.audio import load_audio
from voxgate.files.dumps import Dump
from voxgate.parity.catalogue.registry import FAULTS
from voxgate.parity.explain import screening
from voxgate.parity.explain.signatures import GateSample, Replays
from voxgate.request import Request
from voxgate.runtime import layers


def with_noise(share):
    def change(rows):
        noise = np.random.default_rng(0).standard_normal(rows.shape)
        return rows + share * noise * np.sqrt((rows**2).mean(-1, keepdims=True))

    return change


@pytest.mark.slow
def test_logits_that_are_off_in_a_port_of_one_pass(tmp_path):
    """The head reads a changed input, so it could have given these logits in another pass."""

    def changed(_, inputs):
        return torch.tensor(with_noise(0.03)(inputs[0].float().numpy())).bfloat16()

    hf = hf_model(model("tiny-2602"), "bfloat16")
    hf.lm_head.register_forward_pre_hook(changed)
    hf_port.save(hf_port.generated_gates(hf, model("tiny-2602"), load_audio(SHORT)), tmp_path)
    options = {"candidate": tmp_path, "arithmetic": "bf16", "gate": ["dec.logits_raw"], "screen": False}
    (fault,) = checked("tiny-2602", **options, naming=False).faults
    assert fault.gate == "dec.logits_raw" and "pass --allow second-pass" in fault.message
    declared = checked("tiny-2602", **options, allow=["second-pass"])
    assert declared.passed and "second-pass" in accepted_by(declared)


def summed_in_f16(rows):
    """As ggml's flash attention does, in those rows of the decoder's prompt."""

    def attend(original, q, k, v, mask):
        mixed = original(q, k, v, mask)
        if mask is None or q.shape[1] < 100:
            return mixed
        k, v = (part.repeat_interleave(len(q) // len(k), 0) for part in (k, v))
        scores = q[:, rows] @ k.mT / q.shape[2] ** 0.5 + mask[rows]
        peak, weights, total = scores[..., :1], 0, torch.zeros_like(mixed[:, rows])
        for score, value in zip(scores.split(1, -1), v.split(1, 1), strict=True):
            decay, peak = (peak - peak.maximum(score)).exp(), peak.maximum(score)
            weights = weights * decay + (score - peak).exp()
            total = ((total * decay).half() + (score - peak).exp() * value).half().float()
        mixed[:, rows] = total / weights
        return mixed

    return lambda _, patcher: wrap(patcher, layers, "attend", attend)


def in_ggml(folder, **options):
    return checked("2507", LONG, candidate=folder, gguf=gguf("2507", "f32"), arithmetic="ggml", gate=["dec"], **options)


@pytest.mark.parametrize("rows", [slice(-2, None), slice(None)], ids=["short-batches", "all-batches"])
def test_f16_sums_are_proved_for_the_rows_that_have_them(rows, request, tmp_path):
    planted_dump("2507", tmp_path, summed_in_f16(rows), audio=LONG, file=gguf("2507", "f32"))
    report = in_ggml(tmp_path, **VERDICT_ONLY)
    assert_passes(report)
    assert set(accepted_by(report)) == {"short-batches", request.node.callspec.id}


@pytest.mark.parametrize("patches", [[], [summed_in_f16(slice(-2, None))]], ids=["no such sums", "in the last rows"])
def test_f16_sums_excuse_no_error_in_a_long_prompt(patches, tmp_path):
    def slightly_wrong(loaded, _):
        after(loaded.dec.block[1].attn, lambda rows: torch.tensor(with_noise(0.01)(rows.numpy())).float())

    planted_dump("2507", tmp_path, *patches, slightly_wrong, audio=LONG, file=gguf("2507", "f32"))
    assert in_ggml(tmp_path, **VERDICT_ONLY).first_failure == "dec.block.1.out"


def test_an_error_in_the_mel_is_no_direct_dft(tmp_path):
    def off_where_there_is_sound(mel):
        return np.where(mel.std(0) > 0.01, with_noise(6e-5)(mel.T).T, mel)

    rewritten("enc.mel.in", off_where_there_is_sound)(dumped("2602", tmp_path))
    (fault,) = checked("2602", candidate=tmp_path, gate=["enc.mel.in"], **VERDICT_ONLY).faults
    assert "pass --allow direct-dft" in fault.message


@pytest.mark.slow
@pytest.mark.parametrize(("filling", "cause"), [("floor", "chunk-silent"), ("natural log", None)])
def test_a_mel_that_passed_is_not_blamed_for_its_second_chunk(filling, cause, tmp_path):
    def second_chunk(mel):
        later = mel.min().expand_as(mel[3000:]) if filling == "floor" else natural[3000:]
        return torch.cat([mel[:3000], later])

    natural_log = BY_LABEL["mel-natural-log (2507)"].patch
    natural = torch.tensor(Dump(planted_dump("2507", tmp_path / "ln", natural_log, audio=LONG)).read("enc.mel.in").T)
    folder = planted_dump("2507", tmp_path / "dump", lambda loaded, _: after(loaded.enc.mel, second_chunk), audio=LONG)
    rewritten("enc.mel.in", lambda mel: mel[:, :3000])(folder)
    keep_gates(folder, "enc.mel.in", "proj.out")
    report = checked("2507", LONG, candidate=folder, gate=["enc", "proj"], request=Request(max_tokens=12), screen=False)
    assert faults_of(report) == [("proj.out", cause)]


@pytest.mark.parametrize(("shares", "verdict"), [((1, 1), "present"), ((2, 0), "cannot tell")])
def test_gates_that_only_average_to_a_signature_do_not_have_its_fault(shares, verdict):
    def sample(share):
        clean, signature, *noises = torch.randn(9, 50, 64) * torch.tensor([1] + [1e-3] * 8)[:, None, None]
        found, *imitations = (clean + noise for noise in noises)
        return GateSample("gate", Replays(found + share * signature, clean, imitations, {form: clean + signature}))

    torch.manual_seed(0)
    form = FAULTS["mel-natural-log"].forms[0]
    assert screening._verdict(list(map(sample, shares)), form, []) == verdict
