"""What a file costs `compare`, beside transcribing with transcribe.cpp: python -m benchmarks.compare"""

import json
import shutil
import sys
import tempfile
from itertools import pairwise

import soundfile

from benchmarks.common import benchmark, converted, fixture, measure, voxgate, warm

CLIPS = 8
# Prints the time at which each model starts on the clips, and at which the run ends.
TIMED = """
import atexit, logging, runpy, time
mark = lambda: print("mark", time.monotonic())
logging.getLogger("voxgate").addFilter(lambda record: "clips to do" in record.msg and mark() or True)
atexit.register(mark)
runpy.run_module("voxgate", run_name="__main__")
"""
# The model is loaded once, as a user's own loop would. On a 2507 stand-in it would run on to 448 tokens.
ENGINE = """
import sys, soundfile, transcribe_cpp
session = transcribe_cpp.Model(sys.argv[1], backend="cpu").session()
for path in sys.argv[2:]:
    session.run(soundfile.read(path, dtype="float32")[0])
"""


def recordings(audio, folder, count, seconds=None):
    """Each begins a little later, so that no two are the same."""
    from voxgate.audio import load_audio

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    samples = load_audio(audio)
    for n in range(count):
        soundfile.write(folder / f"{n:04}.wav", samples[16 * n :][: seconds and 16000 * seconds], 16000)
    return folder


def full_size(family, work, audio):
    name, clips = f"full-{family}", recordings(audio, work / "clips", CLIPS)
    files, cap = [converted(name, kind, work) for kind in ("bf16", "q4_0")], ["--max-tokens", 32] * (family == "2507")
    command = sys.executable, "-c", TIMED, "compare", fixture(name, work), *files, "--audio", clips, *cap
    with tempfile.TemporaryDirectory(dir=work) as cache:
        cold, again = (measure(*command, "--json", work / "r.json", env={"VOXGATE_CACHE": cache}) for _ in range(2))
    marks = [float(line.split()[1]) for line in cold.output.splitlines() if line.startswith("mark ")]
    source, *costs = (later - earlier for earlier, later in pairwise(marks))
    print(f"{name}: {cold.seconds:.0f} s cold, {source:.0f} s of it the source; {again.seconds:.0f} s with all cached")
    engine = None
    if family == "2602":
        warm(files[0])
        engine = measure(sys.executable, "-c", ENGINE, files[0], *sorted(clips.iterdir())).seconds
    for row, cost in zip(json.loads((work / "r.json").read_text())["files"], costs, strict=True):
        seconds = cost + again.seconds  # with all of a run's start-up and hashing
        beside = f", {seconds / engine:.2f} times transcribe.cpp on BF16 ({engine:.0f} s)" if engine else ""
        print(f"{row['name']}, {len(row['changed_clips'])} of {CLIPS} clips changed: {seconds:.0f} s{beside}")


def memory(work, audio):
    source, gguf = fixture("speaking-2602", work), converted("speaking-2602", "q4_0", work)
    for count in (100, 1000):
        with tempfile.TemporaryDirectory(dir=work) as cache:
            clips = recordings(audio, work / "clips", count, seconds=3)
            run = voxgate("compare", source, gguf, "--audio", clips, env={"VOXGATE_CACHE": cache})
        print(f"speaking-2602, {count} clips of 3 s: {run.seconds:.0f} s, {run.gigabytes:.3f} GB")


if __name__ == "__main__":
    with benchmark(__doc__, "2602", "2507", "memory") as (work, parts, audio):
        for part in parts:
            memory(work, audio) if part == "memory" else full_size(part, work, audio)
