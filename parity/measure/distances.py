"""Distances between tensors, and the limits on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.parity import policy
from voxgate.parity.result import Distance, LogitAgreement

_HEAT_CELLS = (120, 48)


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, dtype=torch.float64)


def row_sizes(reference: Tensor) -> Tensor:
    """Each row's norm, though a row of almost nothing counts as a set share of the usual one."""
    sizes = _norms(reference)
    return sizes.clamp(min=float(sizes.median()) / policy.SMALL_ROW + 1e-30)


def row_errors(found: Tensor, reference: Tensor) -> Tensor:
    return _norms(found - reference) / row_sizes(reference)


def distance(found: Tensor, reference: Tensor) -> Distance:
    difference = (found - reference).abs_()
    rows = _norms(difference)
    relative = rows.norm() / _norms(reference).norm().clamp(min=1e-30)
    worst = (rows / row_sizes(reference)).max()
    return Distance(float(relative), float(worst), float(difference.max()), float(difference.mean(dtype=torch.float64)))


@dataclass(frozen=True)
class Limits:
    tensor: float
    row: float
    noise: float = 0  # the worst imitation's error, for the tensor and for a row
    row_noise: float = 0

    @classmethod
    def derive(cls, reference: Tensor, imitations: Sequence[Tensor], each_row_alone: bool = False) -> "Limits":
        # An imitation that overflows must not allow everything.
        errors = [distance(rows if rows.isfinite().all() else reference, reference) for rows in imitations]
        row_noise = max((found.worst_row for found in errors), default=0.0)
        noise = row_noise if each_row_alone else max((found.rel_l2 for found in errors), default=0.0)
        tensor, row = max(policy.TENSOR_FLOOR, policy.MARGIN * noise), max(policy.ROW_FLOOR, policy.MARGIN * row_noise)
        return cls(tensor, row, noise, row_noise)

    @property
    def above_noise(self) -> float:
        """The error from which on a row stands out, even if it is within the limit for rows."""
        return max(policy.TENSOR_FLOOR, policy.MARGIN * self.row_noise)

    def allow(self, found: Distance) -> bool:
        return found.rel_l2 <= self.tensor and found.worst_row <= self.row

    def breach(self, found: Distance) -> str:
        if found.rel_l2 > self.tensor:
            return f"It is off by {found.rel_l2:.1e}, over its limit of {self.tensor:.1e}."
        return f"Its worst row is off by {found.worst_row:.1e}, over the limit of {self.row:.1e}."


def agreement(found: Tensor, reference: Tensor) -> LogitAgreement:
    ours, theirs = (logits.double().log_softmax(-1) for logits in (found, reference))
    divergence = float(F.kl_div(ours, theirs, log_target=True, reduction="sum"))
    return LogitAgreement(max(divergence, 0.0), bool(found.argmax() == reference.argmax()))


def wrong_rows(found: Tensor, reference: Tensor, limit: float) -> list[int]:
    return (row_errors(found, reference) > limit).nonzero().flatten().tolist()


def whereabouts(found: Tensor, reference: Tensor, limits: Limits) -> tuple[int | None, str]:
    """The first wrong row, and in words where the error sits."""
    errors = row_errors(found, reference)
    wrong = wrong_rows(found, reference, limits.row) or wrong_rows(found, reference, limits.above_noise)
    shares = (found - reference).double().square().sum(0)
    top, channels = (shares / shares.sum()).topk(min(3, len(shares)))
    if top.sum() > 0.5:
        across = f"{top.sum():.0%} of it in channels {', '.join(map(str, channels.tolist()))}"
    else:
        across = "spread over the channels"
    if len(errors) == 1 or not wrong:
        return None, f"The error is {across}."
    rows = f"{len(wrong)} of {len(errors)} rows, between {wrong[0]} and {wrong[-1]} (worst: {int(errors.argmax())})"
    return wrong[0], f"It stands out from the noise in {rows}, {across}."


def heat_map(found: Tensor, reference: Tensor) -> list[list[float]]:
    """The largest error in each cell of a coarse grid over [rows, channels], relative to its row's RMS."""
    relative = (found - reference).abs() / (row_sizes(reference) / reference.shape[1] ** 0.5)[:, None]
    cells = [min(size, most) for size, most in zip(relative.shape, _HEAT_CELLS, strict=True)]
    return F.adaptive_max_pool2d(relative[None], cells)[0].tolist()
