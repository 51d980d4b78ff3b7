"""From evidence to each gate's status, and from those to the verdict. No other module makes either.

The evidence of a clip goes through three passes, and `status` is then read off each gate:

1. A gate that is over its limits, and has no fault, counts as it was measured again with a convention replayed.
   This is the only way in which the search for a cause can clear a gate without the user's leave.
2. A gate that is right for its input, but far from the reference, inherits that from its wrong ancestors.
3. A gate whose faults the user allows counts as it was measured again with those faults replayed.

Across clips, a gate that the port dumped for one clip and not for another is undecided on the other.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import reduce

from voxgate.model.gates import TEXT, Graph, step_of
from voxgate.parity import policy
from voxgate.parity.allowances import Allowances
from voxgate.parity.result import ClipResult, Evidence, Fault, Figures, GateResult, Report, Status, Verdict

Gates = Mapping[str, Evidence]  # in execution order


def status(gate: Evidence) -> Status:
    if gate.is_allowed:
        return Status.ALLOWED
    if gate.wrong_inputs:
        return Status.INHERITED
    if gate.faults:
        return Status.FAIL
    if gate.open_question:
        return Status.UNDECIDED
    return Status.PASS if gate.within_limits else Status.FAIL


def passes(gate: Evidence) -> bool:
    return status(gate) in (Status.PASS, Status.ALLOWED)


def verdict(report: Report) -> Verdict:
    statuses = {result.status for result in report.gates} - {Status.ABSENT, Status.ALLOWED}
    if report.faults or report.problems or statuses & {Status.FAIL, Status.INHERITED}:
        return Verdict.FAIL
    return Verdict.PASS if statuses == {Status.PASS} else Verdict.INCONCLUSIVE


def _with_conventions(gates: Gates) -> Gates:
    return {name: gate if gate.faults or gate.wrong_inputs else gate.replayed or gate for name, gate in gates.items()}


def _with_drift(gates: Gates, graph: Graph) -> Gates:
    marked, usual_drift = dict(gates), 0.0
    for name, gate in gates.items():
        if not (status(gate) is Status.PASS and gate.accumulated):
            continue
        drift, ancestors = gate.accumulated, graph.ancestors(name)
        wrong = tuple(other for other in gates if other in ancestors and gates[other].is_wrong)
        past_limits = drift.rel_l2 > (gate.limit or 0) or drift.worst_row > (gate.row_limit or 0)
        if not wrong:
            usual_drift = max(usual_drift, drift.rel_l2)
        elif past_limits and drift.rel_l2 > policy.MARGIN * usual_drift:
            message = "It is right for its input, which is wrong."
            marked[name] = replace(gate, message=message, wrong_inputs=wrong, replayed=gate, has_drifted=True)
    return marked


def _with_allowances(gates: Gates, allow: Allowances) -> Gates:
    kept: dict[str, Evidence] = {}
    for name, gate in gates.items():
        has_wrong_input = any(kept[other].is_wrong for other in gate.wrong_inputs if other in kept)
        if gate.is_wrong and not has_wrong_input and all(map(allow.cover, gate.faults)):
            message = f"{gate.message} That fault does not count, but leaves this gate open. Dump more gates."
            gate = gate.replayed or Evidence(name, message, open_question=True)
        kept[name] = gate
    return kept


def counted(gates: Gates, graph: Graph, allow: Allowances) -> dict[str, Evidence]:
    """For each gate, the evidence that counts."""
    return dict(_with_allowances(_with_drift(_with_conventions(gates), graph), allow))


def _result(name: str, gate: Evidence | None) -> GateResult:
    if gate is None:
        return GateResult(name, status=Status.ABSENT)
    figures = {field.name: getattr(gate, field.name) for field in fields(Figures)}
    causes = tuple("|".join(fault.suspects) for fault in gate.faults if fault.suspects)
    is_right = passes(gate) or gate.has_drifted
    return GateResult(**figures, status=status(gate), is_right_for_its_input=is_right, causes=causes)


def clip_result(
    audio: str, names: Iterable[str], gates: Gates, faults: Sequence[Fault], allow: Allowances
) -> ClipResult:
    """`gates` is the evidence that counts, and `names` are all the gates to report on, whether dumped or not."""
    faults = [replace(fault, audio=audio) for fault in faults]
    return ClipResult(
        audio,
        gates=tuple(_result(name, gates.get(name)) for name in names),
        faults=tuple(fault for fault in faults if not allow.cover(fault)),
        accepted=tuple(fault for fault in faults if allow.cover(fault)),
    )


def _with_gaps(clip: ClipResult, other: ClipResult) -> ClipResult:
    own, others = ({gate.name for gate in one.gates if gate.status is not Status.ABSENT} for one in (clip, other))
    may_have_ended = clip.generated is None and (TEXT in own or any(map(step_of, own)))  # rightly, before a later step
    gaps = {name for name in others - own if not (step_of(name) and may_have_ended)}
    message = f"The port dumped more gates for {other.audio} than for {clip.audio}. Dump the same for every clip."
    gates = (
        replace(gate, status=Status.UNDECIDED, message=message) if gate.name in gaps else gate for gate in clip.gates
    )
    return replace(clip, gates=tuple(gates))


def across_clips(clips: Sequence[ClipResult]) -> tuple[ClipResult, ...]:
    """What a port dumps may depend on whether it streams, but on nothing else."""
    alike = ([other for other in clips if other.streamed == clip.streamed] for clip in clips)
    return tuple(reduce(_with_gaps, others, clip) for clip, others in zip(clips, alike, strict=True))
