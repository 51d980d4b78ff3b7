"""How far each of a port's tokens is behind the reference's best, beside how far rounding could put it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxgate.model.gates import HIDDEN
from voxgate.parity.measure.distances import MARGIN, ROW_FLOOR
from voxgate.parity.reference.model import Case
from voxgate.parity.replay.executor import Executor
from voxgate.parity.replay.hypothesis import Assumptions

_STEPS_AT_ONCE = 256
_LIKELIEST = 8


@dataclass(frozen=True)
class Choice:
    token: int
    likeliest: tuple[int, ...]
    lead: float  # of the best logit over the token's
    allowed: float  # the lead that rounding can overturn at this step
    imitated_leads: tuple[float, ...]  # over the token that each imitation chose

    @property
    def best(self) -> int:
        return self.likeliest[0]

    @property
    def is_near_tie(self) -> bool:
        return self.lead <= self.allowed


def weigh(case: Case, assumed: Assumptions, hidden: Sequence[Tensor], tokens: Sequence[int]) -> list[Choice]:
    """`hidden` is the head's input in each of the assumed variations, or only in the exact one."""
    choices = []
    for start in range(0, len(tokens), _STEPS_AT_ONCE):
        part = list(tokens[start : start + _STEPS_AT_ONCE])
        executor = Executor(case, {}, assumed.variations[: len(hidden)])
        executor.values[HIDDEN] = list(hidden)
        clean, *imitations = executor.result([case.head(range(start, start + len(part)))])
        likeliest = clean.topk(_LIKELIEST).indices
        best = likeliest[:, :1]
        behind = clean.gather(1, best) - clean
        allowed = ROW_FLOOR * clean.std(1)
        for moved in (rows - clean for rows in imitations):
            # The RMS by which the other logits move against the best, doubled for the tail.
            against_best = (moved - moved.gather(1, best)).square().mean(1).sqrt()
            allowed = allowed.maximum(2 * MARGIN * against_best.nan_to_num(0, 0))
        imitated = behind.gather(1, torch.stack([rows.argmax(1) for rows in imitations or [clean]], 1))
        columns = likeliest, behind[range(len(part)), part], allowed, imitated
        for token, top, lead, most, leads in zip(part, *(column.tolist() for column in columns), strict=True):
            choices.append(Choice(token, tuple(top), lead, most, tuple(leads)))
    return choices


def first_stray(choices: Sequence[Choice]) -> int | None:
    """The first token that rounding does not explain: by itself, or as one of too many that lose a near-tie."""
    for step, choice in enumerate(choices):
        if not choice.is_near_tie:
            return step
    # The same near-tie comes back again and again over silence or in a loop, and counts once.
    lost = {(choice.best, choice.token): choice.lead / choice.allowed for choice in choices if choice.lead}
    shares = [[lead / choice.allowed for lead in choice.imitated_leads] for choice in choices if choice.allowed]
    imitated = max(map(sum, zip(*shares, strict=True)), default=0)
    if sum(lost.values()) > 1 + MARGIN * imitated:
        return next(step for step, choice in enumerate(choices) if choice.lead)
    return None
