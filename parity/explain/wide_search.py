"""The wider search, for a gate that no listed fault explains: every number, choice, weight and move of rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from voxgate.model.gates import Axis, Part
from voxgate.parity import policy
from voxgate.parity.catalogue.numbers import numbers, position_offset
from voxgate.parity.catalogue.rows import seam_forms
from voxgate.parity.catalogue.structure import CHOICE_FORMS
from voxgate.parity.catalogue.tensors import Weight, weights_of, whole_block_borrowed
from voxgate.parity.explain import fitting
from voxgate.parity.explain.residuals import Fit, energy
from voxgate.parity.explain.search import RIVALS, Search, applicable, misplaced
from voxgate.parity.replay import Form, Hypothesis, Number, Region, Replayer

MOST_BLOCKS = 2  # between two dumped gates, since it takes some hundred replays
_LIKELIEST_WEIGHTS = 6
_LIKELIEST_HEADS = 3
_NEAR_MISSES = 3


def _without_head(head: int, heads: Tensor) -> Tensor:
    return heads.index_fill(0, torch.tensor(head, device=heads.device), 0)


class WideSearch(Search):
    rounds = 3
    wrong_rows = 48

    def __init__(self, replayer: Replayer, region: Region, start: Hypothesis) -> None:
        super().__init__(replayer, region, start)
        stages = {stage.host if not stage.stack else stage.side: stage for stage in replayer.segment(region).stages}
        self._stages = list(stages.values())  # one of each kind

    def _fit(self, start: Hypothesis, number: Number, guesses: Sequence[float] = (), effort: int = 1) -> list[Fit]:
        if not applicable(self.replayer, self.region, start, [number.at(number.right)]):
            return []
        fit = fitting.fitted(self.residuals, start, number, guesses, effort)
        if fit.hypothesis == start:
            return []
        found_before = any(form.number and form not in self._start.forms for form in start.forms)
        return [fitting.descended(self.residuals, fit.hypothesis, self._start) if found_before else fit]

    def _of_rows_and_numbers(self, start: Hypothesis) -> Iterator[list[Fit]]:
        case, region, stage = self.replayer.case, self.region, self.region.stage
        rows = misplaced(self.replayer, region, start)
        by_row = region.gate.is_activation and not region.since
        if by_row:
            rows_per_frame = 2 if region.gate.axis is Axis.MEL_FRAME else 1
            yield self.with_each(start, [*rows.forms(), *seam_forms(stage, rows.wrong, rows_per_frame)])
        first_wrong = rows.wrong[:1] if by_row else [len(case.prompt)]
        for number in numbers(case):
            yield self._fit(start, number, first_wrong if number.fault.in_few_rows else ())
        for row in first_wrong:
            if row or stage.part in (Part.Q_ROT, Part.K_ROT):
                yield self._fit(start, position_offset(stage.side, row))

    def _heads_exchanged(self, start: Hypothesis, weight: Weight) -> Iterator[Form]:
        """Any two of those that the port's error is most like the lack of."""
        lacking = self.with_each(start, [weight.by_head(partial(_without_head, head)) for head in range(weight.heads)])
        likeliest = sorted(range(len(lacking)), key=lambda head: -lacking[head].likeness)[:_LIKELIEST_HEADS]
        for one, other in combinations(likeliest, 2):
            yield weight.in_order([{one: other, other: one}.get(head, head) for head in range(weight.heads)])

    def _of_weights(self, start: Hypothesis) -> Iterator[list[Fit]]:
        """A port that lacks a weight, or has any other in its place, has an error like that of dropping it."""
        hp = self.replayer.case.hp
        siblings = {weight: group for stage in self._stages for group in [weights_of(hp, stage)] for weight in group}
        dropped = self.residuals.fits(start, [start.with_forms(weight.dropped) for weight in siblings])
        yield dropped
        likeness = {weight: abs(fit.likeness) for weight, fit in zip(siblings, dropped, strict=True) if fit.likeness}
        suspects = sorted(likeness, key=lambda weight: -likeness[weight])
        yield [fit for weight in suspects for fit in self._fit(start, weight.scale)]
        for weight in suspects:
            yield self.with_each(start, weight.misread(siblings[weight]))
        yield self.with_each(start, [form for stage in self._stages for form in whole_block_borrowed(hp, stage)])
        for weight in suspects[:_LIKELIEST_WEIGHTS]:
            yield self.with_each(start, weight.from_other_blocks())
        for weight in [weight for weight in suspects if weight.heads][:_LIKELIEST_WEIGHTS]:
            yield self.with_each(start, weight.reordered())
            yield self.with_each(start, self._heads_exchanged(start, weight))

    def _batches(self, start: Hypothesis) -> Iterator[list[Fit]]:
        """Of two that give the same tensor, the one that comes first is the likelier mistake."""
        yield self.with_each(start, [*self.listed_forms(), *CHOICE_FORMS])
        near_misses: list[Fit] = []
        for batch in self._of_rows_and_numbers(start):
            near_misses += batch
            yield batch
        yield from self._of_weights(start)
        # A wrong RoPE has many false minima.
        for fit in sorted(near_misses, key=lambda fit: fit.residual)[:_NEAR_MISSES]:
            number = fit.newest.number
            if number and number.span and fit.residual < 0.9 * self.best([start]).residual:
                yield self._fit(start, number, effort=5)

    def _are_the_same(self, one: Fit, other: Fit) -> bool:
        """Whether they give one tensor, as nearly as float32 and their fits allow."""
        if abs(one.residual - other.residual) > 0.1 * other.residual + self.residuals.floor:
            return False
        first, second = self.residuals.vectors([one.hypothesis, other.hypothesis])
        if first is None or second is None:
            return False
        is_fitted = any(fit.newest.number for fit in (one, other))
        return energy(first - second) <= self.residuals.floor + is_fitted * other.residual / 1000

    def _one_step_on(self, fit: Fit) -> Fit:
        singles: list[Fit] = []
        for batch in self._batches(fit.hypothesis):
            singles += batch
            least = min((single.residual for single in batch), default=fit.residual)
            if self.residuals.per_row(least) < policy.TENSOR_FLOOR / 4 and least < fit.residual / 100:
                break
        ranked = sorted(singles, key=lambda single: single.residual)[: 2 * RIVALS]
        same = [single for single in singles if single in ranked and self._are_the_same(single, ranked[0])]
        if not same:
            return fit
        chosen = same[0].newest
        rivals = [single for single in ranked if single not in same or single.newest.fault is chosen.fault]
        self.rivals += [single.newest for single in rivals]
        return same[0]

    def _refitted(self, fit: Fit, known: Hypothesis) -> Fit:
        return fitting.plainest(self.residuals, fitting.descended(self.residuals, fit.hypothesis, known), known)

    def _helps(self, further: Fit, fit: Fit) -> bool:
        """Among so many hypotheses, some always help a little."""
        return further.residual < 0.6 * fit.residual
