"""Whether logits are such as the head could give at all, whatever it read."""

import torch
from torch import Tensor

from voxgate.model.gates import HIDDEN
from voxgate.model.vocabulary import CONTROL_TOKENS
from voxgate.parity import policy
from voxgate.parity.measure.comparison import Comparison
from voxgate.parity.measure.distances import Limits, distance
from voxgate.parity.reference import Case
from voxgate.parity.replay import Executor

_ROWS_A_CHANNEL = 8  # of the head, to solve for its input


def _nearest_possible(case: Case, logits: Tensor) -> Tensor:
    """The vocabulary is far larger than the decoder's width, so almost no vector is a product of the head."""
    reference = case.reference
    some = slice(CONTROL_TOKENS, CONTROL_TOKENS + _ROWS_A_CHANNEL * case.hp.decoder.width)
    weights = reference.loader.load(reference.head, some).cpu().double()
    hidden = torch.linalg.lstsq(weights.T @ weights, weights.T @ logits[:, some].T.cpu().double()).solution.T
    return Executor(case, {HIDDEN: hidden.to(logits)}).result([reference.head_stage(range(len(logits)))])[0]


def could_come_from_the_head(case: Case, at: Comparison, limits: Limits) -> bool:
    ratios = at.found.std(1) / at.clean.std(1)
    if not ((ratios > 1 / policy.HEAD_SPREAD) & (ratios < policy.HEAD_SPREAD)).all():
        return False
    return limits.allow(distance(at.found, _nearest_possible(case, at.found)))
