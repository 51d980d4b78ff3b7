"""Whether logits are such as the head could give at all, whatever it read."""

import torch
from torch import Tensor

from voxgate.model.gates import HIDDEN
from voxgate.model.vocabulary import CONTROL_TOKENS
from voxgate.parity.measure.distances import Limits, distance
from voxgate.parity.reference.model import Case
from voxgate.parity.replay.executor import Executor
from voxgate.parity.replay.replayer import Comparison

_ROWS_A_CHANNEL = 8  # of the head, to solve for its input
_WIDEST_SPREAD_RATIO = 4  # the last norm fixes the size of the head's input, so the logits' spread varies little


def _nearest_possible(case: Case, logits: Tensor) -> Tensor:
    """The vocabulary is far larger than the decoder's width, so almost no vector is a product of the head."""
    reference = case.reference
    some = slice(CONTROL_TOKENS, CONTROL_TOKENS + _ROWS_A_CHANNEL * case.hp.decoder.width)
    weights = reference.loader.load(reference.head, some).cpu().double()
    hidden = torch.linalg.lstsq(weights.T @ weights, weights.T @ logits[:, some].T.cpu().double()).solution.T
    return Executor(case, {HIDDEN: hidden.to(logits)}).result([reference.head_stage(range(len(logits)))])[0]


def could_come_from_the_head(case: Case, at: Comparison, limits: Limits) -> bool:
    ratios = at.found.std(1) / at.clean.std(1)
    if not ((ratios > 1 / _WIDEST_SPREAD_RATIO) & (ratios < _WIDEST_SPREAD_RATIO)).all():
        return False
    return limits.allow(distance(at.found, _nearest_possible(case, at.found)))
