"""Trained weights, right ports of them, and the sets of gates that porters dump."""

import shutil
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import peft

from tests import hf_port
from tests.helpers import hf_model, lopsided_adapter, model
from tests.planted import planted_dump
from tests.sensitivity import round_like_ggml
from voxgate import api
from voxgate.audio import load_audio
from voxgate.engines.engine import Job
from voxgate.engines.transcribe_cpp import TranscribeCpp
from voxgate.fixtures import build, shapes, weights
from voxgate.parity.options import Options
from voxgate.request import Request

REQUEST = Request(language="en", max_tokens=12)
MEDIUM = replace(shapes.SHAPES["trained-2507"], encoder=shapes.whisper(24, 1024, 16))


def source(name, work):
    """`medium` is trained-2507 with whisper-medium's encoder. `lopsided-N` is a fine-tune of speaking-2507."""
    folder = work / name
    if name == "medium" and not folder.exists():
        build.write_checkpoint(MEDIUM, folder, weights.whisper_and_smollm(0, "openai/whisper-medium"))
    if name.startswith("lopsided") and not folder.exists():
        lopsided_adapter(folder, int(name.rpartition("-")[2]))
    return folder if folder.exists() else model(name)


def gate_sets(hp):
    sets = {"full": hf_port.FULL, "specified": hf_port.specified(hp)}
    return sets | {"recommended": hf_port.RECOMMENDED, "logits-only": hf_port.LOGITS_ONLY}


def _merged(adapter, folder):
    base = model("speaking-2507")
    peft.PeftModel.from_pretrained(hf_model(base), adapter).merge_and_unload().save_pretrained(folder)
    for name in ("tekken.json", "preprocessor_config.json"):
        shutil.copy(base / name, folder)
    return folder


@dataclass(frozen=True)
class Port:
    arithmetic: str
    dtype: str | None = None  # of transformers
    kind: str | None = None  # of the file that a ggml port reads
    is_engine: bool = False  # transcribe.cpp, which dumps only some blocks. Otherwise it is the runtime, with hooks

    def _run(self, source, audio, gguf, folder):
        if self.dtype:
            is_adapter = (source / "adapter_config.json").exists()
            source = _merged(source, folder.with_suffix(".merged")) if is_adapter else source
            cap = REQUEST.max_tokens
            hf_port.dump(source, load_audio(audio), folder, self.dtype, request=REQUEST, max_new_tokens=cap)
        elif self.is_engine:
            TranscribeCpp().run(Job(api.open_checkpoint(source).hp, load_audio(audio), REQUEST, gguf), folder)
        else:
            planted_dump(
                None, folder, lambda loaded, _: round_like_ggml(loaded), audio=audio, request=REQUEST, file=gguf
            )

    def options(self, source, audio, work):
        """For a check of all that it dumps. The dump is made once."""
        gguf = self.kind and work / f"{source.name}-{self.kind}.gguf"
        if gguf and not gguf.exists():
            api.convert(source, gguf, api.Build(self.kind))
        folder = work / f"{source.name}-{audio.stem}-{self.dtype or self.kind}-{self.is_engine}"
        if not folder.exists():
            folder.mkdir()
            self._run(source, audio, gguf, folder)
        return Options(source, gguf, audio=[audio], request=REQUEST, candidate=folder, arithmetic=self.arithmetic)


PORTS = {
    "float32": Port("f32", "float32"),
    "f16": Port("f16", "float16"),
    "bf16": Port("bf16", "bfloat16"),
    "ggml, BF16": Port("ggml", kind="bf16"),
    "ggml, Q8_0": Port("ggml", kind="q8_0"),
    "transcribe.cpp, Q8_0": Port("ggml", kind="q8_0", is_engine=True),
}


def with_only(options, patterns, folder: Path):
    """The same check, of only these gates."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path in options.candidate.iterdir():
        if any(fnmatchcase(path.stem, pattern) for pattern in patterns):
            (folder / path.name).hardlink_to(path)
    return replace(options, candidate=folder)
