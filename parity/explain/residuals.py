"""What is left of a port's error under some hypothesis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from voxgate.parity.measure import row_sizes
from voxgate.parity.replay import Form, Hypothesis, Region, Replayer, strided

_AT_ONCE = 48  # replays, which bounds their memory
_LAST_BITS = 1e-6  # of a row: two float32 computations of the same thing differ by less


@dataclass(frozen=True)
class Fit:
    hypothesis: Hypothesis
    residual: float  # squared, with each row counted by its own size
    likeness: float = 0  # the cosine between what it changes and what the port does

    @property
    def newest(self) -> Form:
        return self.hypothesis.forms[-1]


class Residuals:
    """In every `stride`th row of a region."""

    def __init__(self, replayer: Replayer, region: Region, stride: int) -> None:
        self.replayer, self.region, self._stride = replayer, region, stride
        self._found = strided(stride, replayer.found(region))
        self._sizes = row_sizes(self._found).float()[:, None]
        self.floor = len(self._found) * _LAST_BITS**2
        self._errors: dict[Hypothesis, Tensor | None] = {}  # under each start

    def per_row(self, residual: float) -> float:
        """As a relative error."""
        return math.sqrt(residual / len(self._found))

    def vectors(self, options: Sequence[Hypothesis]) -> list[Tensor | None]:
        """None where the replay has another shape, or is not finite."""
        outputs = self.replayer.replay(self.region, [option.exact for option in options], self._stride)
        usable = (rows if rows.shape == self._found.shape and rows.isfinite().all() else None for rows in outputs)
        return [None if rows is None else ((self._found - rows) / self._sizes).flatten() for rows in usable]

    def fits(self, start: Hypothesis, options: Sequence[Hypothesis]) -> list[Fit]:
        """In their own order. Likeness is to the port's error under `start`."""
        if start not in self._errors:
            (self._errors[start],) = self.vectors([start])
        error, fits = self._errors[start], []
        for first in range(0, len(options), _AT_ONCE):
            some = options[first : first + _AT_ONCE]
            for option, left in zip(some, self.vectors(some), strict=True):
                fits.append(Fit(option, energy(left), _likeness(error, left)))
        return fits

    def best(self, start: Hypothesis, options: Sequence[Hypothesis]) -> Fit:
        return min(self.fits(start, options), key=lambda fit: fit.residual, default=Fit(start, math.inf))


def _likeness(error: Tensor | None, left: Tensor | None) -> float:
    return 0 if error is None or left is None else float(F.cosine_similarity(error - left, error, dim=0, eps=1e-30))


def energy(vector: Tensor | None) -> float:
    return math.inf if vector is None else float(vector.double().square().sum())
