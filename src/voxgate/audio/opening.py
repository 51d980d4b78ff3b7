"""Open a recording. An error that it causes bears its name, and no other error does."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO, FileIO
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from voxgate.audio.bytestream import ByteStream
from voxgate.audio.recording import Audio, Undecodable
from voxgate.audio.samples import gather
from voxgate.errors import AudioError, VoxgateError
from voxgate.model.hparams import SAMPLE_RATE
from voxgate.support.terminal import log

STDIN = "-"
Source = str | Path | bytes | BinaryIO  # a path, or a file's content
_RAW_PCM = {"sample_rate": str(SAMPLE_RATE), "ch_layout": "mono"}
# PyAV 18 raises on a tag that is not UTF-8 unless it gets this option. PyAV 19 needs no option, and refuses it.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


def _why_unreadable(source: ByteStream) -> str:
    if source.is_mp4 and not source.seekable():
        return "an MP4 or M4A file may keep its index at the end, which a pipe cannot reach. Give its path."
    return "not audio, or damaged." + " Headerless samples need --raw-pcm." * source.could_be_samples


@contextmanager
def _decoding(source: ByteStream, raw_pcm: bool, track: int | None, channel: int | None) -> Iterator[Audio]:
    if not source.head:
        raise AudioError("the file is empty")
    if raw_pcm and source.is_container:
        raise AudioError("it is a container with a header, not bare samples. Leave out --raw-pcm.")
    # A file object and an empty whitelist: FFmpeg would otherwise follow URLs in names and playlists.
    options = {"protocol_whitelist": "none"}
    if raw_pcm:
        options |= _RAW_PCM
    if not source.seekable():
        options["probesize"] = "4096"
    try:
        form = "s16le" if raw_pcm else None
        with av.open(source, "r", form, options, **_ANY_TAGS) as container:
            yield Audio(container, source, track, channel)
    except (av.FFmpegError, Undecodable):
        raise AudioError(_why_unreadable(source)) from None


def _opened(source: Source) -> tuple[FileIO | BytesIO, str]:
    """With its name."""
    if not isinstance(source, str | os.PathLike):
        content = source.read() if hasattr(source, "read") else source
        return BytesIO(content), str(getattr(source, "name", "audio"))
    if str(source) == STDIN:
        return FileIO(sys.stdin.fileno(), closefd=False), "stdin"
    try:
        return FileIO(source), str(source)
    except OSError as error:
        raise VoxgateError(f"{source}: {error.strerror}") from None


@contextmanager
def open_audio(
    path: Source, raw_pcm: bool = False, track: int | None = None, channel: int | None = None
) -> Iterator[Audio]:
    """Open a file, or stdin for `-`. `raw_pcm` means 16-bit little-endian mono at 16 kHz.

    Tracks and channels count from 1. By default the container's default track is heard, with its channels mixed.
    """
    file, name = _opened(path)
    try:
        with file, _decoding(ByteStream(file, name), raw_pcm, track, channel) as audio:
            yield audio
    except AudioError as error:
        raise VoxgateError(f"{name}: {error}") from None


def read_audio(path: Source, most_seconds: float = float("inf")) -> tuple[np.ndarray, list[str]]:
    """A whole recording in memory, and the warnings about it."""
    with open_audio(path) as audio:
        samples = gather(audio, most_seconds * SAMPLE_RATE, f"it is longer than the limit of {most_seconds:.0f} s")
        return samples, audio.warnings


def load_audio(path: Source, most_seconds: float = float("inf")) -> np.ndarray:
    """A whole recording in memory. What was lost goes to the log."""
    samples, warnings = read_audio(path, most_seconds)
    for warning in warnings:
        log.warning("%s: %s", path if isinstance(path, str | Path) else "audio", warning)
    return samples
