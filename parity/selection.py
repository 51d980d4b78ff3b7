"""Which gates a check judges, and which it must miss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.model.gates import TEXT, TOKENS, Graph, logits_gate
from voxgate.parity.report.result import ClipResult, Fault, GateResult, Status


@dataclass(frozen=True)
class Selection:
    graph: Graph
    patterns: Sequence[str]  # from --gate; without any, all gates
    steps: Sequence[int]  # whose logits a port is expected to dump

    def validate(self) -> None:
        for pattern in self.patterns:
            if not self.graph.matching(pattern):
                raise VoxgateError(
                    f"--gate {pattern} matches no gate of this model, such as enc.block.0.out or 'dec.*'."
                )

    def expected(self, dump: Dump, streamed: bool) -> list[str]:
        """The gates to report on."""
        generated = next((n + 1 for n in self.steps if dump.sidecar(TOKENS).get("shape") == [n + 1]), None)
        logits = {logits_gate(step, mode) for step in self.steps[:generated] for mode in (False, streamed)}
        usual = {gate.name for gate in self.graph if gate.step is None} | logits | dump.names
        selected: set[str] = set()
        for pattern in self.patterns or ["*"]:
            matching = set(self.graph.matching(pattern))
            selected |= matching & usual or matching
        if TEXT in selected and TOKENS in dump:  # the text is held against them, so they cannot go unjudged
            selected.add(TOKENS)
        return [name for name in self.graph.names if name in selected]

    def _missing(self, clip: ClipResult, dump: Dump, streamed: bool) -> Iterator[Fault]:
        if not self.patterns and (required := logits_gate(0, streamed)) not in dump:
            message = "Is missing, so nothing shows the port right from end to end. For a part of it, use --gate."
            yield Fault(required, message, audio=clip.audio)
        compared, expected = {result.name for result in clip.gates}, self.expected(dump, streamed)
        for pattern in self.patterns:
            selected = [name for name in expected if self.graph[name].matches(pattern)]
            if not compared.intersection(selected):
                message = f"Is missing, and the port dumped no other gate for --gate {pattern}."
                yield Fault(selected[0], message, audio=clip.audio)

    def complete(self, clip: ClipResult, dump: Dump, streamed: bool) -> ClipResult:
        """Add the gates that were not dumped. One that the check cannot do without is a fault."""
        missing = tuple(self._missing(clip, dump, streamed))
        results = {name: GateResult(name, Status.ABSENT) for name in self.expected(dump, streamed)}
        results |= {result.name: result for result in clip.gates}
        results |= {fault.gate: GateResult(fault.gate, Status.FAIL, fault.message) for fault in missing}
        gates = tuple(results[name] for name in self.graph.names if name in results)
        return replace(clip, gates=gates, faults=(*clip.faults, *missing))
