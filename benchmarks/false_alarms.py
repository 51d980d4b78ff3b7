"""Right ports must pass, over many seeds and clips: python -m benchmarks.false_alarms"""

import shutil
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from statistics import median
from unittest import mock

import numpy as np
import soundfile

from benchmarks import trained
from benchmarks.common import benchmark
from benchmarks.held_out import held_out_checks
from benchmarks.skipped_blocks import remembering_stages
from tests import hf_port
from voxgate import api
from voxgate.audio import load_audio
from voxgate.fixtures.build import build
from voxgate.fixtures.probes import clip_path
from voxgate.parity.check import check
from voxgate.parity.explain import skipped_blocks
from voxgate.parity.options import Options
from voxgate.parity.report.data import verdict_text
from voxgate.request import Request

SEEDS = 10
REQUESTS = {
    "2507": [Request(), Request(language="en"), Request(target_language="fr")],
    "2602": [Request(), Request(), Request(stream=True)],
}


def excerpt(seed, longest_seconds, path):
    """Another stretch of speech at another loudness for each seed. The last is as long as allowed."""
    random, speech = np.random.default_rng(seed), load_audio(clip_path("long"))
    length = int(16000 * (longest_seconds if seed == SEEDS - 1 else random.uniform(1, longest_seconds / 2)))
    start = random.integers(len(speech) - length)
    soundfile.write(path, speech[start : start + length] * random.uniform(0.2, 1), 16000)
    return path


def engine_reports(name, work):
    """Each seed has other weights, and trained-2507 also another type."""
    for seed in range(SEEDS):
        source = build(name, work / "seeded", seed)
        # The engine is truly wrong past sharp-2602's decoder window, which 18 s reach.
        audio = excerpt(seed, 17 if name == "sharp-2602" else 32, work / "excerpt.wav")
        kind = ["bf16", "bf16", "q8_0", "q4_k_m"][seed % 4] if name == "trained-2507" else "auto"
        options = {"build": api.Build(kind), "request": REQUESTS[name[-4:]][seed % 3], "engine": "transcribe-cpp"}
        yield f"seed {seed}, {kind}", check(Options(source, audio=[audio], **options))
        shutil.rmtree(source)


def transformers_reports(name, work):
    """Each clip in three types, with both kinds of attention."""
    source, cap = api.locate(name).folder, 32 if name.endswith("2507") else None
    for seed, (dtype, arithmetic), attention in product(range(SEEDS), hf_port.ARITHMETICS.items(), ("eager", "sdpa")):
        audio = excerpt(seed, 32, work / "excerpt.wav")
        dump = hf_port.dump(source, load_audio(audio), work / "dump", dtype, attention, max_new_tokens=cap)
        options = {"candidate": dump, "arithmetic": arithmetic, "request": Request(max_tokens=cap)}
        yield f"clip {seed}, {dtype}, {attention}", check(Options(source, audio=[audio], **options))
        shutil.rmtree(dump)


def reports_on_each_set(name, work):
    """Real ports in float32, bf16 and ggml. The lopsided fine-tunes take other adapters and clips in turn."""
    for seed in range(SEEDS if name == "lopsided" else 1):
        source = trained.source(f"{name}-{seed}" if name == "lopsided" else name, work)
        audio = excerpt(seed, 24, work / f"excerpt-{seed}.wav")
        sets = trained.gate_sets(api.open_checkpoint(source).hp)
        for gates, patterns in sets.items():
            ggml = "transcribe.cpp, Q8_0" if gates in ("specified", "logits-only") else "ggml, Q8_0"
            for port in ("float32", "bf16", ggml):
                options = trained.with_only(trained.PORTS[port].options(source, audio, work), patterns, work / "some")
                with without_skipped_blocks() if name == "medium" else nullcontext():
                    yield f"seed {seed}, {port}, {gates}", check(options)


def without_skipped_blocks():
    """Whether every block ran is not asked. That takes a pass of the model for each block."""
    return mock.patch.object(skipped_blocks, "doubts", return_value={})


def held_out_reports(name, work):
    """With the limits alone. To save time, the gates that hold are not screened."""
    adapters, rounds = (SEEDS, 10) if name == "lopsided" else (1, 5)
    with without_skipped_blocks(), remembering_stages():
        for seed in range(adapters):
            source = trained.source(f"{name}-{seed}" if name == "lopsided" else name, work)
            audio = excerpt(seed, 24, work / f"excerpt-{seed}.wav")
            for label, options in held_out_checks(source, audio, work, rounds):
                yield f"seed {seed}, {label}", check(replace(options, screen=False, naming=False))


PORTS = {
    **{f"engine/{name}": engine_reports for name in ("sharp-2507", "sharp-2602", "trained-2507")},
    **{f"transformers/speaking-{family}": transformers_reports for family in REQUESTS},
    **{f"sets/{name}": reports_on_each_set for name in ("trained-2507", "medium", "lopsided")},
    **{f"held-out/{name}": held_out_reports for name in ("trained-2507", "lopsided")},
}

if __name__ == "__main__":
    alarms = 0
    with benchmark(__doc__, *PORTS) as (work, parts, _):
        for part in parts:
            verdicts, shares = Counter(), []
            for label, report in PORTS[part](part.partition("/")[2], work):
                verdicts[report.verdict.value] += 1
                shares += [gate.share_of_limits for gate in report.gates if gate.error]
                if not report.passed:
                    print(f"{label}: {verdict_text(report)}"[:600])
            alarms += verdicts["fail"]
            print(f"{part}: {dict(verdicts)}; {len(shares)} gates, the median at {median(shares):.2f} of its limits")
    sys.exit(bool(alarms))
