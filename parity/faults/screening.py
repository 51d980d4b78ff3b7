"""Look in the gates that hold for known faults below their noise."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from voxgate.model.gates import Side
from voxgate.parity.faults import evidence, sketches
from voxgate.parity.faults.catalogue import FORMS
from voxgate.parity.faults.diagnosis import Diagnosis, named
from voxgate.parity.faults.evidence import Sample, estimate
from voxgate.parity.faults.explaining import Cause, first_row_touched
from voxgate.parity.faults.forms import Form
from voxgate.parity.faults.suspects import applicable
from voxgate.parity.judging import blame
from voxgate.parity.judging.assumptions import Assumptions
from voxgate.parity.judging.blame import Outcome
from voxgate.parity.judging.distances import heat_map
from voxgate.parity.judging.measuring import Measured
from voxgate.parity.judging.scene import Subject
from voxgate.parity.report.result import Screened, Status

_SCREENED_BLOCKS = 4  # of each stack
_OPEN = (Screened.CANNOT_TELL, Screened.PRESENT)


@dataclass(frozen=True)
class Screening:
    verdicts: dict[str, Screened]  # by fault id
    outcomes: dict[str, Outcome]  # with the faults that were found present


def _assumed(diagnosis: Diagnosis, gate: str) -> Assumptions:
    return replace(diagnosis.explained[gate], arithmetic=diagnosis.known.arithmetic)


def screened(measured: Measured, diagnosis: Diagnosis) -> Iterator[Subject]:
    """Those that hold, and are isolated well enough."""
    blocks_screened = Counter[Side]()
    for subject in measured.subjects:
        blocks = measured.scene.segment(subject).blocks
        if subject.gate.name not in diagnosis.explained or len(blocks) > 1 or blame.spoilers(measured, subject, ()):
            continue
        blocks_screened.update(block.side for block in blocks)
        if not blocks or blocks_screened[blocks[0].side] <= _SCREENED_BLOCKS:
            yield subject


def _samples(measured: Measured, diagnosis: Diagnosis, sketch: bool) -> list[Sample]:
    """Evidence from each gate that can settle an open question."""
    scene, samples = measured.scene, list[Sample]()
    for subject in screened(measured, diagnosis):
        assumed, tried = _assumed(diagnosis, subject.gate.name), {form for sample in samples for form in sample.tried}
        forms = applicable(scene, subject, assumed)
        if forms := [form for form in forms if form not in tried or estimate(samples, {form: 1}).verdict in _OPEN]:
            samples += _of_subject(measured, subject, assumed, forms, sketch)
    return samples


def _of_subject(
    measured: Measured, subject: Subject, assumed: Assumptions, forms: list[Form], sketch: bool
) -> list[Sample]:
    """A few rows clear most faults. Any that they leave open are looked for in all rows."""
    scene = measured.scene
    if not (sketch and sketches.can_be_sketched(scene, subject)):
        return [evidence.sample(scene, subject, assumed, forms)]
    few = sketches.sketch(measured, subject, assumed, forms)
    left_open = [form for form in forms if estimate([few], {form: 1}).verdict in _OPEN]
    few.tried -= set(left_open)
    return [few, evidence.sample(scene, subject, assumed, left_open)] if left_open else [few]


def _present(samples: list[Sample], forms: list[Form]) -> Iterator[tuple[str, Cause]]:
    """Each fault that is there, with the first gate that shows it. The clearest is taken out before the next."""
    known: list[Form] = []
    while True:
        estimates = {form: estimate(samples, {form: 1}, known) for form in forms if form not in known}
        present = [form for form, found in estimates.items() if found.verdict is Screened.PRESENT]
        if not present:
            return
        best = max(present, key=lambda form: estimates[form].explained)
        alone = {sample.gate: estimate([sample], {best: 1}, known) for sample in samples}
        gate = next(gate for gate, found in alone.items() if found.energy and found.share + 3 * found.spread > 0.5)
        yield gate, Cause(best, evidence.suspects(samples, best, present, known))
        known.append(best)


def screen(measured: Measured, diagnosis: Diagnosis) -> Screening:
    scene, outcomes, sketch = measured.scene, dict(diagnosis.outcomes), measured.recomputer.shortcuts
    samples = _samples(measured, diagnosis, sketch)
    forms = [form for form in FORMS if any(form in sample.tried for sample in samples)]
    if sketch and any(_present(samples, forms)):  # it must be told from the others on the same rows
        samples = _samples(measured, diagnosis, sketch=False)
    present = list(_present(samples, forms))
    for gate, cause in present:
        subject, assumed, outcome = measured.gates[gate].subject, _assumed(diagnosis, gate), outcomes[gate]
        (clean,) = scene.replay(subject, [assumed.exact])
        message = "Within its limits, but its error holds the signature of a known fault."
        flagged = replace(
            outcome.excused or outcome.result,
            status=Status.FAIL,
            message=message,
            heat_map=heat_map(scene.found(subject), clean),
        )
        fault = named(flagged, replace(cause, first_row=first_row_touched(scene, subject, assumed, cause.form)))
        result = outcome.result if outcome.result.status is Status.FAIL else flagged
        excused = outcome.excused or outcome.result
        outcomes[gate] = replace(outcome, result=result, faults=(*outcome.faults, fault), follows=(), excused=excused)
    known = [cause.form for _, cause in present]
    # A fault is absent only if each of its forms is.
    caution = [Screened.NOT_EXERCISED, Screened.ABSENT, Screened.CANNOT_TELL, Screened.PRESENT]
    others = [(form.fault.id, estimate(samples, {form: 1}, known).verdict) for form in forms if form not in known]
    verdicts = dict(sorted(others, key=lambda item: caution.index(item[1])))
    found = {form.fault.id: Screened.PRESENT for form in (*known, *diagnosis.known.forms)}
    return Screening(verdicts | found, outcomes)
