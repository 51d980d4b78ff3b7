"""Name the cause of a failed gate, and screen passing gates for faults below their noise."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

from torch import Tensor

from voxgate.parity.faults import evidence
from voxgate.parity.faults.catalogue import FORMS, Form
from voxgate.parity.faults.evidence import Sample, estimate
from voxgate.parity.faults.replay import Segment, Variation, combined
from voxgate.parity.judging import distances
from voxgate.parity.judging.imitation import imitation, imitations_needed
from voxgate.parity.reference.model import Case
from voxgate.parity.report.result import Screened

_NOISE_SAMPLES = 6
_SCREENED_BLOCKS = 4  # of each stack
_SAMPLED_ROWS = 4096
_NOISE_SLACK = 1.5


@dataclass(frozen=True)
class Comparison:
    """Some rows of a candidate's gate, beside the reference's recomputation of them."""

    gate: str
    found: Tensor
    clean: Tensor
    imitations: list[Tensor]
    segment: Segment
    first: int = 0  # the row of the segment's output at which these start


@dataclass(frozen=True)
class Explanation:
    causes: list[str]
    first_row: int | None


class Diagnosis:
    def __init__(self, case: Case, arithmetic: str) -> None:
        self.case, self.arithmetic = case, arithmetic
        self._samples: list[Sample] = []
        self._blocks_screened: Counter[str] = Counter()

    def _rounding(self, seeds: range) -> list[Variation]:
        return [partial(imitation, self.arithmetic, seed) for seed in seeds]

    def _forms(self, segment: Segment) -> list[Form]:
        return [form for form in FORMS if any(form.fault.reaches(self.case, stage) for stage in segment.stages)]

    def _sample(self, at: Comparison, forms: Sequence[Form]) -> Sample:
        stride = len(at.found) // _SAMPLED_ROWS + 1
        more = self._rounding(range(len(at.imitations), _NOISE_SAMPLES))
        outputs = at.segment.replay(self.case, [*more, *forms], slice(at.first, at.first + len(at.found), stride))
        noises = [rows[::stride] for rows in at.imitations] + outputs[: len(more)]
        faulty = dict(zip(forms, outputs[len(more) :], strict=True))
        return Sample(at.gate, at.found[::stride], at.clean[::stride], noises, faulty)

    def _replays_to_noise(self, at: Comparison, forms: Sequence[Form]) -> Tensor | None:
        """The gate under these faults, if the candidate is no further from that than rounding explains."""
        rounded = [combined(noise, *forms) for noise in self._rounding(range(imitations_needed(self.arithmetic)))]
        faulty, *noisy = at.segment.replay(
            self.case, [combined(*forms), *rounded], slice(at.first, at.first + len(at.found))
        )
        limits, left = distances.Limits.derive(faulty, noisy), distances.error(at.found, faulty)
        float32_slack = min(distances.TENSOR_FLOOR, distances.error(at.clean, faulty).rel_l2 / 5)
        return faulty if limits.allow(left) and left.rel_l2 <= max(_NOISE_SLACK * limits.noise, float32_slack) else None

    def explain(self, at: Comparison) -> Explanation | None:
        """The one or two known faults whose replay reproduces a failed gate."""
        if not (forms := self._forms(at.segment)):
            return None
        samples = [self._sample(at, forms)]
        estimates = {form: estimate(samples, {form: 1}) for form in forms}
        likely = sorted((f for f in forms if 0.5 < estimates[f].share < 2), key=lambda f: -estimates[f].explained)[:4]
        pairs = [pair for pair in combinations(likely, 2) if pair[0].fault != pair[1].fault]
        for suspects in [*((form,) for form in likely[:2]), *pairs]:
            others = {form: [other for other in suspects if other != form] for form in suspects}
            if any(estimate(samples, {form: 1}, others[form]).verdict is not Screened.PRESENT for form in suspects):
                continue
            if (faulty := self._replays_to_noise(at, suspects)) is not None:
                causes = [evidence.name(samples, form, forms, others[form]) for form in suspects]
                # Rows before a fault's reach are recomputed to the last few bits.
                touched = (distances.row_errors(faulty, at.clean) > 1e-6).nonzero()
                return Explanation(causes, int(touched[0]) if len(touched) and len(faulty) > 1 else None)
        return None

    def screen(self, at: Comparison) -> bool:
        """Gather evidence from a gate that passed, if it can settle an open question. Returns whether it did."""
        side = at.gate[:3]
        self._blocks_screened[side] += at.segment.blocks == 1
        if at.segment.blocks > 1 or (at.segment.blocks and self._blocks_screened[side] > _SCREENED_BLOCKS):
            return False
        tried = {form for sample in self._samples for form in sample.tried}
        forms = [
            form
            for form in self._forms(at.segment)
            if form not in tried
            or estimate(self._samples, {form: 1}).verdict in (Screened.CANNOT_TELL, Screened.PRESENT)
        ]
        if forms:
            self._samples.append(self._sample(at, forms))
        return bool(forms)

    def screened(self) -> tuple[dict[str, Screened], dict[str, list[str]]]:
        """The verdict on each screened fault, and the present ones by the first gate that shows them."""
        samples = self._samples
        forms = [form for form in FORMS if any(form in sample.tried for sample in samples)]
        known: list[Form] = []
        by_gate: dict[str, list[str]] = {}
        while True:
            estimates = {form: estimate(samples, {form: 1}, known) for form in forms if form not in known}
            present = [form for form, found in estimates.items() if found.verdict is Screened.PRESENT]
            if not present:
                break
            best = max(present, key=lambda form: estimates[form].explained)
            alone = {sample.gate: estimate([sample], {best: 1}, known) for sample in samples}
            gate = next(gate for gate, found in alone.items() if found.energy and found.share + 3 * found.spread > 0.5)
            by_gate.setdefault(gate, []).append(evidence.name(samples, best, present, known))
            known.append(best)
        # A fault is absent only if each of its forms is.
        caution = [Screened.NOT_EXERCISED, Screened.ABSENT, Screened.CANNOT_TELL]
        ordered = sorted(estimates, key=lambda form: caution.index(estimates[form].verdict))
        verdicts = {form.fault.id: estimates[form].verdict for form in ordered}
        return verdicts | {form.fault.id: Screened.PRESENT for form in known}, by_gate
