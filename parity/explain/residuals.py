"""What is left of a port's error under some assumptions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from voxgate.parity.measure.distances import row_sizes
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Scene, Subject, every

_AT_ONCE = 48  # replays, which bounds their memory
_LAST_BITS = 1e-6  # of a row: two float32 computations of the same thing differ by less


@dataclass(frozen=True)
class Lead:
    assumed: Assumptions
    residual: float  # squared, with each row counted by its own size
    likeness: float = 0  # the cosine between what it changes and what the port does


class Residuals:
    """In every `stride`th row of a subject."""

    def __init__(self, scene: Scene, subject: Subject, stride: int) -> None:
        self.scene, self.subject, self._stride = scene, subject, stride
        self._found = every(stride, scene.found(subject))
        self._sizes = row_sizes(self._found).float()[:, None]
        self.floor = len(self._found) * _LAST_BITS**2
        self._errors: dict[Assumptions, Tensor | None] = {}  # under each start

    def per_row(self, residual: float) -> float:
        """As a relative error."""
        return math.sqrt(residual / len(self._found))

    def vectors(self, options: Sequence[Assumptions]) -> list[Tensor | None]:
        """None where the replay has another shape, or is not finite."""
        outputs = self.scene.replay(self.subject, [option.exact for option in options], self._stride)
        usable = (rows if rows.shape == self._found.shape and rows.isfinite().all() else None for rows in outputs)
        return [None if rows is None else ((self._found - rows) / self._sizes).flatten() for rows in usable]

    def leads(self, start: Assumptions, options: Sequence[Assumptions]) -> list[Lead]:
        """In their own order. Likeness is to the port's error under `start`."""
        if start not in self._errors:
            (self._errors[start],) = self.vectors([start])
        error, leads = self._errors[start], []
        for first in range(0, len(options), _AT_ONCE):
            some = options[first : first + _AT_ONCE]
            for option, left in zip(some, self.vectors(some), strict=True):
                leads.append(Lead(option, energy(left), _likeness(error, left)))
        return leads

    def best(self, start: Assumptions, options: Sequence[Assumptions]) -> Lead:
        return min(self.leads(start, options), key=lambda lead: lead.residual, default=Lead(start, math.inf))


def _likeness(error: Tensor | None, left: Tensor | None) -> float:
    return 0 if error is None or left is None else float(F.cosine_similarity(error - left, error, dim=0, eps=1e-30))


def energy(vector: Tensor | None) -> float:
    return math.inf if vector is None else float(vector.double().square().sum())
