"""Where there is sound, to say so when there is none or too much, or when the model passes over it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from voxgate.audio.samples import too_loud
from voxgate.errors import some
from voxgate.model.hparams import TOKEN_MS, TOKEN_SAMPLES

_SILENCE, _SOUND = 1e-3, 3e-2  # peaks: 60 and 30 dB under full scale
_LONG_STRETCH = 15_000 // TOKEN_MS  # tokens' worth of sound


class Loudness:
    def __init__(self) -> None:
        self._peaks: list[float] = []  # of each token's samples
        self._count = 0

    def add(self, samples: np.ndarray) -> None:
        start = 0
        while start < len(samples):
            within = self._count % TOKEN_SAMPLES
            part = samples[start : start + TOKEN_SAMPLES - within]
            earlier = self._peaks.pop() if within else 0.0
            self._peaks.append(max(earlier, float(np.abs(part).max())))
            start += len(part)
            self._count += len(part)

    def wrong_level(self) -> list[str]:
        peak = max(self._peaks, default=0)
        return ["The audio is silent, so any text is invented."] if peak < _SILENCE else too_loud(peak)

    def unanswered(self, has_text: Sequence[bool], start: float) -> list[str]:
        """Realtime. `has_text` is by token, and `start` the time of the first sample."""
        spans = [
            f"{start + first * TOKEN_MS / 1000:.0f} s to {start + stop * TOKEN_MS / 1000:.0f} s"
            for first, stop in _runs_without(has_text[: len(self._peaks)])
            if sum(peak > _SOUND for peak in self._peaks[first:stop]) >= _LONG_STRETCH
        ]
        return [f"There is sound but no text from {some(spans, 10)}."] if spans else []


def _runs_without(flags: Sequence[bool]) -> Iterator[tuple[int, int]]:
    first = 0
    for flag, run in groupby(flags):
        stop = first + len(list(run))
        if not flag:
            yield first, stop
        first = stop
