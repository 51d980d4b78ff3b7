"""Explain one wrong subject. A cause is named only if replaying it leaves nothing but noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

from voxgate.model.arithmetic import Arithmetic, Rounding
from voxgate.model.gates import MEL
from voxgate.parity.explain import signatures as evidence
from voxgate.parity.explain.coarser import coarser_rounding
from voxgate.parity.explain.search import Search
from voxgate.parity.explain.wide_search import MOST_BLOCKS, WideSearch
from voxgate.parity.measure import distances
from voxgate.parity.measure.head import could_come_from_the_head
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.forms import Form, KnownFault
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Comparison, Scene, Subject
from voxgate.parity.result import Screened

_NOISE_SLACK = 1.5


@dataclass(frozen=True)
class Cause:
    form: Form
    suspects: tuple[KnownFault, ...]  # its own fault, and any that this audio cannot tell from it
    first_row: int | None = None
    weights: tuple[str, ...] = ()  # likewise its tensor, and any others

    @classmethod
    def of(cls, scene: Scene, subject: Subject, without: Assumptions, suspects: Sequence[Form]) -> "Cause":
        stages = scene.segment(subject).stages
        blocks = {form: next(s.block for s in stages if form.reaches(scene.case, s)) for form in suspects}
        weights = [form.weight and form.weight.format(block=blocks[form]) for form in suspects]
        named = tuple(dict.fromkeys(filter(None, weights))) if all(weights) else ()
        faults = tuple(dict.fromkeys(form.fault for form in suspects))
        return cls(suspects[0], faults, _first_row_touched(scene, subject, without, suspects[0]), named)


@dataclass(frozen=True)
class Explanation:
    assumed: Assumptions  # under which the subject holds; if it is not proved, those that came closest
    proved: bool = True
    causes: tuple[Cause, ...] = ()  # for the forms that were not known before


def _first_row_touched(scene: Scene, subject: Subject, without: Assumptions, form: Form) -> int | None:
    """Rows before a fault's reach are recomputed to the last few bits."""
    clean, faulty = scene.replay(subject, [without.exact, without.with_forms(form).exact])
    touched = distances.wrong_rows(faulty, clean, 1e-6) if faulty.shape == clean.shape else []
    return subject.since + touched[0] if touched and subject.gate.is_activation else None


def is_only_noise(at: Comparison, error_before: float) -> bool:
    """Stricter than the limits: what a named fault leaves must be no more than the imitations' own error."""
    float32_slack = min(distances.TENSOR_FLOOR, error_before / 5)
    return at.holds and at.error.rel_l2 <= max(_NOISE_SLACK * at.limits.noise, float32_slack)


class Explainer:
    def __init__(self, scene: Scene, subject: Subject, error: float, beside: Sequence[Subject]) -> None:
        """`beside` are the gates of the same block that hold, which a cause must leave as they are."""
        self.scene, self.subject, self._beside = scene, subject, beside
        self._error = math.inf if subject.misfit else error
        self._last: dict[Assumptions, Comparison] = {}

    def compare(self, assumed: Assumptions) -> Comparison:
        if assumed not in self._last:
            self._last = {assumed: self._compare(assumed)}
        return self._last[assumed]

    def _compare(self, assumed: Assumptions) -> Comparison:
        """Imitations can only widen the limits, so what is far within the float32 floor needs none."""
        scene, subject = self.scene, self.subject
        if assumed.arithmetic == Arithmetic() and (subject.gate.stack or subject.gate.step is not None):
            at = Comparison.of(subject, scene.found(subject), scene.replay(subject, [assumed.exact]))
            if at.holds and at.error.rel_l2 < min(distances.TENSOR_FLOOR, self._error) / 5:
                return at
        return scene.compare(subject, assumed)

    def by_known(self, starts: Sequence[Assumptions]) -> Explanation | None:
        """By what earlier gates have shown."""
        return next((Explanation(start) for start in starts if self._holds(start)), None)

    def by_convention(self, start: Assumptions) -> Explanation:
        holding = (Explanation(assumed) for assumed in self._with_conventions(start) if self._holds(assumed))
        return next(holding, Explanation(start, proved=False))

    def afresh(self, starts: Sequence[Assumptions], widely: bool) -> Explanation:
        """By listed faults; failing that by a convention or coarser rounding; and last by the wider search."""
        search = Search(self.scene, self.subject, starts[0])
        lead = search.best(starts)
        start, resized = lead.assumed, search.resized(lead.assumed) if self.subject.misfit else lead
        if resized.residual == math.inf:
            return Explanation(start, proved=False)
        prove, tried = partial(self._prove, search, start, resized.assumed), [resized.assumed]
        if resized.assumed != start and (explanation := prove(resized.assumed)):
            return explanation
        for assumed in search.leads(resized.assumed):
            if explanation := prove(assumed):
                return explanation
            tried.append(assumed)
        for assumed in dict.fromkeys([tried[-1], tried[0]]):
            for widened in self._widened(assumed):
                if explanation := prove(widened):
                    return explanation
        if widely and len(self.scene.segment(self.subject).blocks) <= MOST_BLOCKS:
            search = WideSearch(self.scene, self.subject, resized.assumed)
            for assumed in search.leads(resized.assumed):
                if explanation := self._prove(search, start, resized.assumed, assumed):
                    return explanation
        return Explanation(tried[-1], proved=False)

    def _widened(self, assumed: Assumptions) -> Iterator[Assumptions]:
        """Coarser rounding goes first, since it is proved, where a convention is only known to be possible."""
        if coarser := coarser_rounding(self.scene, self.subject, assumed):
            yield coarser
        yield from self._with_conventions(assumed)

    def _with_conventions(self, assumed: Assumptions) -> Iterator[Assumptions]:
        """The fewest first."""
        segment, arithmetic = self.scene.segment(self.subject), assumed.arithmetic
        decoded = self.scene.has_decoder_gates
        causal = [block for block in segment.blocks if block.stack and block.stack.rope_theta]
        possible = {
            Convention.DIRECT_DFT: MEL in segment.names,
            Convention.SHORT_BATCHES: any(arithmetic[block.side].is_ggml for block in causal),
            Convention.SECOND_PASS: not self.subject.gate.is_activation and decoded and arithmetic.dec != Rounding.F32,
        }
        open_ones = [one for one in possible if possible[one] and one not in assumed.conventions]
        if len(open_ones) > 1 and not self._holds(replace(assumed, conventions=assumed.conventions.union(open_ones))):
            return
        for count in range(1, len(open_ones) + 1):
            for conventions in combinations(open_ones, count):
                yield replace(assumed, conventions=assumed.conventions.union(conventions))

    def _holds(self, assumed: Assumptions) -> bool:
        at = self.compare(assumed)
        if at.holds and self.scene.under(assumed, self.subject) is not self.scene:
            # Another pass may feed the head another input, but the head itself must be as right as ever.
            isolated = Comparison.of(self.subject, at.found, self.scene.replay(self.subject, assumed.variations))
            return could_come_from_the_head(self.scene.case, at, isolated.limits)
        return at.holds

    def _prove(
        self, search: Search, start: Assumptions, resized: Assumptions, assumed: Assumptions
    ) -> Explanation | None:
        """Each form beyond those of `start` must be present, or be what gave the length; others are dropped."""
        if not self._holds(assumed):
            return None
        causes = [Cause(form, (form.fault,)) for form in resized.forms if form not in start.forms]
        for form in reversed([form for form in assumed.forms if form not in resized.forms]):
            without = assumed.without(form)
            rivals = [rival for rival in dict.fromkeys(search.rivals) if rival not in assumed.forms]
            samples = [evidence.sample(self.scene, self.subject, without, [form, *rivals])]
            if evidence.estimate(samples, {form: 1}).verdict is Screened.PRESENT:
                causes.append(Cause.of(self.scene, self.subject, without, evidence.suspects(samples, form, rivals)))
            else:
                assumed = without
        if not causes:
            return Explanation(assumed) if self._holds(assumed) else None
        proved = is_only_noise(self.compare(assumed), self._error)
        fits_the_block = proved and all(self.scene.compare(other, assumed).holds for other in self._beside)
        return Explanation(assumed, True, tuple(causes)) if fits_the_block else None
