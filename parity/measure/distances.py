"""Distances between tensors, and where an error sits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.parity import policy
from voxgate.parity.replay.region import centred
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
    """Each row is weighed by its own size, so that a huge row does not decide for the others."""
    difference = (found - reference).abs_()
    rows = _norms(difference) / row_sizes(reference)
    overall, largest = rows.square().mean().sqrt(), difference.max()
    return Distance(float(overall), float(rows.max()), float(largest), float(difference.mean(dtype=torch.float64)))


def between_logits(found: Tensor, reference: Tensor) -> Distance:
    """The relative errors are of the centred logits. The absolute ones, which a tolerance file bounds, are not."""
    relative, absolute = distance(centred(found), centred(reference)), distance(found, reference)
    return Distance(relative.rel_l2, relative.worst_row, absolute.max_abs, absolute.mean_abs)


def agreement(found: Tensor, reference: Tensor) -> LogitAgreement:
    ours, theirs = (logits.double().log_softmax(-1) for logits in (found, reference))
    divergence = float(F.kl_div(ours, theirs, log_target=True, reduction="sum"))
    return LogitAgreement(max(divergence, 0.0), bool(found.argmax() == reference.argmax()))


def wrong_rows(found: Tensor, reference: Tensor, limit: float) -> list[int]:
    return (row_errors(found, reference) > limit).nonzero().flatten().tolist()


def whereabouts(found: Tensor, reference: Tensor, wrong: list[int]) -> tuple[int | None, str]:
    """The first of the `wrong` rows, and in words where the error sits."""
    errors = row_errors(found, reference)
    shares = ((found - reference) / row_sizes(reference)[:, None]).square().sum(0)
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
