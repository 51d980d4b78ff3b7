"""The work for one clip and one model. A task needs only its arguments and their files, so it can run anywhere."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache as remembered
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.errors import AudioError, VoxgateError
from voxgate.model.hparams import SAMPLE_RATE, TOKEN_MS
from voxgate.parity.engines.engine import Job, Transcriber
from voxgate.request import Request
from voxgate.runtime import forcing
from voxgate.runtime.model import Model
from voxgate.support import cache

_STEPS_AT_ONCE = 64
_SHARED = "Workers need the same voxgate, and must see the files, the recordings and VOXGATE_CACHE at the same paths."


@remembered
def code_digest() -> str:
    folders = Path(runtime.__file__).parent, Path(__file__).parent, Path(__file__).parents[1] / "engines"
    return cache.digest(cache.digest_code(*folders), version("torch").partition("+")[0], version("av"), version("soxr"))


@dataclass(frozen=True)
class Content:
    """Some files, and the digest of their bytes."""

    paths: tuple[Path, ...]
    digest: str

    @classmethod
    def of(cls, *paths: Path) -> "Content":
        return cls(tuple(path.absolute() for path in paths), cache.digest(*map(cache.digest_content, paths)))


@dataclass(frozen=True)
class Heard:
    """What the source made of a clip."""

    text: str
    tokens: list[int]
    stop_reason: str
    seconds: float
    rows: np.ndarray  # its head's input at each step, which is 40 times smaller than its logits


@dataclass(frozen=True)
class Unheard:
    reason: str


@dataclass(frozen=True)
class Said:
    """What a file made of a clip. The steps are forced on the source's tokens."""

    text: str
    stop_reason: str | None  # an engine gives none
    same_top1: int
    divergences: np.ndarray  # KL(source, file) at each step


@lru_cache(maxsize=2)  # the source, and the file in hand
def _model(files: Content, device: str) -> Model:
    main, *mmproj = files.paths
    return runtime.load(main, device, *mmproj)


@dataclass(frozen=True)
class SourceTask:
    source: Content
    clip: Content
    request: Request

    @property
    def inputs(self) -> list[Content]:
        return [self.source, self.clip]

    @property
    def key(self) -> str:
        return cache.digest(code_digest(), self.source.digest, self.clip.digest, self.request)

    def run(self) -> Heard | Unheard:
        model, (path,) = _model(self.source, self.request.device), self.clip.paths
        try:
            samples = load_audio(path, model.hp.decoder.positions * TOKEN_MS / 1000)
            transcript, rows = forcing.transcribe_with_rows(model, samples, self.request)
        except VoxgateError as error:
            return Unheard(f"{path}: {error}" if isinstance(error, AudioError) else str(error))
        seconds = len(samples) / SAMPLE_RATE
        return Heard(transcript.text, transcript.tokens, transcript.stop_reason, seconds, rows.cpu().numpy())


@torch.inference_mode()
def _agreement(source: Model, file: Model, own: torch.Tensor, other: torch.Tensor) -> tuple[int, np.ndarray]:
    same, divergences = 0, []
    for own_rows, other_rows in zip(own.split(_STEPS_AT_ONCE), other.split(_STEPS_AT_ONCE), strict=True):
        p = source.dec.logits_raw(own_rows).double().log_softmax(1)
        q = file.dec.logits_raw(other_rows).double().log_softmax(1)
        same += int((p.argmax(1) == q.argmax(1)).sum())
        divergences.append((p.exp() * (p - q)).sum(1).clamp_(min=0))
    return same, torch.cat(divergences).float().cpu().numpy()


@dataclass(frozen=True)
class FileTask:
    first: SourceTask
    file: Content
    engine: Transcriber | None  # for the text, if not the runtime

    @property
    def inputs(self) -> list[Content]:
        return [*self.first.inputs, self.file]

    @property
    def key(self) -> str:
        return cache.digest(self.first.key, self.file.digest, self.engine and self.engine.identity)

    def run(self, heard: Heard) -> Said:
        asked, samples = self.first.request, load_audio(self.first.clip.paths[0])
        source, file = (_model(files, asked.device) for files in (self.first.source, self.file))
        request = replace(asked, delay_ms=asked.delay(source.hp) * TOKEN_MS or None)  # so that the steps line up
        if self.engine:
            gguf, *mmproj = self.file.paths
            with tempfile.TemporaryDirectory(prefix="voxgate-") as folder:
                job = Job(file.hp, samples, asked, gguf, mmproj=next(iter(mmproj), None))
                text, stop_reason = self.engine.transcribe(job, Path(folder)), None
            rows = forcing.forced_rows(file, samples, request, heard.tokens)
        else:
            transcript, rows = forcing.transcribe_beside(file, samples, request, heard.tokens)
            text, stop_reason = transcript.text, transcript.stop_reason
        return Said(text, stop_reason, *_agreement(source, file, torch.tensor(heard.rows, device=rows.device), rows))


@lru_cache(maxsize=8)
def _require_here(content: Content) -> None:
    if not all(path.is_file() for path in content.paths) or Content.of(*content.paths) != content:
        raise VoxgateError(f"On a worker, {content.paths[0]} is missing or is another file. {_SHARED}")


def run_elsewhere(code: str, task: SourceTask | FileTask, *arguments: Heard) -> Heard | Unheard | Said:
    """A result is cached by content, so a worker first proves that it has that content."""
    if code != code_digest():
        raise VoxgateError(f"A worker has another version of voxgate or of its libraries. {_SHARED}")
    for content in task.inputs:
        _require_here(content)
    return task.run(*arguments)
