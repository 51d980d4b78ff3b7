"""The runtime beside transcribe.cpp, on the same file and cores: python -m benchmarks.speed"""

import json
import shutil
import struct
import sys
from functools import partial

import numpy as np

from benchmarks.common import benchmark, converted, key_changed, measure, voxgate
from voxgate.audio import load_audio

TOKENS, ROUNDS = 32, 2

# Timed without voxgate's imports. With a dump folder it stops once step 8 is there.
ENGINE = """
import os, sys, threading, time, transcribe_cpp as engine
gguf, samples, feed = sys.argv[1], open(sys.argv[2], "rb").read(), 4 * int(sys.argv[3])
session = engine.Model(gguf, backend="cpu").session(n_threads=os.cpu_count())
def watch(folder):
    while not os.path.exists(folder + "/dec.logits_raw.gen8.json"):
        time.sleep(0.05)
    os._exit(0)
if folder := os.environ.get("TRANSCRIBE_DUMP_DIR"):
    threading.Thread(target=watch, args=[folder], daemon=True).start()
if feed:
    stream = session.stream()
    for start in range(0, len(samples), feed):
        stream.feed(samples[start : start + feed])
    stream.finalize()
else:
    session.run(samples)
"""

# The best that these cores do in float32 multiply-adds on data in their first cache, and in reading memory.
LIMITS = """
import time, numba, torch
from voxgate.files.ggml import TYPES
from voxgate.runtime.kernels.panels import PANEL, add_product, aligned_zeros
from voxgate.runtime.kernels.products import Multiplier
def best(work):
    times = []
    for _ in range(12):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
@numba.njit(parallel=True)
def products(cores):
    for core in numba.prange(cores):
        matrix, panel, sums = aligned_zeros(12, 96), aligned_zeros(96, PANEL), aligned_zeros(12, PANEL)
        for _ in range(20000):
            add_product(matrix, panel, sums)
cores, large = numba.get_num_threads(), torch.ones(1 << 29)
weights, row = Multiplier(large.view(-1, 4096).numpy(), TYPES["F32"]), torch.ones(1, 4096).numpy()
reading = min(best(large.sum), best(lambda: weights(row)))
print(2 * 12 * 96 * PANEL * 20000 * cores / best(lambda: products(cores)), 4 * len(large) / reading)
"""


def engine(gguf, samples, feed=0, env=None):
    return measure(sys.executable, "-c", ENGINE, gguf, samples, feed, env=env)


def engine_for_32_tokens(gguf, samples, work):
    """It has no token cap: so the time to its first token, plus 31 steps as timed between its logit dumps."""
    dump = work / "dump"
    dump.mkdir()
    engine(gguf, samples, env={"TRANSCRIBE_DUMP_DIR": str(dump), "TRANSCRIBE_NO_REPETITION_GUARD": "1"})
    first, eighth = dump / "dec.logits_raw.f32", dump / "dec.logits_raw.gen8.f32"
    step, token = (eighth.stat().st_mtime - first.stat().st_mtime) / 8, int(np.fromfile(first, np.float32).argmax())
    shutil.rmtree(dump)

    def run():
        with key_changed(gguf, "tokenizer.ggml.eos_token_id", struct.pack("<I", token)):
            result = engine(gguf, samples)
        result.seconds += (TOKENS - 1) * step
        return result

    return run


def fastest(*runs):
    """Of each. They take turns, so that a slow spell of the machine meets them alike."""
    rounds = [[run() for run in runs] for _ in range(ROUNDS)]
    return [min(results, key=lambda result: result.seconds) for results in zip(*rounds, strict=True)]


def floor_seconds(gguf, limits, frames, prompt, steps):
    """If every product ran at the best rate, each step read its weights at memory speed, and nothing else took time."""
    from voxgate.files.gguf_file import GgufFile

    tensors = GgufFile(gguf).tensors
    head = "dec.output.weight" if "dec.output.weight" in tensors else "dec.token_embd.weight"
    encoder, decoder = ([t for name, t in tensors.items() if name.startswith(side)] for side in ("enc.bl", "dec.bl"))
    flop = sum(2 * rows * np.prod(t.shape) for rows, part in ((frames, encoder), (prompt, decoder)) for t in part)
    return flop / limits[0] + steps * sum(t.nbytes for t in [*decoder, tensors[head]]) / limits[1]


def report(label, gguf, ours, theirs, floor):
    print(
        f"{label}: {ours.seconds:.1f} s, {theirs.seconds / ours.seconds:.2f} times as fast as the engine "
        f"({theirs.seconds:.1f} s, {theirs.gigabytes:.1f} GB); {ours.seconds / floor:.2f} times the machine's floor "
        f"({floor:.1f} s); {ours.gigabytes:.2f} GB peak for a file of {gguf.stat().st_size / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    with benchmark(__doc__, "bf16", "q8_0", "q4_k_m", "stream") as (work, parts, audio):
        load_audio(audio).tofile(samples := work / "samples.f32")
        limits = [float(figure) for figure in measure(sys.executable, "-c", LIMITS).output.split()]
        print(f"limits: {limits[0] / 1e9:.0f} GFLOP/s, {limits[1] / 1e9:.0f} GB/s")
        for part in parts:
            streamed = part == "stream"
            gguf = converted("full-2602", "bf16", work) if streamed else converted("full-2507", part, work)
            request = ["--stream", "--stream-chunk-ms", 1000] if streamed else ["--max-tokens", TOKENS]
            ours, theirs = fastest(
                partial(voxgate, "transcribe", gguf, audio, "--format", "json", *request),
                partial(engine, gguf, samples, 16000) if streamed else engine_for_32_tokens(gguf, samples, work),
            )
            tokens = len(json.loads(ours.output)["tokens"])
            assert streamed or tokens == TOKENS, "the stand-in stopped early"
            frames, prompt, steps = (4 * (39 + tokens), 39, tokens) if streamed else (1500, 380, TOKENS - 1)
            floor = floor_seconds(gguf, limits, frames, prompt, steps)
            report(f"{gguf.stem}{', streamed' * streamed}", gguf, ours, theirs, floor)
