"""How some rows stray from the reference's: each by itself, and all together in one direction.

Each row's error is taken relative to that row's own size, since one row of a trained model can hold nearly all of a
tensor's energy. Rounding errors point every way, and so cancel in an average. What does not cancel is a *trend*.
"""

from dataclasses import dataclass
from enum import Enum

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.parity.measure.distances import row_sizes

_SAMPLED_VALUES = 1 << 14


class Trend(Enum):
    """Each value is how a report names it."""

    GAIN = "a gain"
    UPDATE_GAIN = "a gain on what the blocks add to their input"
    BIAS = "a bias that the rows share"


@dataclass(frozen=True)
class Deviation:
    by_row: Tensor  # the error's size
    gains: dict[Trend, Tensor]  # for each row, the part of its error that lies in that direction
    bias: float
    sample: Tensor  # the error in some of the rows

    @property
    def trends(self) -> dict[Trend, float]:
        """Their sizes, relative to a row. Medians, so that a few chaotic rows make no gain."""
        return {trend: abs(float(rows.median())) for trend, rows in self.gains.items()} | {Trend.BIAS: self.bias}

    def row(self, n: int) -> "Deviation":
        gains = {trend: rows[n : n + 1] for trend, rows in self.gains.items()}
        return Deviation(self.by_row[n : n + 1], gains, 0, self.sample)


class Baseline:
    def __init__(self, clean: Tensor, start: Tensor | None = None) -> None:
        """`clean` holds the reference's rows. `start` is what its blocks added to, if the port dumped that."""
        self.clean, self._start = clean, start
        self._sizes = row_sizes(clean).float()[:, None]

    def _directions(self) -> dict[Trend, Tensor]:
        update = {} if self._start is None else {Trend.UPDATE_GAIN: self.clean - self._start}
        return {trend: F.normalize(rows / self._sizes) for trend, rows in ({Trend.GAIN: self.clean} | update).items()}

    def deviation(self, rows: Tensor) -> Deviation:
        error = (rows - self.clean).div_(self._sizes)
        by_row = torch.linalg.vector_norm(error, dim=1, dtype=torch.float64)
        gains = {trend: torch.linalg.vecdot(error, direction) for trend, direction in self._directions().items()}
        bias = float(error.mean(0).norm()) if len(error) > 1 else 0.0
        sample = error[:: error.numel() // _SAMPLED_VALUES + 1].flatten().clone()
        return Deviation(by_row, gains, bias, sample)
