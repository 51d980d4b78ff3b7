"""The wider search, for a gate that no listed fault explains: every number, choice, weight and move of rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from voxgate.model.gates import Axis, Part
from voxgate.parity.catalogue.numbers import numbers, position_offset
from voxgate.parity.catalogue.rows import seam_forms
from voxgate.parity.catalogue.structure import CHOICE_FORMS
from voxgate.parity.catalogue.tensors import Weight, weights_of, whole_block_borrowed
from voxgate.parity.explain import fitting
from voxgate.parity.explain.residuals import Lead, energy
from voxgate.parity.explain.search import RIVALS, Search, applicable, misplaced
from voxgate.parity.measure.distances import TENSOR_FLOOR
from voxgate.parity.replay.forms import Form, Number
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Scene, Subject

MOST_BLOCKS = 2  # between two dumped gates, since it takes some hundred replays
_LIKELIEST_WEIGHTS = 6
_LIKELIEST_HEADS = 3
_NEAR_MISSES = 3


def _without_head(head: int, heads: Tensor) -> Tensor:
    return heads.index_fill(0, torch.tensor(head, device=heads.device), 0)


class WideSearch(Search):
    rounds = 3
    wrong_rows = 48

    def __init__(self, scene: Scene, subject: Subject, start: Assumptions) -> None:
        super().__init__(scene, subject, start)
        stages = {stage.host if not stage.stack else stage.side: stage for stage in scene.segment(subject).stages}
        self._stages = list(stages.values())  # one of each kind

    def _fit(self, start: Assumptions, number: Number, guesses: Sequence[float] = (), effort: int = 1) -> list[Lead]:
        if not applicable(self.scene, self.subject, start, [number.at(number.right)]):
            return []
        lead = fitting.fitted(self.residuals, start, number, guesses, effort)
        if lead.assumed == start:
            return []
        found_before = any(form.number and form not in self._start.forms for form in start.forms)
        return [fitting.descended(self.residuals, lead.assumed, self._start) if found_before else lead]

    def _of_rows_and_numbers(self, start: Assumptions) -> Iterator[list[Lead]]:
        case, subject, stage = self.scene.case, self.subject, self.subject.stage
        rows = misplaced(self.scene, subject, start)
        by_row = subject.gate.is_activation and not subject.since
        if by_row:
            rows_per_frame = 2 if subject.gate.axis is Axis.MEL_FRAME else 1
            yield self.with_each(start, [*rows.forms(), *seam_forms(stage, rows.wrong, rows_per_frame)])
        first_wrong = rows.wrong[:1] if by_row else [len(case.prompt)]
        for number in numbers(case.hp, case.delay):
            yield self._fit(start, number, first_wrong if number.fault.in_few_rows else ())
        for row in first_wrong:
            if row or stage.part in (Part.Q_ROT, Part.K_ROT):
                yield self._fit(start, position_offset(stage.side, row))

    def _heads_exchanged(self, start: Assumptions, weight: Weight) -> Iterator[Form]:
        """Any two of those that the port's error is most like the lack of."""
        lacking = self.with_each(start, [weight.by_head(partial(_without_head, head)) for head in range(weight.heads)])
        likeliest = sorted(range(len(lacking)), key=lambda head: -lacking[head].likeness)[:_LIKELIEST_HEADS]
        for one, other in combinations(likeliest, 2):
            yield weight.in_order([{one: other, other: one}.get(head, head) for head in range(weight.heads)])

    def _of_weights(self, start: Assumptions) -> Iterator[list[Lead]]:
        """A port that lacks a weight, or has any other in its place, has an error like that of dropping it."""
        hp = self.scene.case.hp
        siblings = {weight: group for stage in self._stages for group in [weights_of(hp, stage)] for weight in group}
        dropped = self.residuals.leads(start, [start.with_forms(weight.dropped) for weight in siblings])
        yield dropped
        likeness = {weight: abs(lead.likeness) for weight, lead in zip(siblings, dropped, strict=True) if lead.likeness}
        suspects = sorted(likeness, key=lambda weight: -likeness[weight])
        yield [lead for weight in suspects for lead in self._fit(start, weight.scale)]
        for weight in suspects:
            yield self.with_each(start, weight.misread(siblings[weight]))
        yield self.with_each(start, [form for stage in self._stages for form in whole_block_borrowed(hp, stage)])
        for weight in suspects[:_LIKELIEST_WEIGHTS]:
            yield self.with_each(start, weight.from_other_blocks())
        for weight in [weight for weight in suspects if weight.heads][:_LIKELIEST_WEIGHTS]:
            yield self.with_each(start, weight.reordered())
            yield self.with_each(start, self._heads_exchanged(start, weight))

    def _batches(self, start: Assumptions) -> Iterator[list[Lead]]:
        """Of two that give the same tensor, the one that comes first is the likelier mistake."""
        yield self.with_each(start, [*self.listed_forms(), *CHOICE_FORMS])
        near_misses: list[Lead] = []
        for batch in self._of_rows_and_numbers(start):
            near_misses += batch
            yield batch
        yield from self._of_weights(start)
        # A wrong RoPE has many false minima.
        for lead in sorted(near_misses, key=lambda lead: lead.residual)[:_NEAR_MISSES]:
            number = lead.assumed.forms[-1].number
            if number and number.span and lead.residual < 0.9 * self.best([start]).residual:
                yield self._fit(start, number, effort=5)

    def _are_the_same(self, one: Lead, other: Lead) -> bool:
        """Whether they give one tensor, as nearly as float32 and their fits allow."""
        if abs(one.residual - other.residual) > 0.1 * other.residual + self.residuals.floor:
            return False
        first, second = self.residuals.vectors([one.assumed, other.assumed])
        if first is None or second is None:
            return False
        is_fitted = any(lead.assumed.forms[-1].number for lead in (one, other))
        return energy(first - second) <= self.residuals.floor + is_fitted * other.residual / 1000

    def _one_step_on(self, lead: Lead) -> Lead:
        singles: list[Lead] = []
        for batch in self._batches(lead.assumed):
            singles += batch
            least = min((single.residual for single in batch), default=lead.residual)
            if self.residuals.per_row(least) < TENSOR_FLOOR / 4 and least < lead.residual / 100:
                break
        ranked = sorted(singles, key=lambda single: single.residual)[: 2 * RIVALS]
        same = [single for single in singles if single in ranked and self._are_the_same(single, ranked[0])]
        if not same:
            return lead
        chosen = same[0].assumed.forms[-1]
        rivals = [single for single in ranked if single not in same or single.assumed.forms[-1].fault is chosen.fault]
        self.rivals += [single.assumed.forms[-1] for single in rivals]
        return same[0]

    def _refitted(self, lead: Lead, known: Assumptions) -> Lead:
        return fitting.plainest(self.residuals, fitting.descended(self.residuals, lead.assumed, known), known)

    def _helps(self, further: Lead, lead: Lead) -> bool:
        """Among so many hypotheses, some always help a little."""
        return further.residual < 0.6 * lead.residual
