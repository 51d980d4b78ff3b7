"""How far each of a port's tokens is behind the reference's best, beside how far rounding could put it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxgate.model.gates import HIDDEN
from voxgate.parity import policy
from voxgate.parity.reference import Case
from voxgate.parity.replay import Executor, Hypothesis

_STEPS_AT_ONCE = 256


@dataclass(frozen=True)
class Choice:
    token: int
    likeliest: tuple[int, ...]
    margin: float  # of the best logit over the token's
    allowed: float  # the margin that rounding can overturn at this step
    imitated_margins: tuple[float, ...]  # over the token that each imitation chose

    @property
    def best(self) -> int:
        return self.likeliest[0]

    @property
    def is_near_tie(self) -> bool:
        return self.margin <= self.allowed


def near_tie_margins(clean: Tensor, imitations: Sequence[Tensor], likeliest: Tensor) -> Tensor:
    """For each step, the margin that rounding can overturn. Only its effect on the best token's rivals counts."""
    allowed = policy.ROW_FLOOR * clean.std(1)
    for moved in ((rows - clean).gather(1, likeliest) for rows in imitations):
        against_best = (moved[:, 1:] - moved[:, :1]).square().mean(1).sqrt()
        allowed = allowed.maximum(policy.NEAR_TIE * against_best.nan_to_num(0, 0))
    return allowed


def token_choices(case: Case, hypothesis: Hypothesis, hidden: Sequence[Tensor], tokens: Sequence[int]) -> list[Choice]:
    """`hidden` is the head's input in each of the hypothesis's variations, or only in the exact one."""
    choices = []
    for start in range(0, len(tokens), _STEPS_AT_ONCE):
        part = list(tokens[start : start + _STEPS_AT_ONCE])
        executor = Executor(case, {}, hypothesis.variations[: len(hidden)])
        executor.values[HIDDEN] = list(hidden)
        clean, *imitations = executor.result([case.head(range(start, start + len(part)))])
        likeliest = clean.topk(1 + policy.RIVAL_TOKENS).indices
        behind = clean.amax(1, keepdim=True) - clean
        allowed = near_tie_margins(clean, imitations, likeliest)
        imitated = behind.gather(1, torch.stack([rows.argmax(1) for rows in imitations or [clean]], 1))
        columns = likeliest, behind[range(len(part)), part], allowed, imitated
        for token, top, margin, most, margins in zip(part, *(column.tolist() for column in columns), strict=True):
            choices.append(Choice(token, tuple(top), margin, most, tuple(margins)))
    return choices


def first_departure(choices: Sequence[Choice]) -> int | None:
    """The first token that rounding does not explain: by itself, or as one of too many that lose a near-tie."""
    for step, choice in enumerate(choices):
        if not choice.is_near_tie:
            return step
    # The same near-tie comes back again and again over silence or in a loop, and counts once.
    lost = {(choice.best, choice.token): choice.margin / choice.allowed for choice in choices if choice.margin}
    shares = [[margin / choice.allowed for margin in choice.imitated_margins] for choice in choices if choice.allowed]
    imitated = max(map(sum, zip(*shares, strict=True)), default=0)
    if sum(lost.values()) > policy.LOST_TIES + policy.MARGIN * imitated:
        return next(step for step, choice in enumerate(choices) if choice.margin)
    return None
