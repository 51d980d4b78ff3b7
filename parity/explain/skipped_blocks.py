"""A limit so wide that a skipped block would fit under it vouches for nothing. There, each skip must be ruled out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from voxgate.errors import some
from voxgate.parity.catalogue.structure import skipping
from voxgate.parity.explain import signatures as evidence
from voxgate.parity.explain.diagnosis import Diagnosis, named
from voxgate.parity.explain.naming import Cause, is_only_noise
from voxgate.parity.measure.blame import Outcome
from voxgate.parity.measure.distances import ROW_FLOOR, Limits, distance
from voxgate.parity.measure.shortcuts import influence
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.reference.stage import Stage
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Subject
from voxgate.parity.result import GateResult, Screened, Status

_NARROW = ROW_FLOOR  # under such a limit, a block that did not show would do next to nothing
_SAFETY = 4  # later blocks and the last norm may damp what a block adds


def _influence(measured: Measured, subject: Subject, block: Stage) -> float:
    """What the block adds to a typical row of its stack's output, or 0 if another stack follows."""
    last = measured.scene.segment(subject).whole_blocks[-1]
    if last.side is not block.side or (subject.gate.side is not last.side):
        return 0
    return influence(measured.recomputer.traces.stored, block, last, subject.since)


def _replayed(
    measured: Measured, subject: Subject, assumed: Assumptions, limits: Limits, blocks: Sequence[Stage]
) -> Iterator[tuple[Stage, evidence.Estimate]]:
    """The blocks whose skipping is not ruled out: the port is within the limits of it, and its signature is open."""
    scene, forms = measured.scene, {block: skipping(block) for block in blocks}
    replays = evidence.replays(scene, subject, assumed, list(forms.values()))
    samples = [evidence.Sample(subject.gate.name, replays)]
    close = [block for block in blocks if limits.allow(distance(replays.found, replays.faulty[forms[block]]))]
    for block in close:
        estimate = evidence.estimate(samples, {forms[block]: 1})
        ruled_out = estimate.verdict is Screened.ABSENT and estimate.share < 0.5
        if not ruled_out and estimate.verdict is not Screened.NOT_EXERCISED:
            yield block, estimate


def _open_blocks(
    measured: Measured, subject: Subject, assumed: Assumptions, results: Sequence[GateResult], blocks: Sequence[Stage]
) -> dict[Stage, evidence.Estimate]:
    limits = Limits(max(r.limit or 0 for r in results), max(r.row_limit or 0 for r in results), 0, 0)
    if limits.tensor <= _NARROW:
        return {}
    doubtful = [block for block in blocks if _influence(measured, subject, block) < _SAFETY * limits.row]
    return dict(_replayed(measured, subject, assumed, limits, doubtful)) if doubtful else {}


def vouch(measured: Measured, diagnosis: Diagnosis, results: Mapping[str, GateResult]) -> dict[str, Outcome]:
    """For a port whose gates all hold: an outcome for each gate that leaves open whether some block ran."""
    scene, vouched, doubts = measured.scene, set[str](), {}
    for subject in measured.subjects:
        assumed, own = diagnosis.explained[subject.gate.name], [results[gate.name] for gate in subject.gates]
        blocks = [block for block in scene.segment(subject).whole_blocks if block.gate not in vouched]
        blocks = [block for block in blocks if skipping(block) not in assumed.forms]
        open_blocks = _open_blocks(measured, subject, assumed, own, blocks)
        vouched |= {block.gate for block in blocks if block not in open_blocks}
        doubts[subject.gate.name] = subject, open_blocks
    outcomes, reported = {}, set(vouched)
    for name, (subject, open_blocks) in doubts.items():
        if left := {block: estimate for block, estimate in open_blocks.items() if block.gate not in reported}:
            outcomes[name] = _outcome(measured, subject, diagnosis.explained[name], results[name], left)
            reported |= {block.gate for block in left}
    return outcomes


def _outcome(
    measured: Measured,
    subject: Subject,
    assumed: Assumptions,
    result: GateResult,
    open_blocks: Mapping[Stage, evidence.Estimate],
) -> Outcome:
    likeliest = max(open_blocks, key=lambda block: open_blocks[block].explained)
    form = skipping(likeliest)
    present, error = open_blocks[likeliest].verdict is Screened.PRESENT, result.error.rel_l2 if result.error else 0
    if present and is_only_noise(measured.scene.compare(subject, assumed.with_forms(form)), error):
        message = f"Within its limits, but only because they are wide: its error is that of skipping {likeliest.gate}."
        failed = replace(result, status=Status.FAIL, message=message)
        return Outcome(failed, (named(failed, Cause(form, (form.fault,))),), excused=result)
    gates = [block.gate for block in open_blocks]
    message = (
        f"Its limit of {result.limit:.1e} is so wide that a skipped block would fit under it. "
        f"To decide it, dump {some(gates, 6)}."
    )
    return Outcome(replace(result, status=Status.UNDECIDED, message=message))
