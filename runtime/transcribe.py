"""One call for either family."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxgate.audio import Audio
from voxgate.audio.samples import gather
from voxgate.errors import AudioError, VoxgateError
from voxgate.model.gates import DEFAULT_STEPS
from voxgate.model.hparams import CHUNK_SAMPLES, SAMPLE_RATE, TOKEN_SAMPLES
from voxgate.request import Request
from voxgate.runtime import chunked, realtime
from voxgate.runtime.model import Model
from voxgate.runtime.tap import tapped
from voxgate.runtime.text.transcript import Transcript
from voxgate.support.terminal import progress


def _in_feeds(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    held: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count >= size:
            joined, count = np.concatenate(held), count % size
            yield from joined[: len(joined) - count].reshape(-1, size, *joined.shape[1:])
            held = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(held)


def _stream(
    model: Model,
    pieces: Iterable[np.ndarray],
    seconds: float | None,
    request: Request,
    on_text: Callable[[str], None] | None,
) -> Transcript:
    stream = realtime.Stream(model, request.delay_ms, request.max_tokens)
    emit = on_text or (lambda text: None)
    size = request.feed_samples if request.stream else realtime.PIECE_TOKENS * TOKEN_SAMPLES
    with progress("Transcribing", seconds, "s of audio", bar=on_text is None) as advance:
        for feed in _in_feeds(pieces, size):
            emit(stream.feed(feed))
            advance(len(feed) / SAMPLE_RATE)
            if stream.stop_reason:
                break
        emit(stream.finish())
    return stream.transcript(pieces.start if isinstance(pieces, Audio) else 0.0)


def transcribe(
    model: Model,
    audio: np.ndarray | Iterable[np.ndarray],
    request: Request | None = None,
    *,
    on_text: Callable[[str], None] | None = None,
    dump: Path | None = None,
    dump_steps: Collection[int] = DEFAULT_STEPS,
) -> Transcript:
    """Run 16 kHz mono samples, whole or in pieces as `open_audio` gives them.

    `on_text` gets a Realtime model's text as it comes. `dump` is a folder for every gate.
    """
    request = request or Request()
    request.validate(model.hp)
    if dump and model.hp.family.streams and request.max_tokens:
        raise VoxgateError("A Realtime dump covers every position, so it cannot go with --max-tokens.")
    pieces = [audio] if isinstance(audio, np.ndarray) else audio
    seconds = len(audio) / SAMPLE_RATE if isinstance(audio, np.ndarray) else getattr(audio, "seconds", None)
    if not model.hp.family.streams:
        chunked.require_room(model, request, math.ceil((seconds or 1) * SAMPLE_RATE / CHUNK_SAMPLES))
    most = (realtime if model.hp.family.streams else chunked).most_samples(model, request)
    too_long = f"the audio is past the model's context, which holds {most / SAMPLE_RATE:.0f} s. Cut it into parts"
    if seconds and seconds > most / SAMPLE_RATE:
        raise AudioError(too_long)

    def run() -> Transcript:
        if model.hp.family.streams:
            transcript = _stream(model, pieces, seconds, request, on_text)
            if transcript.seconds:
                return transcript
        elif len(samples := gather(pieces, most, too_long)):
            return chunked.generate(model, samples, request)
        raise AudioError("the audio is empty")

    if dump is None:
        transcript = run()
    else:
        with tapped(model, dump, request.stream, dump_steps) as tap:
            transcript = run()
            tap.record(transcript)
    lost = audio.warnings if isinstance(audio, Audio) else []
    return replace(transcript, warnings=lost + transcript.warnings)
