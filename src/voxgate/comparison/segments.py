"""The part of a recording that a line of a manifest is about."""

from dataclasses import dataclass

import numpy as np

from voxgate.errors import AudioError
from voxgate.model.hparams import SAMPLE_RATE

_ROUNDING = SAMPLE_RATE  # a duration that is only the file's length may be rounded down to whole seconds


@dataclass(frozen=True)
class Segment:
    """In seconds. By default it is the whole recording."""

    offset: float | None = None
    duration: float | None = None

    def cut(self, samples: np.ndarray) -> np.ndarray:
        start = round((self.offset or 0) * SAMPLE_RATE)
        stop = len(samples) if self.duration is None else start + round(self.duration * SAMPLE_RATE)
        if start and start >= len(samples):
            raise AudioError(f"its offset is past the end of the recording, at {len(samples) / SAMPLE_RATE:.2f} s")
        is_whole = self.offset is None and len(samples) - stop < _ROUNDING
        return samples if is_whole else samples[start:stop]


WHOLE = Segment()
