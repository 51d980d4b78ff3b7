"""The limits on a deviation, which come from imitations of the port's rounding.

A row's *noise* is its worst error in any imitation. The limits are set by the typical row, which is the median. A row
that rounding moves further than that is discounted by as much, so it can neither fail a right port nor widen the limits
of the other rows. Further imitations never narrow a limit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from voxgate.parity import policy
from voxgate.parity.measure.deviation import Deviation, Trend


@dataclass(frozen=True)
class Bound:
    """One statistic of a deviation, beside its limit."""

    error: float
    limit: float
    breach: str  # the sentence for an error that is over the limit

    @property
    def share(self) -> float:
        if self.error <= self.limit:
            return self.error / self.limit if self.limit else 0
        return self.error / self.limit if self.limit and math.isfinite(self.error) else math.inf

    def __str__(self) -> str:
        return self.breach.format(error=f"{self.error:.1e}", limit=f"{self.limit:.1e}")


@dataclass(frozen=True)
class Limits:
    tensor: float  # on the RMS of the rows' errors
    row: float  # on the error of any one row
    noise: float = 0  # of the typical row
    row_noises: Tensor = field(default_factory=lambda: torch.zeros(()))
    trends: dict[Trend, float] = field(default_factory=dict)

    @classmethod
    def derive(cls, imitations: Sequence[Deviation], is_chaotic: bool = False, least_noise: float = 0) -> "Limits":
        """Across several blocks, noise `is_chaotic`: it may hit any row as hard as it hit an imitation's worst."""
        if not imitations:
            return cls(policy.TENSOR_FLOOR, policy.ROW_FLOOR)
        row_noises = torch.stack([one.by_row for one in imitations]).amax(0).clamp(min=least_noise)
        noise, for_the_worst = float(row_noises.median()), policy.MARGIN * float(row_noises.max())
        tensor = max(policy.TENSOR_FLOOR, policy.MARGIN * noise)
        row = max(policy.ROW_FLOOR, for_the_worst if is_chaotic else min(for_the_worst, policy.ROW_MARGIN * noise))
        # A median is at most √2 times the RMS, so no trend fails a gate that holds without imitations.
        least = max(math.sqrt(2) * policy.TENSOR_FLOOR, policy.LEAST_TREND * noise)
        drawn = [one.trends for one in imitations]
        trends = {trend: max(least, *(policy.MARGIN * sizes[trend] for sizes in drawn)) for trend in drawn[0]}
        return cls(tensor, row, noise, row_noises, trends)

    @property
    def above_noise(self) -> float:
        """The error from which on any row stands out, even if it is within the limit for rows."""
        return max(policy.TENSOR_FLOOR, policy.MARGIN * float(self.row_noises.max()))

    def for_the_tensor(self, found: Deviation) -> Tensor:
        """Each row's error, as it counts towards the limit on the tensor."""
        return _discounted(found.by_row, policy.MARGIN * self.row_noises, self.tensor)

    def for_a_row(self, found: Deviation) -> Tensor:
        """And as it counts against the limit on a row."""
        own_limits = (policy.ROW_MARGIN * self.row_noises).clamp(max=self.above_noise)
        return _discounted(found.by_row, own_limits, self.row)

    def on_sizes(self, overall: float, worst_row: float) -> list[Bound]:
        return [
            Bound(overall, self.tensor, "It is off by {error}, over its limit of {limit}."),
            Bound(worst_row, self.row, "Its worst row is off by {error}, over the limit of {limit}."),
        ]

    def bounds(self, found: Deviation) -> list[Bound]:
        """On the tensor, on its worst row, and on each trend."""
        overall, worst_row = self.for_the_tensor(found).square().mean().sqrt(), self.for_a_row(found).max()
        bounds = self.on_sizes(float(overall), float(worst_row))
        for trend, size in found.trends.items():
            breach = f"Its error holds {trend.value}, of {{error}}. Rounding explains at most {{limit}} of that kind."
            bounds.append(Bound(size, self.trends.get(trend, math.inf), breach))
        return bounds


def _discounted(errors: Tensor, own_limits: Tensor, limit: float) -> Tensor:
    return errors / (own_limits.to(errors) / limit).clamp(min=1) if limit else errors


def is_steady(imitations: Sequence[Deviation]) -> bool:
    """Whether the noise has so many dimensions that any draw of it is about as large as any other.

    Such draws are all equally far apart. Three draws of one random number never are.
    """
    apart = torch.pdist(torch.stack([one.sample for one in imitations]))
    return len(apart) > 1 and bool(apart.max() < policy.STEADY * apart.min())
