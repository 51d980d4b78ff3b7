"""Right ports must pass, over many seeds and clips: python -m benchmarks.false_alarms"""

import shutil
import sys

import numpy as np
import soundfile

from benchmarks.common import benchmark
from voxgate.audio import load_audio
from voxgate.fixtures.build import build
from voxgate.fixtures.probes import clip_path
from voxgate.parity.check import check
from voxgate.parity.options import Options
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


if __name__ == "__main__":
    alarms = 0
    with benchmark(__doc__, "tiny-2507", "tiny-2602", "trained-2507") as (work, parts, _):
        for name in parts:
            passed, closest, undecided = 0, 0, 0
            for seed in range(SEEDS):
                source = build(name, work / "seeded", seed)
                # The engine is truly wrong past tiny-2602's decoder window, which 18 s reach.
                audio = excerpt(seed, 17 if name == "tiny-2602" else 32, work / "excerpt.wav")
                request = REQUESTS[name[-4:]][seed % 3]
                report = check(Options(source, audio=[audio], request=request, engine="transcribe-cpp"))
                shutil.rmtree(source)
                passed += report.passed
                undecided += sum(gate.status == "undecided" for gate in report.gates)
                judged = [gate for gate in report.gates if gate.error and gate.limit]
                closest = max(
                    closest, *(max(g.error.rel_l2 / g.limit, g.error.worst_row / g.row_limit) for g in judged)
                )
                if not report.passed:
                    print(f"seed {seed}: {report.failure}"[:400])
            alarms += SEEDS - passed
            print(f"{name}: {passed} of {SEEDS} pass; at most {closest:.2f} of a limit; {undecided} gates undecided")
    sys.exit(bool(alarms))
