"""Whole processes, measured from outside."""

import argparse
import mmap
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
VOXGATE = [sys.executable, "-m", "voxgate"]


@dataclass
class Run:
    seconds: float
    gigabytes: float  # peak resident size, mapped pages included
    output: str


def measure(*command, env=None, cwd=None, status=0):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        child = subprocess.Popen(
            [*map(str, command)], stdout=output, stderr=errors, cwd=cwd, env=os.environ | (env or {})
        )
        _, ended, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if os.waitstatus_to_exitcode(ended) != status:
            sys.exit(f"{command} failed:\n{output.read()[-3000:]}{errors.read()[-3000:]}")
        return Run(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output.read())


def voxgate(*arguments, env=None):
    return measure(*VOXGATE, *arguments, env=env)


def warm(*paths):
    for path in paths:
        with open(path, "rb") as file:
            while file.read(1 << 24):
                pass


def fixture(name, work):
    if not (work / name).exists():
        voxgate("fixture", name, work / name)
        os.sync()
    return work / name


def converted(name, kind, work):
    gguf = work / f"{name}-{kind}.gguf"
    if not gguf.exists():
        voxgate("convert", fixture(name, work), "--type", kind, "-o", gguf)
    os.sync()
    warm(gguf)
    return gguf


@contextmanager
def key_changed(gguf, ending, value):
    """For a while, the number whose key has this ending is these bytes."""
    with open(gguf, "r+b") as file, mmap.mmap(file.fileno(), 1 << 20) as header:
        start = header.find(ending.encode()) + len(ending) + 4
        place = slice(start, start + len(value))
        original, header[place] = header[place], value
        try:
            yield
        finally:
            header[place] = original


@contextmanager
def snapshot(work):
    """A checkout of the commit in $BEFORE; by default the last whose check ran every stage for every gate."""
    commit = os.environ.get("BEFORE", "3446ada")
    with tempfile.TemporaryDirectory(dir=work) as folder:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
        yield Path(folder)


def clip(seconds, work):
    """The long probe clip, cut or repeated to this length."""
    import wave

    from voxgate.fixtures.probes import clip_path

    path = work / f"{seconds}s.wav"
    with wave.open(str(clip_path("long"))) as source, wave.open(str(path), "wb") as target:
        target.setparams(source.getparams())
        data = source.readframes(source.getnframes())
        for start in range(0, seconds * 32000, len(data)):
            target.writeframes(data[: seconds * 32000 - start])
    return path


@contextmanager
def benchmark(description, *parts):
    """Yield the folder for large files, the parts to run, and the options."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--work", type=Path, help="keep the stand-ins here for later runs (default: delete them)")
    parser.add_argument("--audio", type=Path, help="in place of 11 s of the long probe clip")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that large files are cleared, and edits undone
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        yield work, options.parts or parts, (options.audio or clip(11, work)).absolute()
