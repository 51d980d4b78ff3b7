"""Look in the gates that hold for known faults below their noise."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from voxgate.model.gates import Side
from voxgate.parity.catalogue.listed import listed
from voxgate.parity.explain import fitting
from voxgate.parity.explain import prescreening as sketches
from voxgate.parity.explain import signatures as evidence
from voxgate.parity.explain.diagnosis import Diagnosis, named
from voxgate.parity.explain.naming import Cause
from voxgate.parity.explain.search import Search, applicable
from voxgate.parity.explain.signatures import Sample, estimate
from voxgate.parity.measure import blame
from voxgate.parity.measure.blame import Outcome
from voxgate.parity.measure.distances import heat_map
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.replay.forms import Form, Scale
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Subject
from voxgate.parity.result import Screened, Status

_SCREENED_BLOCKS = 4  # of each stack
_OPEN = (Screened.CANNOT_TELL, Screened.PRESENT)
_EXERCISED = (*_OPEN, Screened.ABSENT)


@dataclass(frozen=True)
class Screening:
    verdicts: dict[str, Screened]  # by fault id
    outcomes: dict[str, Outcome]  # with the faults that were found present


def _assumed(diagnosis: Diagnosis, gate: str) -> Assumptions:
    return replace(diagnosis.explained[gate], arithmetic=diagnosis.known.arithmetic)


def screened(measured: Measured, diagnosis: Diagnosis) -> Iterator[Subject]:
    """Those that hold, and are isolated well enough."""
    blocks_seen = defaultdict[Side, set[str]](set)
    for subject in measured.subjects:
        blocks = measured.scene.segment(subject).blocks
        if subject.gate.name not in diagnosis.explained or len(blocks) > 1 or blame.spoilers(measured, subject, ()):
            continue
        for block in blocks:
            blocks_seen[block.side].add(block.host)
        if not blocks or len(blocks_seen[blocks[0].side]) <= _SCREENED_BLOCKS:
            yield subject


def _can_be_fitted(form: Form) -> bool:
    return bool(form.number and form.number.scale is not Scale.WHOLE)


def _is_open(samples: list[Sample], form: Form, unsettled: Collection[Screened] = _OPEN) -> bool:
    """A number that is not its usual wrong value may still be another."""
    found = estimate(samples, {form: 1})
    return found.verdict in unsettled or (_can_be_fitted(form) and found.may_be_some)


def _samples(measured: Measured, diagnosis: Diagnosis, wanted: list[Form], sketch: bool) -> list[Sample]:
    """Evidence from each gate that can settle an open question."""
    scene, samples = measured.scene, list[Sample]()
    for subject in screened(measured, diagnosis):
        assumed, tried = _assumed(diagnosis, subject.gate.name), {form for sample in samples for form in sample.tried}
        forms = applicable(scene, subject, assumed, wanted)
        # Among inner gates, a fault shows only at its own operation.
        unsettled = (*_OPEN, Screened.NOT_EXERCISED) if subject.stage.given else _OPEN
        if forms := [form for form in forms if form not in tried or _is_open(samples, form, unsettled)]:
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
    left_open = [form for form in forms if _is_open([few], form, _EXERCISED if form.fault.in_few_rows else _OPEN)]
    few.tried -= set(left_open)
    return [few, evidence.sample(scene, subject, assumed, left_open)] if left_open else [few]


def _present(samples: list[Sample], forms: list[Form]) -> Iterator[tuple[str, list[Form]]]:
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
        yield gate, evidence.suspects(samples, best, present, known)
        known.append(best)


def _refitted(measured: Measured, diagnosis: Diagnosis, samples: list[Sample], form: Form) -> Form:
    """A number that is only a little wrong shows as some share of the signature of its usual wrong value."""
    found = estimate(samples, {form: 1})
    if not (_can_be_fitted(form) and found.is_clearly_some):
        return form
    seen_clearly = any((known.place, known.value) == (form.place, form.value) for known in diagnosis.known.forms)
    if seen_clearly and found.verdict is Screened.PRESENT:
        return form
    clearest = min(samples, key=lambda sample: estimate([sample], {form: 1}).spread).gate
    subject, assumed = measured.gates[clearest].subject, _assumed(diagnosis, clearest)
    residuals = Search(measured.scene, subject, assumed).residuals
    lead = fitting.plainest(residuals, fitting.descended(residuals, assumed.with_forms(form), assumed), assumed)
    return lead.assumed.forms[-1]


def _unrounded(measured: Measured, diagnosis: Diagnosis) -> Diagnosis:
    """A fitted number is reported in few digits, and what those leave over could pass for another fault."""
    explained = dict(diagnosis.explained)
    for subject in screened(measured, diagnosis):
        assumed = explained[subject.gate.name]
        exact = tuple(form for form in assumed.forms if not form.number or form.value in form.number.usual)
        if exact != assumed.forms and not subject.misfit:
            residuals = Search(measured.scene, subject, assumed).residuals
            explained[subject.gate.name] = fitting.descended(residuals, assumed, replace(assumed, forms=exact)).assumed
    return replace(diagnosis, explained=explained)


def screen(measured: Measured, diagnosis: Diagnosis) -> Screening:
    diagnosis = _unrounded(measured, diagnosis)
    scene, outcomes, sketch = measured.scene, dict(diagnosis.outcomes), measured.recomputer.shortcuts
    wanted = listed(scene.case)
    samples = _samples(measured, diagnosis, wanted, sketch)
    usual = [form for form in wanted if any(form in sample.tried for sample in samples)]
    forms = [_refitted(measured, diagnosis, samples, form) for form in usual]
    if forms != usual or (sketch and any(_present(samples, forms))):  # it must be told from the others on the same rows
        samples = _samples(measured, diagnosis, forms, sketch=False)
    present = list(_present(samples, forms))
    for gate, suspects in present:
        subject, assumed, outcome = measured.gates[gate].subject, _assumed(diagnosis, gate), outcomes[gate]
        (clean,) = scene.replay(subject, [assumed.exact])
        message = "Within its limits, but its error holds the signature of a known fault."
        flagged = replace(
            outcome.excused or outcome.result,
            status=Status.FAIL,
            message=message,
            heat_map=heat_map(scene.found(subject), clean),
        )
        fault = named(flagged, Cause.of(scene, subject, assumed, suspects))
        result = outcome.result if outcome.result.status is Status.FAIL else flagged
        excused = outcome.excused or outcome.result
        outcomes[gate] = replace(outcome, result=result, faults=(*outcome.faults, fault), follows=(), excused=excused)
    known = [suspects[0] for _, suspects in present]
    # A fault is absent only if each of its forms is.
    caution = [Screened.NOT_EXERCISED, Screened.ABSENT, Screened.CANNOT_TELL, Screened.PRESENT]
    others = [(form.fault.id, estimate(samples, {form: 1}, known).verdict) for form in forms if form not in known]
    verdicts = dict(sorted(others, key=lambda item: caution.index(item[1])))
    found = {form.fault.id: Screened.PRESENT for form in (*known, *diagnosis.known.forms)}
    return Screening(verdicts | found, outcomes)
