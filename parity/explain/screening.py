"""Look in the gates that hold for known faults below their noise.

Each listed fault is estimated by its signature, pooled over the gates, until it is ruled out. Of those that are
present, the clearest is taken out of the error before the next is looked for.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from voxgate.model.gates import Side
from voxgate.parity import policy
from voxgate.parity.catalogue.listed import listed
from voxgate.parity.explain import fitting, prescreening, signatures
from voxgate.parity.explain.diagnosis import Hypotheses
from voxgate.parity.explain.naming import Cause
from voxgate.parity.explain.search import Search, applicable
from voxgate.parity.explain.signatures import GateSample, estimate
from voxgate.parity.measure import Measured, blame
from voxgate.parity.measure.distances import heat_map
from voxgate.parity.replay import Form, Hypothesis, Region, Scale
from voxgate.parity.result import Evidence, Screened

_OPEN = (Screened.CANNOT_TELL, Screened.PRESENT)
_EXERCISED = (*_OPEN, Screened.ABSENT)


def _hypothesis_at(shown: Hypotheses, gate: str) -> Hypothesis:
    return replace(shown.by_gate[gate], arithmetic=shown.known.arithmetic)


def screened(measured: Measured, shown: Hypotheses) -> Iterator[Region]:
    """The regions that hold, and are isolated well enough."""
    blocks_seen = defaultdict[Side, set[str]](set)
    for region in measured.regions:
        blocks = measured.replayer.segment(region).blocks
        if region.gate.name not in shown.by_gate or len(blocks) > 1 or blame.wrong_inputs(measured, region, ()):
            continue
        for block in blocks:
            blocks_seen[block.side].add(block.host)
        if not blocks or len(blocks_seen[blocks[0].side]) <= policy.SCREENED_BLOCKS:
            yield region


def _can_be_fitted(form: Form) -> bool:
    return bool(form.number and form.number.scale is not Scale.WHOLE)


def _is_open(samples: list[GateSample], form: Form, unsettled: Collection[Screened] = _OPEN) -> bool:
    """A number that is not its usual wrong value may still be another."""
    found = estimate(samples, {form: 1})
    return found.verdict in unsettled or (_can_be_fitted(form) and found.may_be_some)


def _samples(measured: Measured, shown: Hypotheses, wanted: list[Form]) -> list[GateSample]:
    """Evidence from each gate that can settle an open question."""
    replayer, samples = measured.replayer, list[GateSample]()
    for region in screened(measured, shown):
        hypothesis = _hypothesis_at(shown, region.gate.name)
        tried = {form for sample in samples for form in sample.tried}
        forms = applicable(replayer, region, hypothesis, wanted)
        # Among inner gates, a fault shows only at its own operation.
        unsettled = (*_OPEN, Screened.NOT_EXERCISED) if region.stage.given else _OPEN
        if forms := [form for form in forms if form not in tried or _is_open(samples, form, unsettled)]:
            samples += _of_region(measured, region, hypothesis, forms)
    return samples


def _of_region(measured: Measured, region: Region, hypothesis: Hypothesis, forms: list[Form]) -> list[GateSample]:
    """A few rows clear most faults. Any that they leave open are looked for in all rows."""
    replayer = measured.replayer
    if not prescreening.applies_to(replayer, region):
        return [signatures.sample(replayer, region, hypothesis, forms)]
    few = prescreening.sample(measured, region, hypothesis, forms)
    left_open = [form for form in forms if _is_open([few], form, _EXERCISED if form.fault.in_few_rows else _OPEN)]
    few.tried -= set(left_open)
    return [few, signatures.sample(replayer, region, hypothesis, left_open)] if left_open else [few]


def _verdict(samples: list[GateSample], form: Form, known: list[Form]) -> Screened:
    """A gate with far more than the signature has something else, even if the gates' mean is just the signature."""
    pooled, alone = estimate(samples, {form: 1}, known), (estimate([one], {form: 1}, known) for one in samples)
    if pooled.verdict is Screened.PRESENT and any(one.verdict is Screened.ABSENT and one.share > 1 for one in alone):
        return Screened.CANNOT_TELL
    return pooled.verdict


def _present(samples: list[GateSample], forms: list[Form]) -> Iterator[tuple[str, list[Form]]]:
    """Each fault that is there, with the first gate that shows it. The clearest is taken out before the next."""
    known: list[Form] = []
    while True:
        present = [form for form in forms if form not in known and _verdict(samples, form, known) is Screened.PRESENT]
        if not present:
            return
        best = max(present, key=lambda form: estimate(samples, {form: 1}, known).explained)
        alone = {sample.gate: estimate([sample], {best: 1}, known) for sample in samples}
        gate = next(
            gate for gate, found in alone.items() if found.energy and found.share + 3 * found.spread > policy.HALFWAY
        )
        yield gate, signatures.suspects(samples, best, present, known)
        known.append(best)


def _refitted(measured: Measured, shown: Hypotheses, samples: list[GateSample], form: Form) -> Form:
    """A number that is only a little wrong shows as some share of the signature of its usual wrong value."""
    found = estimate(samples, {form: 1})
    if not (_can_be_fitted(form) and found.is_clearly_some):
        return form
    seen_clearly = any((known.place, known.value) == (form.place, form.value) for known in shown.known.forms)
    if seen_clearly and found.verdict is Screened.PRESENT:
        return form
    clearest = min(samples, key=lambda sample: estimate([sample], {form: 1}).spread).gate
    region, hypothesis = measured.region_of[clearest], _hypothesis_at(shown, clearest)
    residuals = Search(measured.replayer, region, hypothesis).residuals
    fit = fitting.plainest(residuals, fitting.descended(residuals, hypothesis.with_forms(form), hypothesis), hypothesis)
    return fit.newest


def _unrounded(measured: Measured, shown: Hypotheses) -> Hypotheses:
    """A fitted number is reported in few digits, and what those leave over could pass for another fault."""
    explained = dict(shown.by_gate)
    for region in screened(measured, shown):
        hypothesis = explained[region.gate.name]
        exact = tuple(form for form in hypothesis.forms if not form.number or form.value in form.number.usual)
        if exact != hypothesis.forms and not region.has_wrong_length:
            residuals = Search(measured.replayer, region, hypothesis).residuals
            closest = fitting.descended(residuals, hypothesis, replace(hypothesis, forms=exact))
            explained[region.gate.name] = closest.hypothesis
    return replace(shown, by_gate=explained)


def _with_fault(measured: Measured, shown: Hypotheses, gate: Evidence, suspects: list[Form]) -> Evidence:
    replayer, region, hypothesis = measured.replayer, measured.region_of[gate.name], _hypothesis_at(shown, gate.name)
    (clean,) = replayer.replay(region, [hypothesis.exact])
    holding = gate.replayed or gate
    message = "It is within its limits, but its error holds the signature of a known fault."
    flagged = replace(holding, message=message, heat_map=heat_map(replayer.found(region), clean))
    faults = (*gate.faults, Cause.of(replayer, region, hypothesis, suspects).fault_at(flagged))
    figures = gate if gate.faults and not gate.wrong_inputs else flagged
    return replace(figures, faults=faults, replayed=holding, conventions=gate.conventions)


def _in_no_screened_gate(
    measured: Measured, shown: Hypotheses, wanted: list[Form], tried: list[Form]
) -> Iterator[Form]:
    """The faults that could be under the limits of a gate that holds, but too many blocks away to be looked for."""
    untried = [form for form in wanted if form not in tried]
    for region in measured.regions:
        if region.gate.name in shown.by_gate:
            yield from applicable(measured.replayer, region, _hypothesis_at(shown, region.gate.name), untried)


def screen(
    measured: Measured, diagnosed: dict[str, Evidence], shown: Hypotheses
) -> tuple[dict[str, Evidence], dict[str, Screened]]:
    """The evidence with the faults that were found, and what is known of each fault by its id."""
    shown, gates = _unrounded(measured, shown), dict(diagnosed)
    wanted = listed(measured.replayer.case)
    samples = _samples(measured, shown, wanted)
    usual = [form for form in wanted if any(form in sample.tried for sample in samples)]
    forms = [_refitted(measured, shown, samples, form) for form in usual]
    if forms != usual or (measured.replayer.shortcuts and any(_present(samples, forms))):
        # A fault that is there must be told from the others on the same rows.
        samples = _samples(replace(measured, replayer=replace(measured.replayer, shortcuts=False)), shown, forms)
    present = list(_present(samples, forms))
    for name, suspects in present:
        gates[name] = _with_fault(measured, shown, gates[name], suspects)
    known = [suspects[0] for _, suspects in present]
    # A fault is absent only if each of its forms is.
    caution = [Screened.NOT_EXERCISED, Screened.ABSENT, Screened.CANNOT_TELL, Screened.PRESENT]
    others = [(form.fault.id, _verdict(samples, form, known)) for form in forms if form not in known]
    verdicts = dict(sorted(others, key=lambda item: caution.index(item[1])))
    unscreened = {form.fault.id: Screened.CANNOT_TELL for form in _in_no_screened_gate(measured, shown, wanted, usual)}
    found = {form.fault.id: Screened.PRESENT for form in (*known, *shown.known.forms)}
    return gates, verdicts | unscreened | found
