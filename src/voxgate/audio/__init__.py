"""Any audio or video file, or a pipe, as 16 kHz mono float32."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr

from voxgate.errors import VoxgateError
from voxgate.model.hparams import SAMPLE_RATE

STDIN = "-"
_RAW_PCM = {"sample_rate": str(SAMPLE_RATE), "ch_layout": "mono"}


class _Pipe:
    """Hands over whatever has arrived, where a buffered read would wait for more."""

    @staticmethod
    def read(size: int) -> bytes:
        return os.read(sys.stdin.fileno(), size)


class Audio:
    """An open recording. Iterating decodes it, a piece at a time."""

    def __init__(self, container: Any) -> None:
        if not container.streams.audio:
            raise VoxgateError("it has no audio track")
        self._container = container
        self.seconds: float | None = container.duration / av.time_base if container.duration else None

    def __iter__(self) -> Iterator[np.ndarray]:
        frames = self._container.decode(audio=0)
        heard = 0
        # A broadcast or a joined file can change its format midway.
        for (rate, *_), run in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
            for samples in _resampled(map(_mono, _as_float(run)), rate):
                heard += len(samples)
                yield samples
        if not heard:
            raise VoxgateError("the audio is empty")


def _as_float(frames: Iterable[Any]) -> Iterator[Any]:
    converter = av.AudioResampler(format="flt")
    for frame in frames:
        yield from converter.resample(frame)


def _mono(frame: Any) -> np.ndarray:
    return frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)


def _resampled(pieces: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    if rate == SAMPLE_RATE:
        yield from pieces
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    yield from map(resampler.resample_chunk, pieces)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def checked(samples: np.ndarray) -> np.ndarray:
    """The samples as float32, if a model can hear them."""
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise VoxgateError("samples must be a flat array of floats from -1 to 1, mono, at 16 kHz")
    if not (np.abs(samples) < 1e9).all():
        raise VoxgateError("the audio holds NaN or infinite samples")
    return samples.astype(np.float32, copy=False)


@contextmanager
def open_audio(path: str | Path, raw_pcm: bool = False) -> Iterator[Audio]:
    """Open a file, or stdin for `-`. `raw_pcm` means 16-bit little-endian mono at 16 kHz.

    An error that is raised while it is open gets the file's name.
    """
    piped = str(path) == STDIN
    # A file object and an empty whitelist: FFmpeg would otherwise follow URLs in names and playlists.
    options = {"protocol_whitelist": "none"} | (_RAW_PCM if raw_pcm else {}) | ({"probesize": "4096"} if piped else {})
    name = "stdin" if piped else path
    try:
        with (
            nullcontext(_Pipe()) if piped else open(path, "rb") as file,
            av.open(file, "r", format="s16le" if raw_pcm else None, options=options) as container,
        ):
            audio = Audio(container)
            if piped:  # a header on a pipe can only guess
                audio.seconds = None
            yield audio
    except av.FFmpegError as error:
        hint = "" if raw_pcm else " Headerless samples need --raw-pcm."
        raise VoxgateError(f"{name}: not audio, or damaged ({error.strerror}).{hint}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError, VoxgateError) as error:
        raise VoxgateError(f"{name}: {getattr(error, 'strerror', error)}") from None


def load_audio(path: str | Path, most_seconds: float = float("inf")) -> np.ndarray:
    """A whole recording in memory."""
    with open_audio(path) as audio:
        return gather(audio, most_seconds * SAMPLE_RATE, f"it is longer than the limit of {most_seconds:.0f} s")


def gather(pieces: Iterable[np.ndarray], most_samples: float, too_long: str) -> np.ndarray:
    kept, count = [np.empty(0, np.float32)], 0
    for piece in pieces:
        kept.append(checked(piece))
        count += len(piece)
        if count > most_samples:
            raise VoxgateError(too_long)
    return np.concatenate(kept)
