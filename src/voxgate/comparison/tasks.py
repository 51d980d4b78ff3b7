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
from voxgate.audio.opening import read_audio
from voxgate.comparison.content import Content, holding
from voxgate.comparison.segments import Segment
from voxgate.engines.engine import Job, Transcriber
from voxgate.errors import VoxgateError
from voxgate.model.hparams import SAMPLE_RATE, TOKEN_MS
from voxgate.request import Request
from voxgate.runtime import forcing
from voxgate.runtime.model import Model
from voxgate.runtime.text.transcript import cut_short
from voxgate.support import cache
from voxgate.support.snapshots import Snapshot

_STEPS_AT_ONCE = 64
_LONGEST_SEGMENTED = 6 * 3600  # seconds; such a recording is held in memory while its segments are heard
_SHARED = "Workers need the same voxgate, and must see the files, the recordings and VOXGATE_CACHE at the same paths."


@remembered
def code_digest() -> str:
    folders = Path(runtime.__file__).parent, Path(__file__).parent, Path(__file__).parents[1] / "engines"
    return cache.digest(cache.digest_code(*folders), version("torch").partition("+")[0], version("av"), version("soxr"))


@dataclass(frozen=True)
class Heard:
    """What the source made of a clip."""

    text: str
    tokens: list[int]
    stop_reason: str
    seconds: float
    is_segment: bool  # and not the whole recording
    warnings: list[str]
    rows: np.ndarray  # its head's input at each step, which is 40 times smaller than its logits


@dataclass(frozen=True)
class Unheard:
    reason: str  # without the recording's name, since copies of it share one task


@dataclass(frozen=True)
class Said:
    """What a file made of a clip. The steps are forced on the source's tokens."""

    text: str
    stop_reason: str | None  # an engine gives none
    same_top1: int
    divergences: np.ndarray  # KL(source, file) at each step


@lru_cache(maxsize=2)  # the source, and the file in hand
def _loaded(files: Snapshot, device: str) -> Model:
    main, *mmproj = files.paths
    return runtime.load(main, device, *mmproj)


def _model(files: Content, device: str) -> Model:
    return _loaded(Snapshot.of(files.paths), device)


@lru_cache(maxsize=1)  # for the segments of one recording
def _decoded(recording: Snapshot, most_seconds: float) -> tuple[np.ndarray, list[str]]:
    return read_audio(recording.paths[0], most_seconds)


@dataclass(frozen=True)
class SourceTask:
    source: Content
    clip: Content
    segment: Segment
    request: Request

    @property
    def inputs(self) -> list[Content]:
        return [self.source, self.clip]

    @property
    def key(self) -> str:
        return cache.digest(code_digest(), self.source.digest, self.clip.digest, self.segment, self.request)

    def decoded(self, model: Model) -> tuple[np.ndarray, list[str]]:
        """The whole recording, and the warnings about it."""
        context = model.hp.decoder.positions * TOKEN_MS / 1000
        return _decoded(Snapshot.of(self.clip.paths), context if self.segment.offset is None else _LONGEST_SEGMENTED)

    def run(self) -> Heard | Unheard:
        model = _model(self.source, self.request.device)
        try:
            whole, lost = self.decoded(model)
            samples = self.segment.cut(whole)
            transcript, rows = forcing.transcribe_with_rows(model, samples, self.request)
        except VoxgateError as error:
            return Unheard(str(error).removeprefix(f"{self.clip.paths[0]}: "))
        asked_for = cut_short("max_tokens")  # the report says that once, for all clips
        return Heard(
            transcript.text,
            transcript.tokens,
            transcript.stop_reason,
            seconds=len(samples) / SAMPLE_RATE,
            is_segment=len(samples) < len(whole),
            warnings=[warning for warning in dict.fromkeys(lost + transcript.warnings) if warning not in asked_for],
            rows=rows.cpu().numpy(),
        )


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
        asked = self.first.request
        source, file = (_model(files, asked.device) for files in (self.first.source, self.file))
        samples = self.first.segment.cut(self.first.decoded(source)[0])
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


def run_here(task: SourceTask | FileTask, *arguments: Heard) -> Heard | Unheard | Said:
    with holding(*task.inputs):
        return task.run(*arguments)


def run_elsewhere(code: str, task: SourceTask | FileTask, *arguments: Heard) -> Heard | Unheard | Said:
    """A result is cached by content, so a worker first proves that it has that content."""
    if code != code_digest():
        raise VoxgateError(f"A worker has another version of voxgate or of its libraries. {_SHARED}")
    for content in task.inputs:
        if not content.is_here:
            raise VoxgateError(f"On a worker, {content.paths[0]} is missing or is another file. {_SHARED}")
    return run_here(task, *arguments)
