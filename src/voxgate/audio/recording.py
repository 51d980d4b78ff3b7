"""An open recording: its track mixed to mono at 16 kHz, and a sentence for each thing that was lost."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np
import soxr

from voxgate.audio.bytestream import ByteStream
from voxgate.audio.samples import too_loud
from voxgate.audio.track import Gap, Track
from voxgate.errors import AudioError, some
from voxgate.model.hparams import SAMPLE_RATE

_CANCELLED = 0.01  # the share of the channels' energy that is left in their mix


class Undecodable(AudioError):
    """Not one packet could be decoded."""


class Audio:
    """Iterating decodes it, a piece at a time. `start` and `warnings` are complete after that."""

    def __init__(self, container: Any, source: ByteStream, track: int | None, channel: int | None) -> None:
        self._source, self._channel = source, channel
        self._track = Track(container, track, source.size if source.seekable() else None)
        self._track_was_chosen = track is not None
        self.seconds = self._track.stated_seconds
        self.guessed_seconds = container.duration and container.duration / av.time_base  # may be far off
        self._gaps: list[Gap] = []
        self._channel_energy = self._mix_energy = self._peak = 0.0
        self._ended = False

    @property
    def start(self) -> float:
        """The time of the first sample on the container's clock: a film's sound may begin after its picture."""
        return self._track.start

    def __iter__(self) -> Iterator[np.ndarray]:
        # A broadcast or a joined file can change its format midway.
        for form, run in groupby(self._track, _form):
            if form:
                yield from _resampled(map(self._mono, _as_float(run)), rate=form[0])
            else:
                yield from self._silence(run)
        self._ended = True
        if not self._track.seconds:
            raise Undecodable if self._track.ends_damaged or self._source.is_mp4 else AudioError("the audio is empty")

    def _silence(self, gaps: Iterable[Gap]) -> Iterator[np.ndarray]:
        for gap in gaps:
            self._gaps.append(gap)
            count = round(gap.seconds * SAMPLE_RATE)
            for done in range(0, count, SAMPLE_RATE):
                yield np.zeros(min(SAMPLE_RATE, count - done), np.float32)

    def _mono(self, frame: Any) -> np.ndarray:
        channels = frame.to_ndarray().reshape(frame.samples, -1)
        self._peak = max(self._peak, float(np.abs(channels).max(initial=0)))
        if self._channel is not None:
            if not 1 <= self._channel <= channels.shape[1]:
                raise AudioError(f"it has no channel {self._channel}, only {channels.shape[1]}")
            return channels[:, self._channel - 1].copy()
        mix = channels.mean(axis=1)
        self._channel_energy += float(np.vdot(channels, channels)) / channels.shape[1]
        self._mix_energy += float(np.vdot(mix, mix))
        return mix

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings())

    def _warnings(self) -> Iterator[str]:
        track = self._track
        if track.count > 1 and not self._track_was_chosen:
            yield f"There are {track.count} audio tracks, and this is track {track.number}. Choose with --track."
        if self._gaps:
            spans = (f"{gap.seconds:.2f} s at {self.start + gap.start:.2f} s" for gap in self._gaps)
            yield f"Some of the audio is damaged or missing, and was heard as silence: {some(spans, 10)}."
        if self._ended and self._gaps and (skipped := track.skipped_seconds) > 0.1:
            yield f"About {skipped:.1f} s more were unreadable there, so later times are early by as much."
        if self._ended and (reason := self._wrong_ending()):
            yield f"The audio ends at {self.start + track.seconds:.2f} s, and {reason}."
        if self._mix_energy < _CANCELLED * self._channel_energy:
            yield "The channels cancel each other, so their mix is silent. Choose one, as with --channel 1."
        yield from too_loud(self._peak)

    def _wrong_ending(self) -> str | None:
        track = self._track
        if track.stated_seconds and track.is_cut:
            return f"it is cut short or damaged: its header gives {self.start + track.stated_seconds:.2f} s"
        return self._source.wrong_ending() or ("its last packets are damaged" if track.ends_damaged else None)


def _form(frame: Any) -> tuple[int, str, str] | None:
    return None if isinstance(frame, Gap) else (frame.sample_rate, frame.layout.name, frame.format.name)


def _as_float(frames: Iterable[Any]) -> Iterator[Any]:
    converter = av.AudioResampler(format="flt")
    for frame in frames:
        yield from converter.resample(frame)


def _resampled(pieces: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    if rate == SAMPLE_RATE:
        yield from pieces
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    yield from map(resampler.resample_chunk, pieces)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
