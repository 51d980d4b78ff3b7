"""Right ports must pass, over many seeds and clips: python -m benchmarks.false_alarms"""

import shutil
import sys
from itertools import product

import numpy as np
import soundfile

from benchmarks.common import benchmark
from tests import hf_port
from voxgate import api
from voxgate.audio import load_audio
from voxgate.fixtures.build import build
from voxgate.fixtures.probes import clip_path
from voxgate.parity.check import check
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
        # The engine is truly wrong past tiny-2602's decoder window, which 18 s reach.
        audio = excerpt(seed, 17 if name == "tiny-2602" else 32, work / "excerpt.wav")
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


PORTS = {
    **{f"engine/{name}": engine_reports for name in ("tiny-2507", "tiny-2602", "trained-2507")},
    **{f"transformers/speaking-{family}": transformers_reports for family in REQUESTS},
}

if __name__ == "__main__":
    alarms = 0
    with benchmark(__doc__, *PORTS) as (work, parts, _):
        for part in parts:
            verdicts, closest = [], 0
            for label, report in PORTS[part](part.partition("/")[2], work):
                verdicts.append(report.passed)
                judged = [gate for gate in report.gates if gate.error and gate.limit]
                closest = max(
                    closest, *(max(g.error.rel_l2 / g.limit, g.error.worst_row / g.row_limit) for g in judged)
                )
                if not report.passed:
                    print(f"{label}: {verdict_text(report)}"[:600])
            alarms += verdicts.count(False)
            print(f"{part}: {sum(verdicts)} of {len(verdicts)} pass; at most {closest:.2f} of a limit")
    sys.exit(bool(alarms))
