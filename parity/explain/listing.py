"""From the outcomes of a clip's gates to its result: each fault once, less those that the user allows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from voxgate.files.findings import Finding
from voxgate.model.gates import EMBEDDED, Gate, Part, Side
from voxgate.parity.catalogue.symptoms import COARSER, FAULTS
from voxgate.parity.explain.skipped_blocks import vouch
from voxgate.parity.judge import Judgement
from voxgate.parity.measure.blame import Outcome
from voxgate.parity.result import Blame, ClipResult, Fault, GateResult, Status

_SPREAD = 5  # by which one mistake's error may differ from block to block
_MANY_BLOCKS = 4  # unexplained ones in a stack, which are one mistake even if some others hold


def _is_allowed(fault: Fault, allow: Sequence[str]) -> bool:
    return any(fnmatchcase(id, pattern) for id in fault.suspects for pattern in allow)


def _results(outcomes: Mapping[str, Outcome], allow: Sequence[str]) -> dict[str, GateResult]:
    """A gate whose faults are all allowed is judged as it was replayed with them."""
    results: dict[str, GateResult] = {}
    for name, outcome in outcomes.items():
        result = replace(outcome.result, causes=tuple("|".join(f.suspects) for f in outcome.faults if f.suspects))
        own_allowed = all(_is_allowed(fault, allow) for fault in outcome.faults)
        if (
            result.wrong
            and own_allowed
            and not any(results[other].wrong for other in outcome.follows if other in results)
        ):
            message = f"{result.message} That fault does not count, but leaves this gate open: dump more gates."
            result = outcome.excused or GateResult(name, Status.UNDECIDED, message)
        results[name] = result
    return results


class _Listing:
    """Lists a clip's faults, with one entry for a mistake that shows at many gates."""

    def __init__(self, judgement: Judgement, findings: Sequence[Finding]) -> None:
        self.judgement, self.findings = judgement, findings
        self.measured, self.scene = judgement.measured, judgement.measured.scene

    def _stacks(self, name: str) -> set[Side]:
        found = self.measured.gates.get(name)
        return {block.side for block in self.scene.segment(found.subject).blocks} if found else set()

    def _repeats(self, fault: Fault, earlier: Fault) -> bool:
        if fault.suspects or earlier.suspects:
            return fault.suspects == earlier.suspects and fault.has_the_details_of(earlier)
        gate, first = (self.scene.reader.graph[one.gate] for one in (fault, earlier))
        if gate.step is not None and first.step is not None:
            return True
        one_operation = {gate.part, first.part} == {Part.Q_ROT, Part.K_ROT}
        if one_operation and gate.host == first.host:
            return True
        if gate.part and first.part and gate.part is not first.part and not one_operation:
            return False
        shared = self._stacks(fault.gate) & self._stacks(earlier.gate)
        return any(map(self._fails_throughout, shared)) and not self._is_far_worse(fault.gate, earlier.gate)

    def _is_far_worse(self, name: str, earlier: str) -> bool:
        """Whether a gate after the blocks is further off than the earlier one's mistake in each of them explains."""
        found, first = self.measured.gates[name], self.measured.gates[earlier].result.error
        if found.subject.gate.block is not None or not (found.result.error and first):
            return False
        return found.result.error.rel_l2 > _SPREAD * first.rel_l2 * len(self.scene.segment(found.subject).blocks)

    def _fails_throughout(self, side: Side) -> bool:
        compared = [subject.gate.name for subject in self.measured.subjects if side in self._stacks(subject.gate.name)]
        unexplained = [name for name in compared if name not in self.judgement.diagnosis.explained]
        own = [name for name in unexplained if self.judgement.outcomes[name].faults]
        return self._hosts(unexplained) == self._hosts(compared) or len(self._hosts(own)) >= _MANY_BLOCKS

    def _hosts(self, names: Sequence[str]) -> set[str]:
        return {self.scene.reader.graph[name].host or name for name in names}

    def _feeds(self, finding: Finding, gate: Gate) -> bool:
        """Whether this fault of the file bears on how the gate was recomputed."""
        found, source = self.measured.gates.get(gate.name), self.scene.reader.graph[finding.gate]
        stages = self.scene.segment(found.subject).hosts if found else ()
        setting_of_its_stack = not finding.weight and source.block is not None and source.side is gate.side
        tied_head = finding.gate == EMBEDDED and self.scene.case.hp.family.tied_head
        in_the_head = gate.step is not None and (tied_head or source.step is not None)
        return (
            finding.gate in (gate.name, gate.host)
            or finding.gate in stages
            or (bool(found) and setting_of_its_stack)
            or in_the_head
        )

    def _with_blame(self, fault: Fault) -> Fault:
        gate = self.scene.reader.graph[fault.gate]
        findings = tuple(finding for finding in self.findings if self._feeds(finding, gate))
        if not findings or fault.cause == COARSER.id:
            return fault
        weights = (findings[0].weight,) if len(findings) == 1 and findings[0].weight else fault.weights
        return replace(fault, blame=Blame.FILE, findings=findings, weights=weights)

    def _as_rounding(self, fault: Fault) -> Fault:
        """Name the option to pass. A fault that is part of the port's true arithmetic is that rounding too."""
        arithmetic, side = self.judgement.diagnosis.known.arithmetic, self.scene.reader.graph[fault.gate].side
        if fault.cause and (fault.cause == COARSER.id or arithmetic[side] in FAULTS[fault.cause].right_in):
            remedy = f"The port rounds as {arithmetic} does. If that is meant, pass --arithmetic {arithmetic}."
            return Fault(fault.gate, fault.message, (COARSER.id,), remedy)
        return fault

    def faults(self, outcomes: Mapping[str, Outcome]) -> list[Fault]:
        order, listed = self.scene.reader.graph.names, list[Fault]()
        found = [self._as_rounding(fault) for outcome in outcomes.values() for fault in outcome.faults]
        for fault in sorted(found, key=lambda fault: order.index(fault.gate)):
            if not any(self._repeats(fault, earlier) for earlier in listed):
                listed.append(fault)
        return [self._with_blame(fault) for fault in listed]


def _conventions(outcomes: Mapping[str, Outcome]) -> Iterator[Fault]:
    for name, outcome in outcomes.items():
        for convention in outcome.conventions:
            yield Fault(name, convention.value, (convention.id,), blame=None)


def conclude(audio: str, judgement: Judgement, allow: Sequence[str], findings: Sequence[Finding]) -> ClipResult:
    outcomes = judgement.outcomes
    results = _results(outcomes, allow)
    if all(result.status is Status.PASS for result in results.values()):
        doubts = vouch(judgement.measured, judgement.diagnosis, results)
        results |= _results(doubts, allow)
        outcomes = outcomes | {
            name: replace(outcomes[name], faults=(*outcomes[name].faults, *doubt.faults))
            for name, doubt in doubts.items()
        }
    faults = [replace(fault, audio=audio) for fault in _Listing(judgement, findings).faults(outcomes)]
    allowed = [fault for fault in faults if _is_allowed(fault, allow)]
    others = [fault for fault in faults if fault not in allowed]
    return ClipResult(
        audio, tuple(results.values()), tuple(others), (*allowed, *_conventions(outcomes)), judgement.screened
    )
