"""Explain one wrong region.

The searches only propose hypotheses. One is proved if the region holds under it, each of its faults is present by its
signature, what is left is only noise, and no gate that holds contradicts it.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from voxgate.model.arithmetic import Arithmetic
from voxgate.parity import policy
from voxgate.parity.explain import conventions, framing, signatures
from voxgate.parity.explain.coarser import coarser_rounding
from voxgate.parity.explain.search import Search
from voxgate.parity.explain.wide_search import MOST_BLOCKS, WideSearch
from voxgate.parity.measure import Comparison, Measured, compare, distances
from voxgate.parity.measure.head import could_come_from_the_head
from voxgate.parity.replay import Form, Hypothesis, KnownFault, Region, Replayer
from voxgate.parity.result import Convention, Evidence, Fault, Screened


@dataclass(frozen=True)
class Cause:
    form: Form
    suspects: tuple[KnownFault, ...]  # its own fault, and any that this audio cannot tell from it
    first_row: int | None = None
    weights: tuple[str, ...] = ()  # likewise its tensor, and any others
    is_vague: bool = False  # if so, its value is not reported

    @classmethod
    def of(cls, replayer: Replayer, region: Region, without: Hypothesis, suspects: Sequence[Form]) -> "Cause":
        stages = replayer.segment(region).stages
        blocks = {form: next(s.block for s in stages if form.reaches(replayer.case, s)) for form in suspects}
        weights = [form.weight and form.weight.format(block=blocks[form]) for form in suspects]
        named = tuple(dict.fromkeys(filter(None, weights))) if all(weights) else ()
        faults = tuple(dict.fromkeys(form.fault for form in suspects))
        return cls(suspects[0], faults, _first_row_touched(replayer, region, without, suspects[0]), named)

    def fault_at(self, gate: Evidence) -> Fault:
        ids, remedy = tuple(one.id for one in self.suspects), " Or: ".join(one.remedy for one in self.suspects)
        first_row = gate.first_row if self.first_row is None else self.first_row
        right_value = self.form.number.right if self.form.number else None
        value = None if self.is_vague else self.form.value
        return Fault(gate.name, gate.message, ids, remedy, first_row, value, right_value, self.weights)


@dataclass(frozen=True)
class Explanation:
    hypothesis: Hypothesis  # under which the region holds; if it is not proved, the one that came closest
    proved: bool = True
    causes: tuple[Cause, ...] = ()  # for the forms that were not known before


def _first_row_touched(replayer: Replayer, region: Region, without: Hypothesis, form: Form) -> int | None:
    """Rows before a fault's reach are recomputed to the last few bits."""
    clean, faulty = replayer.replay(region, [without.exact, without.with_forms(form).exact])
    touched = distances.wrong_rows(faulty, clean, 1e-6) if faulty.shape == clean.shape else []
    return region.since + touched[0] if touched and region.gate.is_activation else None


def _is_vague(form: Form, spread: float) -> bool:
    """Whether noise cannot tell its number from 0, as with an epsilon that is far under the right one."""
    if not (form.number and form.number.may_vanish and form.value):
        return False
    return 2 * spread * (form.number.right - form.value) > form.value


def is_only_noise(at: Comparison, error_before: float) -> bool:
    """Stricter than the limits: what a named fault leaves must be no more than the imitations' own error."""
    float32_slack = min(policy.TENSOR_FLOOR, error_before / policy.LEAST_REDUCTION)
    return at.holds and at.error.rel_l2 <= max(policy.NOISE_SLACK * at.limits.noise, float32_slack)


class Explainer:
    def __init__(self, measured: Measured, region: Region, declared: Collection[Convention]) -> None:
        self.replayer, self.region, self._declared = measured.replayer, region, declared
        errors = (measured.gates[gate.name].error for gate in region.gates)
        self._error = math.inf if region.has_wrong_length else max(error.rel_l2 for error in errors if error)
        # A cause must leave these as they are: the gates that hold in the same block, or in any stage on the way.
        hosts, holding = self.replayer.segment(region).hosts, filter(measured.holds, measured.regions)
        self._beside = [other for other in holding if other.gate.is_activation and other.stage.host in hosts]
        self._last: dict[Hypothesis, Comparison] = {}

    def compare(self, hypothesis: Hypothesis) -> Comparison:
        if hypothesis not in self._last:
            self._last = {hypothesis: self._compare(hypothesis)}
        return self._last[hypothesis]

    def _compare(self, hypothesis: Hypothesis) -> Comparison:
        """Imitations can only widen the limits, so what is far within the float32 floor needs none."""
        replayer, region = self.replayer, self.region
        if hypothesis.arithmetic == Arithmetic() and (region.gate.stack or region.gate.step is not None):
            at = Comparison.of(replayer, region, replayer.replay(region, [hypothesis.exact]))
            if at.holds and at.error.rel_l2 < min(policy.TENSOR_FLOOR, self._error) / policy.LEAST_REDUCTION:
                return at
        return compare(replayer, region, hypothesis)

    def by_known(self, starts: Sequence[Hypothesis]) -> Explanation | None:
        """By what earlier gates have shown."""
        return next((Explanation(start) for start in starts if self._holds(start)), None)

    def by_convention(self, start: Hypothesis) -> Explanation:
        holding = (Explanation(hypothesis) for hypothesis in self._with_conventions(start) if self._holds(hypothesis))
        return next(holding, Explanation(start, proved=False))

    def afresh(self, starts: Sequence[Hypothesis], widely: bool) -> Explanation:
        """By listed faults; failing that by a convention or coarser rounding; and last by the wider search."""
        search = Search(self.replayer, self.region, starts[0])
        fit = search.best(starts)
        start, resized = fit.hypothesis, search.resized(fit.hypothesis) if self.region.has_wrong_length else fit
        resized = framing.reframed(search, start, resized)
        if resized.residual == math.inf:
            return Explanation(start, proved=False)
        prove, tried = partial(self._prove, search, start, resized.hypothesis), [resized.hypothesis]
        if resized.hypothesis != start and (explanation := prove(resized.hypothesis)):
            return explanation
        for hypothesis in search.fits(resized.hypothesis):
            if explanation := prove(hypothesis):
                return explanation
            tried.append(hypothesis)
        for hypothesis in dict.fromkeys([tried[-1], tried[0]]):
            for widened in self._widened(hypothesis):
                if explanation := prove(widened):
                    return explanation
        if widely and len(self.replayer.segment(self.region).blocks) <= MOST_BLOCKS:
            search = WideSearch(self.replayer, self.region, resized.hypothesis)
            for hypothesis in search.fits(resized.hypothesis):
                if explanation := self._prove(search, start, resized.hypothesis, hypothesis):
                    return explanation
        return Explanation(tried[-1], proved=False)

    def _widened(self, hypothesis: Hypothesis) -> Iterator[Hypothesis]:
        if coarser := coarser_rounding(self.replayer, self.region, hypothesis):
            yield coarser
        yield from self._with_conventions(hypothesis)

    def _with_conventions(self, hypothesis: Hypothesis) -> Iterator[Hypothesis]:
        return conventions.widened(self.replayer, self.region, hypothesis, self._declared)

    def unproved_convention(self, hypothesis: Hypothesis) -> Convention | None:
        """One under which the region would hold, had it been declared."""
        options = conventions.possible(self.replayer, self.region, hypothesis)
        return next((one for one in options if self._holds(hypothesis.with_conventions(one))), None)

    def _holds(self, hypothesis: Hypothesis) -> bool:
        at = self.compare(hypothesis)
        if at.holds and self.replayer.under(hypothesis, self.region) is not self.replayer:
            # Another pass may feed the head another input, but the head itself must be as right as ever.
            isolated = Comparison.of(
                self.replayer, self.region, self.replayer.replay(self.region, hypothesis.variations)
            )
            return could_come_from_the_head(self.replayer.case, isolated)
        return at.holds

    def _prove(
        self, search: Search, start: Hypothesis, resized: Hypothesis, hypothesis: Hypothesis
    ) -> Explanation | None:
        """Each form beyond those of `start` must be present, or be what placed the rows; others are dropped."""
        if not self._holds(hypothesis):
            return None
        framed = (form for form in resized.forms if form not in start.forms)
        causes = [Cause.of(self.replayer, self.region, hypothesis.without(form), [form]) for form in framed]
        for form in reversed([form for form in hypothesis.forms if form not in resized.forms]):
            without = hypothesis.without(form)
            rivals = [rival for rival in dict.fromkeys(search.rivals) if rival not in hypothesis.forms]
            samples = [signatures.sample(self.replayer, self.region, without, [form, *rivals])]
            if (estimate := signatures.estimate(samples, {form: 1})).verdict is Screened.PRESENT:
                cause = Cause.of(self.replayer, self.region, without, signatures.suspects(samples, form, rivals))
                causes.append(replace(cause, is_vague=_is_vague(form, estimate.spread)))
            else:
                hypothesis = without
        if not causes:
            return Explanation(hypothesis) if self._holds(hypothesis) else None
        proved = is_only_noise(self.compare(hypothesis), self._error)
        fits_the_others = proved and all(compare(self.replayer, other, hypothesis).holds for other in self._beside)
        return Explanation(hypothesis, True, tuple(causes)) if fits_the_others else None
