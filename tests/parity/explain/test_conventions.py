"""What right ports really do is accepted, with a line that says so. Each case is modelled on a published port."""

import math

import numpy as np
import pytest
import torch

from tests import hf_port
from tests.helpers import (
    LONG,
    SHORT,
    EditedGguf,
    accepted_by,
    as_a_ports,
    assert_passes,
    checked,
    copy_model,
    dumped,
    editing_tensors,
    faults_of,
    gguf,
    hf_inputs,
    hf_model,
    keep_gates,
    model,
    rewritten,
)
from tests.planted import after, before, planted_dump, skewed, tanh_gelu, wrap
from tests.sensitivity import round_like_ggml
from voxgate.api import Build
from voxgate.audio import load_audio
from voxgate.convert.verify import verify_files
from voxgate.files.dumps import Dump
from voxgate.parity.reference.prompts import Prompter
from voxgate.parity.report import summary
from voxgate.runtime import layers

PROMPT = 39  # of a Realtime model


def like_ggml(model, _):
    round_like_ggml(model)


def direct_dft(model, _):
    angles = 2 * math.pi * torch.outer(torch.arange(400.0), torch.arange(201.0)) / 400
    mel = model.enc.mel

    def energies(frames):
        frames = frames * mel.window
        return ((frames @ angles.cos()).square() + (frames @ angles.sin()).square()) @ mel.filterbank.T

    mel._energies = energies


@pytest.mark.parametrize("with_mel", [True, False])
def test_a_direct_dft(with_mel, tmp_path):
    planted_dump("2602", tmp_path, direct_dft)
    if not with_mel:
        keep_gates(tmp_path, *Dump(tmp_path).names - {"enc.mel.in"})
    report = checked("2602", candidate=tmp_path)
    assert_passes(report)
    assert accepted_by(report) == ["direct-dft"] and any("direct DFT" in line for line in summary.remarks(report))
    assert max(gate.limit for gate in report.gates if "block" in gate.name) == 2e-5


def test_a_direct_dft_hides_no_fault(tmp_path):
    planted_dump("2602", tmp_path, direct_dft, tanh_gelu("enc.embedder"))
    keep_gates(tmp_path, *Dump(tmp_path).names - {"enc.mel.in"})
    assert faults_of(checked("2602", candidate=tmp_path)) == [("enc.embedder.out", "stem-gelu-tanh")]


def test_a_mel_stored_by_frame(tmp_path):
    rewritten("enc.mel.in", lambda mel: mel.T[None])(dumped("2602", tmp_path))
    report = checked("2602", candidate=tmp_path, screen=False)
    assert report.passed and accepted_by(report) == ["mel-by-frame"]


@pytest.mark.parametrize(("family", "first"), [("2602", PROMPT - 1), ("2507", -1)])
def test_a_last_norm_on_only_the_rows_that_give_logits(family, first, tmp_path):
    rewritten("dec.out_before_head", lambda rows: rows[first:])(dumped(family, tmp_path))
    report = checked(family, candidate=tmp_path, screen=False)
    assert report.passed and "logit-rows-only" in accepted_by(report)
    rewritten("dec.out_before_head", lambda rows: rows * 1.001)(tmp_path)
    assert checked(family, candidate=tmp_path, screen=False).first_failure == "dec.out_before_head"


@pytest.mark.parametrize("listed", [True, False])
def test_the_last_positions_token(listed, tmp_path):
    hidden = torch.tensor(Dump(as_a_ports(dumped("2602", tmp_path))).read("dec.out_before_head")[-1])
    ranked = hf_model(model("2602")).lm_head(hidden).argsort(descending=True).tolist()
    tokens = Dump(tmp_path).read("tokens").astype(int).tolist()
    for last, verdict in ((ranked[0], "pass"), (next(token for token in ranked[1:] if token > 1300), "fail")):
        (tmp_path / "text.txt").write_bytes(Prompter(model("2602") / "tekken.json").text([*tokens, last]).encode())
        keep_gates(tmp_path, *Dump(tmp_path).names - {"tokens"})
        if listed:
            np.save(tmp_path / "tokens.npy", [*tokens, last])
        report = checked("2602", candidate=tmp_path, screen=False)
        assert report.verdict == verdict and ("last-position-token" in accepted_by(report)) == report.passed


@pytest.fixture(scope="module")
def says_eos(tmp_path_factory):
    """speaking-2602, with EOS in the place of its comma."""
    source = copy_model("speaking-2602", tmp_path_factory.mktemp("eos") / "model")
    with editing_tensors(source / "model.safetensors") as tensors:
        table = tensors["language_model.model.embed_tokens.weight"]
        table[[2, 1044]] = table[[1044, 2]]
    return source


@pytest.mark.parametrize("listed", ["with its EOS", "without its EOS", "as text only"])
def test_stopping_at_eos(listed, says_eos, tmp_path):
    gates = hf_port.generated_gates(hf_model(says_eos), says_eos, load_audio(SHORT))
    assert gates["tokens"][-1] == 2 and gates["text"].strip() == "Every gate holds"
    if listed == "without its EOS":
        gates["tokens"] = gates["tokens"][:-1]
    hf_port.save(gates, tmp_path, ["dec.logits_raw", "text"] if listed == "as text only" else hf_port.FULL)
    report = checked(says_eos, candidate=tmp_path, screen=False)
    assert_passes(report)
    assert ("stops-at-eos" in accepted_by(report)) == (listed != "as text only")


def test_an_encoder_that_stops_at_eos_is_judged_alone_on_the_files_own_decoder(says_eos, monkeypatch, tmp_path):
    """On other weights than the port's, the decoder might not say EOS there."""
    hf_port.dump(says_eos, load_audio(SHORT), tmp_path)
    asked = []
    monkeypatch.setattr(
        "voxgate.parity.check.verify_files", lambda *given: asked.append(given[2]) or verify_files(*given)
    )
    assert_passes(checked(says_eos, candidate=tmp_path, build=Build("f32"), gate=["enc"], screen=False))
    assert asked == [None]


def test_stopping_where_there_is_no_eos_is_no_convention(tmp_path):
    hf_port.dump(model("speaking-2602"), load_audio(SHORT), tmp_path, max_new_tokens=18)
    assert not checked("speaking-2602", candidate=tmp_path, screen=False).passed


@pytest.mark.slow
def test_logits_from_the_cached_pass_and_blocks_from_a_second(tmp_path):
    source, samples = model("tiny-2602"), load_audio(SHORT)
    hf = hf_model(source, "bfloat16")
    gates, inputs = hf_port.generated_gates(hf, source, samples), hf_inputs(source, samples)
    inputs["input_ids"] = torch.cat([gates["prompt.ids"], gates["tokens"]])[None]
    hf.set_attn_implementation("eager")  # so that the second pass rounds otherwise on any processor
    for gate, module in hf_port.modules_by_gate(hf).items():
        after(module, lambda rows, gate=gate: gates.update({gate: rows.float().flatten(0, -2)}))
    before(hf.model.language_model.layers[0], lambda rows: gates.update({"dec.audio_injected": rows[0].float()}))
    with torch.no_grad():
        hf(**inputs | {"input_features": inputs["input_features"].bfloat16()}, use_cache=False)
    report = checked("tiny-2602", candidate=hf_port.save(gates, tmp_path), arithmetic="bf16", screen=False)
    assert_passes(report)
    assert "second-pass" in accepted_by(report)

    # No pass could feed the head an input that moves these few logits alone.
    rewritten("dec.logits_raw", lambda logits: logits - 0.25 * (np.arange(4096) < 30))(tmp_path)
    assert checked("tiny-2602", candidate=tmp_path, arithmetic="bf16", screen=False).first_failure == "dec.logits_raw"


def test_f16_sums_for_the_text_after_the_audio(tmp_path):
    def attend(original, q, k, v, mask):
        mixed = original(q, k, v, mask)
        if mask is None or q.shape[1] < 100:
            return mixed
        k, v = (part.repeat_interleave(len(q) // len(k), 0) for part in (k, v))
        shares = (q[:, -2:] @ k.mT / q.shape[2] ** 0.5 + mask[-2:]).softmax(-1)
        peak, total = shares.amax(-1, keepdim=True), torch.zeros_like(mixed[:, -2:])
        for n in range(k.shape[1]):
            total = (total + (shares / peak)[..., n, None] * v[:, None, n]).half().float()
        return torch.cat([mixed[:, :-2], total * peak], 1)

    def short_batch(_, patcher):
        wrap(patcher, layers, "attend", attend)

    file = gguf("2507", "f32")
    planted_dump("2507", tmp_path, short_batch, audio=LONG, file=file)
    report = checked("2507", LONG, candidate=tmp_path, gguf=file, arithmetic="ggml", screen=False)
    assert_passes(report)
    assert "short-batches" in accepted_by(report)


def arm_convolutions(model, _):
    """Products of F16 weights, summed in F16 in eight lanes."""

    def multiply(conv, x):
        weights = conv.matrix.rows(torch.arange(conv.matrix.shape[0]))
        total = torch.zeros(len(x), len(weights), 8, dtype=torch.float16)
        for start in range(0, x.shape[1], 8):
            lanes = slice(start, start + 8)
            total = (total + x[:, None, lanes].half().float() * weights[:, lanes]).half()
        return total.float().sum(-1) + conv.bias

    for conv in model.enc.embedder.convs:
        conv.forward = lambda x, conv=conv: multiply(conv, x)


def in_bf16(*modules):
    def patch(model, _):
        for name in modules:
            after(model.get_submodule(name), lambda rows: rows.bfloat16().float())

    return patch


def f16_cache(model, patcher):
    wrap(patcher, layers, "attend", lambda attend, q, k, v, mask: attend(q, k.half().float(), v.half().float(), mask))


def bf16_ada_scales(model, patcher):
    for block in model.dec.block:
        before(block.ada, lambda condition: condition.bfloat16().float())
        for layer in block.ada.children():
            after(layer, lambda rows: rows.bfloat16().float())
    scales = model.dec.ffn_scales
    model.dec.ffn_scales = lambda delay: [scale.bfloat16().float() for scale in scales(delay)]


# fmt: off
COARSER = {
    "ARM": ("wide-2602", [like_ggml, arm_convolutions], "ggml", "enc.embedder.out", "ggml-arm"),
    "ggml": ("2602", [like_ggml], "f32", "enc.embedder.out", "ggml"),
    "a bf16 decoder": ("2507", [in_bf16("proj", "dec.block.0", "dec.block.1")], "enc=bf16", "dec.block.0.out", "bf16"),
    "an F16 cache": ("2602", [f16_cache], "f32", "enc.block.0.out", "f16"),
    "bf16 ada scales": ("2602", [bf16_ada_scales], "f32", "dec.block.0.out", "enc=f32,dec=bf16"),
}
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize("case", COARSER)
def test_coarser_rounding_is_named_with_an_option_that_passes(case, tmp_path):
    name, patches, declared, gate, true = COARSER[case]
    report = checked(name, candidate=planted_dump(name, tmp_path, *patches), arithmetic=declared)
    assert faults_of(report) == [(gate, "rounding-coarser")]
    option = report.faults[0].remedy.rpartition("pass --arithmetic ")[2].removesuffix(".")
    assert option == true or case in ("ggml", "an F16 cache")
    assert_passes(checked(name, candidate=tmp_path, arithmetic=option))


@pytest.mark.slow
@pytest.mark.parametrize(("patches", "arithmetic", "excess"), [([], "f32", 1.004), ([like_ggml], "ggml", 1.04)])
def test_a_small_fault_is_not_taken_for_rounding(patches, arithmetic, excess, tmp_path):
    def slightly_wrong(model, _):
        after(model.dec.block[1].ffn, skewed(excess))

    report = checked("2602", candidate=planted_dump("2602", tmp_path, *patches, slightly_wrong), arithmetic=arithmetic)
    assert faults_of(report) == [("dec.block.1.out", None)]
    assert not any(hint in " ".join(summary.explanation(report)) for hint in ("--arithmetic", "other audio"))


def test_a_16_bit_table_is_right_in_16_bit_arithmetic(tmp_path):
    (file := EditedGguf(gguf("2507"))).change(lambda table: table.astype(np.float16), "enc.pos_emb.weight")
    planted_dump("2507", tmp_path / "dump", file=file.write(tmp_path / "f16.gguf"))
    assert_passes(checked("2507", candidate=tmp_path / "dump", arithmetic="f16"))


@pytest.mark.parametrize("machine", ["x86_64", "aarch64", "arm64"])
def test_a_live_engine_chooses_its_processors_arithmetic(machine, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    report = checked("2602", engine="transcribe-cpp", gate=["enc.embedder"], screen=False)
    assert report.arithmetic == ("ggml" if machine == "x86_64" else "ggml-arm")
