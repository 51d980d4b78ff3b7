"""What a check costs, beside doing it by hand and beside an earlier commit: python -m benchmarks.check"""

import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT, VOXGATE, benchmark, clip, converted, fixture, measure, snapshot, warm
from benchmarks.convert import WIDE

# The peak of this process alone: the parent's count would take in the port's too.
OWN_PEAK = """
import atexit, resource, runpy, sys
atexit.register(lambda: print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
runpy.run_module("voxgate", run_name="__main__")
"""
ONE_GATE = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "parity/", "-k", "enc.block.16"]


@dataclass
class Bench:
    work: Path
    audio: Path
    before: Path  # a checkout of the earlier commit

    def cold(self, *command, tree=ROOT, status=0):
        with tempfile.TemporaryDirectory(dir=self.work) as cache:
            return self.run(cache, *command, tree=tree, status=status)

    def run(self, cache, *command, tree=ROOT, status=0):
        return measure(*command, env={"VOXGATE_CACHE": cache, "PYTHONPATH": str(tree / "src")}, cwd=tree, status=status)

    def check(self, *arguments):
        return sys.executable, "-c", OWN_PEAK, "check", *arguments

    def compile_kernels(self, tree):
        for name in ("tiny-2507", "tiny-2602"):
            self.cold(*VOXGATE, "check", name, "--audio", self.audio, "--gate", "tokens", tree=tree)


def own_gigabytes(run):
    return int(run.output.rpartition("peak ")[2]) * (1 if sys.platform == "darwin" else 1024) / 1e9


def row(label, run, peer, seconds):
    print(f"{label}: {run.seconds:.1f} s, {run.seconds / seconds:.2f} times {peer} ({seconds:.1f} s)")


def nudge(dump):
    """Another port's dump: right, but with no byte in common."""
    for path in dump.glob("*.f32"):
        if path.stem not in ("tokens", "prompt.ids", "dec.token_emb"):
            np.nextafter(np.fromfile(path, np.float32), np.float32(0)).tofile(path)


def full_size(bench, family):
    name, audio, dump = f"full-{family}", bench.audio, bench.work / "dump"
    source, gguf = fixture(name, bench.work), converted(name, "bf16", bench.work)
    weights, cap = sorted(source.glob("model*.safetensors")), ["--max-tokens", 32] * (family == "2507")
    runtime = bench.cold(*VOXGATE, "transcribe", gguf, audio, "--dump", dump, *cap)
    warm(*weights)
    with tempfile.TemporaryDirectory(dir=bench.work) as hooks:
        plain = measure(sys.executable, "-m", "benchmarks.plain_pass", source, audio, hooks)
    h, r = plain.seconds, runtime.seconds
    print(f"{name}: H is {h:.1f} s and {plain.gigabytes:.1f} GB; R is {r:.1f} s")
    with tempfile.TemporaryDirectory(dir=bench.work) as cache:
        warm(*weights, gguf)
        cold = bench.run(cache, *bench.check(source, "--gguf", gguf, "--audio", audio))
        row(f"{name}, the runtime, cold ({own_gigabytes(cold):.1f} GB)", cold, "R + H", r + h)
        judging = source, "--candidate", dump, "--audio", audio
        for label, more in (
            ("with --gguf", ["--gguf", gguf]),
            ("cold", []),
            ("the reference cached", []),
        ):
            nudge(dump)
            warm(*weights, *more[1:])
            row(f"{name}, a new dump, {label}", bench.run(cache, *bench.check(*judging, *more)), "H", h)
    warm(*weights)
    gate = bench.cold(*ONE_GATE, f"--vox-model={source}", f"--vox-candidate={dump}", f"--vox-audio={audio}")
    row(f"{name}, pytest -k enc.block.16 on it, cold", gate, "H", h)
    shutil.rmtree(dump)


def diagnosis(bench):
    """Ports with one mistake that no list holds, judged cold."""
    source, gguf = fixture("full-2507", bench.work), converted("full-2507", "bf16", bench.work)
    judging, seconds = (source, "--candidate", bench.work / "dump", "--audio", bench.audio, "--max-tokens", 9), {}
    for mistake in ("none", "number", "weight", "uncovered"):
        measure(sys.executable, "-m", "benchmarks.mistaken_port", gguf, bench.audio, bench.work / "dump", mistake)
        warm(*source.glob("model*.safetensors"))
        run = bench.cold(*bench.check(*judging), status=int(mistake != "none"))
        seconds[mistake] = run.seconds
        causes = re.findall(r"Cause: ([\w-]+(?: \(\S+\))?)", run.output)
        row(f"full-2507, a dump with the mistake {mistake!r}, cold, {causes}", run, "a right one", seconds["none"])
        shutil.rmtree(bench.work / "dump")


def passing(bench):
    source, gguf = fixture("full-2507", bench.work), converted("full-2507", "bf16", bench.work)
    command = bench.check(source, "--gguf", gguf, "--audio", bench.audio)
    bench.compile_kernels(bench.before)
    beside_before(bench, "full-2507, the runtime", *command, files=[*source.glob("model*.safetensors"), gguf])


def beside_before(bench, label, *command, files=()):
    runs = []
    for tree in (ROOT, bench.before):
        warm(*files)
        runs.append(bench.cold(*command, tree=tree))
    print(f"{label}: {runs[0].seconds:.1f} s, {runs[1].seconds / runs[0].seconds:.2f} times as fast as before", end=" ")
    print(f"({runs[1].seconds:.1f} s)")


def engine(bench):
    source, gguf = fixture("full-2507", bench.work), converted("full-2507", "bf16", bench.work)
    command = bench.check(source, "--gguf", gguf, "--audio", bench.audio, "--engine", "transcribe-cpp")
    beside_before(bench, "full-2507, transcribe.cpp", *command, files=[*source.glob("model*.safetensors"), gguf])


def defaults(bench):
    for tree in (ROOT, bench.before):
        bench.compile_kernels(tree)
    beside_before(bench, "pytest parity/ -k enc.block.16", *ONE_GATE)
    beside_before(bench, "make check", "make", "check", f"PY={sys.executable}", "READY=", "DEV_READY=unused")


def widths(bench):
    with tempfile.TemporaryDirectory(dir=bench.work) as folder:
        measure(sys.executable, "-c", WIDE, folder)
        run = bench.cold(*bench.check(folder, "--audio", bench.audio))
    print(f"the 24B's widths, 2 + 3 blocks: {own_gigabytes(run):.1f} GB")


def long_clip(bench):
    from tests.helpers import EditedGguf

    audio = clip(900, bench.work)
    for name in ("wide-2507", "wide-2602"):
        edited = EditedGguf(converted(name, "bf16", bench.work))
        edited.set("decoder.rope_theta", 1e4)
        if name.endswith("2602"):
            edited.set("encoder.sliding_window", 751)
        gguf = edited.write(bench.work / "wrong.gguf")
        run = bench.cold(*bench.check(fixture(name, bench.work), "--gguf", gguf, "--audio", audio), status=1)
        causes = sorted(set(re.findall(r"Cause: ([\w-]+)", run.output)))
        print(f"{name}, 15 minutes, failing: {run.seconds:.0f} s, {own_gigabytes(run):.1f} GB; named {causes}")


PARTS = {
    "2507": lambda bench: full_size(bench, "2507"),
    "2602": lambda bench: full_size(bench, "2602"),
    "diagnosis": diagnosis,
    "passing": passing,
    "engine": engine,
    "defaults": defaults,
    "widths": widths,
    "long": long_clip,
}

if __name__ == "__main__":
    with benchmark(__doc__, *PARTS) as (work, parts, audio), snapshot(work) as before:
        bench = Bench(work, audio, before)
        bench.compile_kernels(ROOT)
        for part in parts:
            PARTS[part](bench)
