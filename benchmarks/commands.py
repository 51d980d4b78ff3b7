"""Every command and its library function, each beside a peer: python -m benchmarks.commands"""

import json
import shutil
import struct
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.common import VOXGATE, benchmark, clip, converted, key_changed, measure, warm
from benchmarks.convert import synced_copy
from benchmarks.speed import engine
from voxgate.audio import load_audio
from voxgate.fixtures import build, shapes, weights
from voxgate.model.catalog import Role, catalog

# Both are small enough to be written in Mistral's own layout too.
MODELS = {"small": shapes.SHAPES["wide-2602"], "large": shapes.with_depth(shapes.SHAPES["full-2602"], 4, 3)}
SECONDS, RANK = 7, 16
LIBRARY = """
import sys, time
from pathlib import Path
from voxgate import api, runtime
from voxgate.audio import load_audio
from voxgate.parity.check import check
from voxgate.parity.export import export_reference
from voxgate.parity.options import Options
from voxgate.request import Request
given, started = list(map(Path, sys.argv[2:])), time.perf_counter()
eval(sys.argv[1])
print(time.perf_counter() - started)
"""


@dataclass(frozen=True)
class Job:
    label: str
    command: str  # in both, {0} and so on stand for the paths
    call: str
    paths: tuple[Path, ...]
    status: int = 0

    def report(self, work, peer_name, peer_seconds):
        def cold(*command, status=0):
            shutil.rmtree(work / "out", ignore_errors=True)
            (work / "out").mkdir()
            with tempfile.TemporaryDirectory(dir=work) as folder:
                return measure(*command, env={"VOXGATE_CACHE": folder}, status=status)

        run = cold(*VOXGATE, *(word.format(*self.paths) for word in self.command.split()), status=self.status)
        call = self.call.format(*(f"given[{n}]" for n in range(len(self.paths))))
        in_process = float(cold(sys.executable, "-c", LIBRARY, call, *self.paths).output)
        ratio = f"{run.seconds / peer_seconds:.2f} times {peer_name} ({peer_seconds:.2f} s)"
        print(f"{self.label}: {run.seconds:.1f} s, {ratio}; in the library {in_process:.1f} s")


def write_sources(hp, folder):
    """The checkpoint in each layout, and an adapter for every linear layer of its blocks."""
    build.write_checkpoint(hp, folder, weights.random(7))
    native, adapter = (folder.with_name(f"{folder.name}-{suffix}") for suffix in ("native", "lora"))
    native.mkdir()
    adapter.mkdir()
    shutil.copy(folder / "tekken.json", native)
    for name in ("params.json", "consolidated.safetensors"):
        (folder / name).rename(native / name)
    random, tensors = np.random.default_rng(0), {}
    for entry in catalog(hp):
        if entry.role in (Role.LINEAR, Role.ATTENTION_OUTPUT) and ".layers." in entry.hf:
            layer = "base_model.model." + entry.hf.removesuffix(".weight")
            for part, shape in (("A", (RANK, entry.shape[1])), ("B", (entry.shape[0], RANK))):
                tensors[f"{layer}.lora_{part}.weight"] = random.standard_normal(shape, np.float32) / 100
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "base_model_name_or_path": str(folder)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))


def converting(name, work, audio):
    warm(*(work / name).glob("*.safetensors"), *(work / f"{name}-native").glob("*.safetensors"))
    copy = synced_copy([work / name / "model.safetensors"], work).seconds
    for label, suffix in (("", ""), (" from Mistral's layout", "-native"), (" with a LoRA adapter", "-lora")):
        paths = work / (name + suffix), work / "out"
        Job(f"convert{label}", "convert {0} -o {1}", "api.convert({0}, {1})", paths).report(work, "a synced copy", copy)


def verifying(name, work, audio):
    for kind in ("bf16", "q8_0"):
        paths = converted(name, kind, work), work / name
        reading = measure("cksum", paths[0], paths[1] / "model.safetensors").seconds
        job = Job(f"verify --source, {kind}", "verify {0} --source {1}", "api.verify({0}, {1})", paths)
        job.report(work, "cksum of both files", reading)
    dump = measure(sys.executable, "-m", "gguf.scripts.gguf_dump", paths[0]).seconds
    Job("inspect", "inspect {0}", "api.inspect({0})", paths).report(work, "gguf-dump", dump)


def checking(name, work, audio):
    source, gguf = work / name, converted(name, "bf16", work)
    h = measure(sys.executable, "-m", "benchmarks.plain_pass", source, audio, work / "out").seconds
    paths = source, audio, work / "out"
    Job("reference", "reference {0} {1} -o {2}", "export_reference({0}, {1}, {2})", paths).report(work, "H", h)
    paths = source, gguf, audio
    job = Job("check", "check {0} --gguf {1} --audio {2}", "check(Options({0}, {1}, audio=[{2}]))", paths)
    job.report(work, "H", h)
    with key_changed(gguf, "decoder.rope_theta", struct.pack("<f", 1e4)):
        replace(job, label="check, failing and named", status=1).report(work, "H", h)


def streaming(name, work, audio):
    paths = converted(name, "bf16", work), audio
    load_audio(audio).tofile(work / "samples.f32")
    peer = engine(paths[0], work / "samples.f32", feed=1280).seconds
    call = "runtime.transcribe(runtime.load({0}), load_audio({1}), Request(stream=True))"
    Job("transcribe in 80 ms feeds", "transcribe {0} {1} --stream", call, paths).report(work, "transcribe.cpp", peer)


PARTS = {"convert": converting, "verify": verifying, "check": checking, "stream": streaming}

if __name__ == "__main__":
    with benchmark(__doc__, *PARTS) as (work, parts, _):
        for name, hp in MODELS.items():
            print(f"The {name} model")
            if not (work / name).exists():
                write_sources(hp, work / name)
            measure(*VOXGATE, "transcribe", converted(name, "bf16", work), clip(1, work))  # compiles the kernels
            for part in parts:
                PARTS[part](name, work, clip(SECONDS, work))
