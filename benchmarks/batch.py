"""Batches and drafts on full-2602, beside plain decoding: python -m benchmarks.batch"""

import random
import sys
import time
from unittest import mock

import soundfile

from benchmarks.common import VOXGATE, benchmark, converted, measure, snapshot, voxgate
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.model.vocabulary import STREAMING_PAD
from voxgate.support.process import tune

CLIPS, PAD_SHARE = 8, 0.65
DELAY = "--delay-ms", 2400  # transcribe.cpp has no other offline
ENGINE = """
import os, sys, soundfile, transcribe_cpp as engine
model = engine.Model(sys.argv[1], backend="cpu")
assert model.capabilities.supports_spec_decode
clips = [soundfile.read(path, dtype="float32")[0] for path in sys.argv[2:]]
assert all(result.text for result in model.session(n_threads=os.cpu_count()).run_batch(clips, spec_k_drafts=1))
"""


def batch(gguf, audio, work):
    """The earlier commit took recordings one by one, so one of its runs stands for each of the eight."""
    samples, clips = load_audio(audio), [work / f"clip{n}.wav" for n in range(CLIPS)]
    for n, path in enumerate(clips):
        soundfile.write(path, samples[n * 100 :] * (1 - n / 10), 16000)
    together = voxgate("transcribe", gguf, *clips, *DELAY)
    with snapshot(work) as before:
        env = {"PYTHONPATH": str(before / "src")}
        measure(*VOXGATE, "transcribe", converted("wide-2602", "bf16", work), audio, env=env, cwd=before)  # compiles
        single = measure(*VOXGATE, "transcribe", gguf, audio, *DELAY, env=env, cwd=before)
    ratio = together.seconds / (CLIPS * single.seconds)
    print(
        f"{CLIPS} clips: {together.seconds:.0f} s and {together.gigabytes:.1f} GB, "
        f"{ratio:.2f} times {CLIPS} single runs before ({single.seconds:.0f} s each)"
    )
    engine = measure(sys.executable, "-c", ENGINE, gguf, *clips)
    print(f"that is {together.seconds / engine.seconds:.2f} times transcribe.cpp's run_batch ({engine.seconds:.0f} s)")


def with_pads(model):
    """Random weights give no pads, so they are put in at positions drawn independently. Real ones come in runs."""
    forward, pick, positions = model.dec.forward, model.dec.pick, []

    def noting(steps):
        hidden = forward(steps)
        positions.append(steps[0].past.position)
        return hidden

    def padded(hidden):
        picks = enumerate(pick(hidden), positions[-1] - len(hidden))
        return [STREAMING_PAD if random.Random(at).random() < PAD_SHARE else token for at, token in picks]

    return mock.patch.multiple(model.dec, forward=noting, pick=padded)


def drafts(gguf, audio, work):
    model, samples = runtime.load(gguf), load_audio(audio)

    def timed(draft):
        started = time.perf_counter()
        return runtime.transcribe(model, samples, draft=draft).tokens, time.perf_counter() - started

    runtime.transcribe(model, samples[:1600])
    with with_pads(model):
        tokens, plain = timed(None)
        share = tokens.count(STREAMING_PAD) / len(tokens)
        for label, draft in ((f"pads, {share:.0%} of the tokens", ()), ("the whole transcript", tokens)):
            found, seconds = timed(draft)
            assert found == tokens
            print(f"drafting {label}: {seconds / plain:.2f} times plain decoding ({plain:.0f} s)")
    print(f"a transcript that misses every token: {timed([0] * len(tokens))[1] / plain:.2f} times plain decoding")


if __name__ == "__main__":
    tune()
    with benchmark(__doc__, "batch", "drafts") as (work, parts, audio):
        for part in parts:
            {"batch": batch, "drafts": drafts}[part](converted("full-2602", "bf16", work), audio, work)
