"""Whether logits are such as the head could give at all, whatever it read."""

import torch
from torch import Tensor

from voxgate.model.gates import HIDDEN
from voxgate.model.vocabulary import CONTROL_TOKENS
from voxgate.parity import policy
from voxgate.parity.measure.comparison import Comparison
from voxgate.parity.reference import Case
from voxgate.parity.reference.weights import HEAD
from voxgate.parity.replay import Executor
from voxgate.parity.replay.region import centred

_ROWS_A_CHANNEL = 8  # of the head, to solve for its input


def _nearest_possible(case: Case, logits: Tensor) -> Tensor:
    """The vocabulary is far larger than the decoder's width, so almost no vector is a product of the head."""
    reference = case.reference
    some = slice(CONTROL_TOKENS, CONTROL_TOKENS + _ROWS_A_CHANNEL * case.hp.decoder.width)
    weights = centred(reference.loader.load(HEAD, some).cpu().double().T)
    hidden = torch.linalg.lstsq(weights @ weights.T, weights @ logits[:, some].T.cpu().double()).solution.T
    (nearest,) = Executor(case, {HIDDEN: hidden.to(logits)}).result([reference.head_stage(range(len(logits)))])
    return centred(nearest)


def could_come_from_the_head(case: Case, at: Comparison) -> bool:
    ratios = at.found.std(1) / at.clean.std(1)
    if not ((ratios > 1 / policy.HEAD_SPREAD) & (ratios < policy.HEAD_SPREAD)).all():
        return False
    return at.beside(_nearest_possible(case, at.found)).holds
