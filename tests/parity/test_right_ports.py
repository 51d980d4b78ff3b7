"""A right port never fails."""

import numpy as np
import pytest
import torch

from tests import hf_port
from tests.helpers import (
    FAMILIES,
    LONG,
    SHORT,
    assert_passes,
    checked,
    dumped,
    excerpt,
    gguf,
    keep_gates,
    model,
)
from tests.planted import after
from tests.sensitivity import round_like_ggml
from voxgate import api, runtime
from voxgate.audio import load_audio
from voxgate.convert.presets import PRESETS
from voxgate.engines.engine import Job
from voxgate.engines.transcribe_cpp import TranscribeCpp
from voxgate.model.gates import Graph
from voxgate.parity.result import Status
from voxgate.request import Request

ENGINE = {"engine": "transcribe-cpp"}


def assert_every_gate_holds_at_float32(report):
    assert_passes(report)
    assert {gate.status for gate in report.gates} == {Status.PASS}
    measured = [gate for gate in report.gates if gate.error]
    assert max(max(gate.limit, gate.accumulated.rel_l2) for gate in measured) <= 2e-5
    assert max(gate.row_limit for gate in measured) <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "clip"), [("tiny-2507", SHORT), ("tiny-2602", LONG)])
def test_the_runtime_at_the_real_depth(name, clip):
    report = checked(name, clip)
    assert_every_gate_holds_at_float32(report)
    assert [gate.name for gate in report.gates] == Graph(api.open_checkpoint(name).hp).names


@pytest.mark.slow
@pytest.mark.parametrize(
    "asked", [Request(), Request(language="hi"), Request(target_language="de"), Request(prompt="[AUDIO]  12")]
)
def test_every_2507_mode(asked):
    assert_every_gate_holds_at_float32(checked("2507", LONG, request=asked, screen=False))


@pytest.mark.slow
@pytest.mark.parametrize("delay", [80, 480, 2400])
@pytest.mark.parametrize(("clip", "stream"), [(SHORT, False), (LONG, False), (LONG, True)])
def test_every_delay(delay, clip, stream):
    report = checked("2602", clip, request=Request(delay_ms=delay, stream=stream, stream_chunk_ms=170), screen=False)
    assert_every_gate_holds_at_float32(report)
    assert ("stream.logits_raw.gen8" in [gate.name for gate in report.gates]) == stream
    assert any("Not exercised: no " in note for note in report.notes) == (clip == SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, ENGINE], ids=["runtime", "engine"])
def test_trained_weights(options):
    assert_passes(checked("trained-2507", screen=bool(options), **options))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, ENGINE], ids=["runtime", "engine"])
def test_models_that_speak_and_stop(family, options):
    report = checked(f"speaking-{family}", **options)
    assert_passes(report)
    assert report.gates[-1].status is Status.PASS


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "samples", [np.zeros(9000), np.ones(1), 3 * np.sign(np.sin(np.arange(9000)))], ids=["silence", "one", "loud"]
)
def test_odd_audio(family, samples, tmp_path):
    from tests.helpers import wav

    assert_passes(checked(family, wav(tmp_path / "odd.wav", samples)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stream"), [("tiny-2507", False), ("tiny-2602", False), ("tiny-2602", True)])
def test_the_engine_at_the_real_depth(name, stream):
    report = checked(name, request=Request(stream=stream), **ENGINE)
    assert_passes(report)
    compared = {gate.name: gate.accumulated.rel_l2 for gate in report.gates if gate.accumulated}
    assert max(compared.values()) < 1e-2
    assert f"{'stream' if stream else 'dec'}.logits_raw.gen8" in compared


@pytest.mark.slow
@pytest.mark.parametrize("asked", [Request(language="fr"), Request(translate=True), Request(prompt="Who  speaks?")])
def test_the_engine_over_two_chunks_in_f32(asked):
    """Only its F16 sums in a decoding step are left to round, and they are what the imitation must foresee."""
    assert_passes(checked("2507", LONG, request=asked, build=api.Build("f32"), screen=False, **ENGINE))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind.lower() for kind in PRESETS])
@pytest.mark.parametrize("name", ["wide-2602", "2507"], ids=["rows of 256", "other rows"])
def test_every_preset_in_the_runtime_and_the_engine(name, kind):
    report = checked(name, excerpt(1), gguf=gguf(name, kind), screen=False)
    assert_every_gate_holds_at_float32(report)
    logits = next(gate for gate in report.gates if gate.name == "dec.logits_raw")
    if kind.startswith("q"):
        assert logits.quantisation.rel_l2 > 50 * logits.limit and logits.quantised_logits.kl_divergence > 0
    assert_passes(checked(name, excerpt(1), gguf=gguf(name, kind), screen=kind == "q4_k_m", **ENGINE))


def test_the_engine_runs_a_file_of_mixed_types():
    mixed = api.Build("q4_k_m", ["enc.*=q8_0", "*.attn.k.*=f16", "dec.blocks.1.ffn.*=q6_k", "*.2.ffn.down.*=q5_0"])
    assert_passes(checked("wide-2602", excerpt(1), build=mixed, screen=False, **ENGINE))


@pytest.mark.parametrize("stream", [False, True])
def test_a_folder_that_the_engine_dumped_needs_no_options(stream, tmp_path):
    job = Job(runtime.load(gguf("2602")).hp, load_audio(SHORT), Request(stream=stream), gguf("2602"))
    TranscribeCpp().run(job, tmp_path)
    report = checked("2602", candidate=tmp_path)
    assert_passes(report)
    assert report.arithmetic == "ggml"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("dtype", "arithmetic"), hf_port.ARITHMETICS.items())
def test_plain_transformers(family, attention, dtype, arithmetic, tmp_path):
    cap = 12 if family == "2507" else None
    hf_port.dump(model(family), load_audio(SHORT), tmp_path, dtype, attention, max_new_tokens=cap)
    report = checked(family, candidate=tmp_path, arithmetic=arithmetic, request=Request(max_tokens=cap))
    assert_passes(report)
    assert [entry.cause for entry in report.accepted] == ["last-position-unrun"] * (family == "2602")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "gates", [[], ["dec.logits_raw.gen8", "text"], ["enc.block.1.out", "dec.audio_injected", "dec.block.1.out"]]
)
def test_sparse_dumps(family, gates, tmp_path):
    keep_gates(dumped(family, tmp_path), "dec.logits_raw", *gates)
    report = checked(family, candidate=tmp_path, request=Request(max_tokens=12 if family == "2507" else None))
    assert_passes(report)
    assert {gate.name for gate in report.gates if gate.status is Status.PASS} - {"tokens"} == {"dec.logits_raw", *gates}


def test_a_port_that_takes_the_other_side_of_a_near_tie(tmp_path):
    def overturn(logits):
        best = logits[0].topk(2)
        leads.append(float(best.values[0] - best.values[1]))
        if len(leads) > 1 and leads[-1] < 0.02 <= min(leads[1:-1], default=1):  # the first one only
            logits[0, best.indices] = best.values.flip(0)

    loaded, leads = runtime.load(gguf("2507")), []
    round_like_ggml(loaded)
    after(loaded.dec.logits_raw, overturn)
    runtime.transcribe(loaded, load_audio(SHORT), Request(max_tokens=40), dump=tmp_path, dump_steps=range(40))
    tie = next(step for step, lead in enumerate(leads) if step and lead < 0.02)
    assert_passes(checked("2507", candidate=tmp_path, arithmetic="ggml", screen=False))
    keep_gates(tmp_path, "dec.logits_raw", f"dec.logits_raw.gen{tie - 1}", f"dec.logits_raw.gen{tie + 2}", "text")
    report = checked("2507", candidate=tmp_path, arithmetic="ggml", screen=False, request=Request(max_tokens=40))
    assert_passes(report)
    assert {gate.name: gate.status for gate in report.gates}[f"dec.logits_raw.gen{tie + 2}"] is Status.PASS


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("name", "kind"), [("2507", "auto"), ("wide-2602", "q4_k_m")])
def test_cuda(name, kind):
    assert_passes(checked(name, LONG, gguf=gguf(name, kind), request=Request(device="cuda")))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs there to be no GPU")
def test_cuda_is_refused_without_a_gpu(cli):
    cli("transcribe", gguf("2507"), SHORT, "--device", "cuda").refused("no cuda device")
    cli("check", model("2507"), "--device", "cuda").refused("no cuda device")
