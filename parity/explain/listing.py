"""List a clip's faults, with one entry for a mistake that shows at many gates, and say which are the file's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from voxgate.files.findings import Finding
from voxgate.model.gates import EMBEDDED, Gate, Graph, Part, Side
from voxgate.parity.catalogue.registry import FAULTS
from voxgate.parity.catalogue.symptoms import COARSER
from voxgate.parity.explain.coarser import advice
from voxgate.parity.explain.diagnosis import Hypotheses
from voxgate.parity.measure import Measured
from voxgate.parity.reference import Stage
from voxgate.parity.result import Blame, Evidence, Fault

_SPREAD = 5  # by which one mistake's error may differ from block to block
_MANY_BLOCKS = 4  # unexplained ones in a stack, which are one mistake even if some others hold


@dataclass(frozen=True)
class Listing:
    measured: Measured
    gates: Mapping[str, Evidence]
    shown: Hypotheses
    findings: Sequence[Finding]

    @property
    def _graph(self) -> Graph:
        return self.measured.replayer.graph

    def _blocks(self, name: str) -> list[Stage]:
        region = self.measured.region_of.get(name)
        return self.measured.replayer.segment(region).blocks if region else []

    def _stacks(self, name: str) -> set[Side]:
        return {block.side for block in self._blocks(name)}

    def _repeats(self, fault: Fault, earlier: Fault) -> bool:
        if fault.suspects or earlier.suspects:
            return fault.suspects == earlier.suspects and fault.has_the_details_of(earlier)
        gate, first = self._graph[fault.gate], self._graph[earlier.gate]
        if gate.step is not None and first.step is not None:
            return True
        one_operation = {gate.part, first.part} == {Part.Q_ROT, Part.K_ROT}
        if one_operation and gate.host == first.host:
            return True
        if gate.part and first.part and gate.part is not first.part and not one_operation:
            return False
        shared = self._stacks(gate.name) & self._stacks(first.name)
        return any(map(self._fails_throughout, shared)) and not self._is_far_worse(gate, first)

    def _is_far_worse(self, gate: Gate, earlier: Gate) -> bool:
        """Whether a gate after the blocks is further off than the earlier one's mistake in each of them explains."""
        error, first = (self.measured.gates[one.name].error for one in (gate, earlier))
        if gate.block is not None or not (error and first):
            return False
        return error.rel_l2 > _SPREAD * first.rel_l2 * len(self._blocks(gate.name))

    def _fails_throughout(self, side: Side) -> bool:
        compared = [region.gate.name for region in self.measured.regions if side in self._stacks(region.gate.name)]
        unexplained = [name for name in compared if name not in self.shown.by_gate]
        own = [name for name in unexplained if self.gates[name].faults]
        return self._hosts(unexplained) == self._hosts(compared) or len(self._hosts(own)) >= _MANY_BLOCKS

    def _hosts(self, names: Sequence[str]) -> set[str]:
        return {self._graph[name].host or name for name in names}

    def _feeds(self, finding: Finding, gate: Gate) -> bool:
        """Whether this fault of the file bears on how the gate was recomputed."""
        replayer, region = self.measured.replayer, self.measured.region_of.get(gate.name)
        source = self._graph[finding.gate]
        stages = {gate.name, gate.host, *(replayer.segment(region).hosts if region else ())}
        in_its_stack = source.block is not None and source.side is gate.side
        is_its_stacks_setting = bool(region) and in_its_stack and not finding.weight
        is_the_head = source.step is not None or (finding.gate == EMBEDDED and replayer.case.hp.family.tied_head)
        return finding.gate in stages or is_its_stacks_setting or (gate.step is not None and is_the_head)

    def _with_blame(self, fault: Fault) -> Fault:
        findings = tuple(finding for finding in self.findings if self._feeds(finding, self._graph[fault.gate]))
        if not findings or fault.cause == COARSER.id:
            return fault
        weights = (findings[0].weight,) if len(findings) == 1 and findings[0].weight else fault.weights
        return replace(fault, blame=Blame.FILE, findings=findings, weights=weights)

    def _as_rounding(self, fault: Fault) -> Fault:
        """Name the option to pass. A fault that is part of the port's true arithmetic is that rounding too."""
        arithmetic, side = self.shown.known.arithmetic, self._graph[fault.gate].side
        if fault.cause and (fault.cause == COARSER.id or arithmetic[side].results in FAULTS[fault.cause].right_in):
            return Fault(fault.gate, fault.message, (COARSER.id,), advice(arithmetic), value=str(arithmetic))
        return fault

    def once_each(self, faults: Iterable[Fault]) -> list[Fault]:
        listed: list[Fault] = []
        for fault in sorted(map(self._as_rounding, faults), key=lambda fault: self._graph.names.index(fault.gate)):
            if not any(self._repeats(fault, earlier) for earlier in listed):
                listed.append(fault)
        return list(map(self._with_blame, listed))
