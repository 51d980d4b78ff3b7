"""One call for either family."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from voxgate.audio import Audio
from voxgate.audio.samples import gather
from voxgate.errors import AudioError, VoxgateError
from voxgate.model.gates import DEFAULT_STEPS, Graph, inner_gates
from voxgate.model.hparams import CHUNK_SAMPLES, SAMPLE_RATE, TOKEN_SAMPLES
from voxgate.model.vocabulary import STREAMING_PAD
from voxgate.request import Request
from voxgate.runtime import chunked, realtime
from voxgate.runtime.decoding import Run, alone
from voxgate.runtime.drafts import NO_DRAFTS, Drafts
from voxgate.runtime.model import Model
from voxgate.runtime.tap import tapped
from voxgate.runtime.text.transcript import Transcript
from voxgate.support.terminal import progress

Pieces = Iterable[np.ndarray]
OnText = Callable[[str], None] | None
_AHEAD_SAMPLES = 60 * SAMPLE_RATE  # a shorter clip is encoded whole, and so holds no encoder's cache while it decodes


def drafts_for(model: Model, transcript: Sequence[int] = (), runs: int = 1) -> Drafts:
    """Most of Realtime's positions hold the pad token."""
    return Drafts(transcript, STREAMING_PAD if model.hp.family.streams else None, runs)


def _in_feeds(pieces: Pieces, request: Request) -> Iterator[np.ndarray]:
    size = request.feed_samples if request.stream else realtime.PIECE_TOKENS * TOKEN_SAMPLES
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


def _streaming(
    model: Model, pieces: Pieces, seconds: float | None, request: Request, drafts: Drafts, on_text: OnText
) -> Run[Transcript]:
    stream = realtime.Stream(model, request.delay_ms, request.max_tokens, drafts)
    emit = on_text or (lambda text: None)
    is_short = (seconds or math.inf) * SAMPLE_RATE < _AHEAD_SAMPLES
    whole = is_short and not (request.stream or on_text or request.max_tokens)
    with progress("Transcribing", seconds, "s of audio", bar=on_text is None) as advance:
        for feed in _in_feeds(pieces, request):
            stream.hear(feed)
            if not whole or stream.undecoded * TOKEN_SAMPLES > _AHEAD_SAMPLES:
                emit((yield from stream.decoding(advance)))
            if stream.stop_reason:
                break
        stream.end_audio()
        emit((yield from stream.decoding(advance)))
    return stream.transcript(pieces.start if isinstance(pieces, Audio) else 0.0)


def transcribing(
    model: Model, audio: np.ndarray | Pieces, request: Request, drafts: Drafts, on_text: OnText = None
) -> Run[Transcript]:
    pieces = [audio] if isinstance(audio, np.ndarray) else audio
    seconds = len(audio) / SAMPLE_RATE if isinstance(audio, np.ndarray) else getattr(audio, "seconds", None)
    if not model.hp.family.streams:
        chunked.require_room(model, request, math.ceil((seconds or 1) * SAMPLE_RATE / CHUNK_SAMPLES))
    most = (realtime if model.hp.family.streams else chunked).most_samples(model, request)
    too_long = f"the audio is past the model's context, which holds {most / SAMPLE_RATE:.0f} s. Cut it into parts"
    if seconds and seconds > most / SAMPLE_RATE:
        raise AudioError(too_long)
    transcript = None
    if model.hp.family.streams:
        transcript = yield from _streaming(model, pieces, seconds, request, drafts, on_text)
    elif len(samples := gather(pieces, most, too_long)):
        transcript = yield from chunked.generate(model, samples, request, drafts)
    if not (transcript and transcript.seconds):
        raise AudioError("the audio is empty")
    lost = audio.warnings if isinstance(audio, Audio) else []
    return replace(transcript, warnings=list(dict.fromkeys(lost + transcript.warnings)))


@torch.inference_mode()
def run_audio_side(model: Model, samples: np.ndarray, request: Request) -> None:
    """As a transcription would, for the sake of a tap."""
    if not model.hp.family.streams:
        chunked.encode(model, samples)
        return
    stream = realtime.Stream(model, request.delay_ms)
    for feed in _in_feeds([samples], request):
        stream.hear(feed)
        stream.drop_undecoded()
    stream.end_audio()


def transcribe(
    model: Model,
    audio: np.ndarray | Pieces,
    request: Request | None = None,
    *,
    on_text: OnText = None,
    dump: Path | None = None,
    dump_steps: Collection[int] = DEFAULT_STEPS,
    dump_inner: Collection[str] = (),
    draft: Sequence[int] | None = (),
) -> Transcript:
    """Run 16 kHz mono samples, whole or in pieces as `open_audio` gives them.

    `on_text` gets a Realtime model's text as it comes. `dump` is a folder for every gate, and for the inner gates
    that match `dump_inner`.
    `draft` is the tokens that are expected, which makes a run that agrees far faster. With None, nothing is drafted.
    """
    request = request or Request()
    request.validate(model.hp)
    if dump and model.hp.family.streams and request.max_tokens:
        raise VoxgateError("A Realtime dump covers every position, so it cannot go with --max-tokens.")
    if not all(0 <= token < model.hp.vocab for token in draft or ()):
        raise VoxgateError(f"A draft must hold token ids, from 0 to {model.hp.vocab - 1}.")
    run = transcribing(model, audio, request, NO_DRAFTS if draft is None else drafts_for(model, draft), on_text)
    if dump is None:
        return alone(model, run)
    names = {*Graph(model.hp).names, *inner_gates(model.hp, dump_inner)}
    with tapped(model, dump, request.stream, dump_steps, names) as tap:
        transcript = alone(model, run)
        tap.record(transcript)
    return transcript
