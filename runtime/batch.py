"""Many recordings, several at a time, so that each decoding step reads the weights once for all of them."""

import math
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.audio import open_audio
from voxgate.audio.opening import STDIN
from voxgate.errors import VoxgateError, could_not_run
from voxgate.model.hparams import SAMPLE_RATE
from voxgate.request import Request
from voxgate.runtime.decoding import Run, together
from voxgate.runtime.model import Model
from voxgate.runtime.text.transcript import Transcript
from voxgate.runtime.transcribe import drafts_for, transcribing

_MOST_AT_ONCE = 8
_MOST_SECONDS = 300  # in a batch, which bounds its KV caches
Recording = str | Path | np.ndarray


def _seconds(recording: Recording, reading: dict[str, Any]) -> float:
    """Infinite if unknown, so that it goes alone."""
    if isinstance(recording, np.ndarray):
        return len(recording) / SAMPLE_RATE
    with suppress(Exception):
        if str(recording) == STDIN or not stat.S_ISREG(os.stat(recording).st_mode):
            return math.inf  # a pipe can be opened only once
        with open_audio(recording, **reading) as audio:
            return audio.seconds or audio.guessed_seconds or math.inf
    return 0  # its own run says what is wrong


def _batches(recordings: Iterable[Recording], reading: dict[str, Any]) -> Iterator[list[Recording]]:
    batch: list[Recording] = []
    total = 0.0
    for recording in recordings:
        seconds = _seconds(recording, reading)
        if batch and (len(batch) == _MOST_AT_ONCE or total + seconds > _MOST_SECONDS):
            yield batch
            batch, total = [], 0.0
        batch.append(recording)
        total += seconds
    if batch:
        yield batch


def _run(model: Model, recording: Recording, request: Request, runs: int, reading: dict[str, Any]) -> Run[Transcript]:
    drafts = drafts_for(model, runs=runs)
    if isinstance(recording, np.ndarray):
        return (yield from transcribing(model, recording, request, drafts))
    with open_audio(recording, **reading) as audio:
        return (yield from transcribing(model, audio, request, drafts))


def transcribe_many(
    model: Model, recordings: Iterable[Recording], request: Request | None = None, **reading: Any
) -> Iterator[Transcript | VoxgateError]:
    """For each file or array of samples, in order: its transcript, or the error that stopped it.

    Further arguments go to `open_audio`.
    """
    request = request or Request()
    request.validate(model.hp)
    for batch in _batches(recordings, reading):
        runs = [_run(model, recording, request, len(batch), reading) for recording in batch]
        for recording, result in zip(batch, together(model, runs), strict=True):
            if isinstance(result, Transcript | VoxgateError):
                yield result
            else:
                name = "samples" if isinstance(recording, np.ndarray) else recording
                yield VoxgateError(f"{name}: {could_not_run(result)}")
