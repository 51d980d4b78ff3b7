"""Which gates a check judges, and which it must miss."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from voxgate.errors import VoxgateError
from voxgate.model.gates import TEXT, TOKENS, Gate, Graph, Side, inner_gates, inside, logits_gate, steps_of
from voxgate.model.hparams import Hyperparameters
from voxgate.parity.family_rules import rules_for
from voxgate.parity.result import Fault

_NO_OUTPUT = "--allow-gate covers all of the port's logits, tokens and text. Leave at least one of those to be judged."
_ONLY_TEXT = "--allow-gate covers the logits and the tokens, so nothing tests the decoder. Dump its blocks too."


@dataclass(frozen=True)
class Selection:
    hp: Hyperparameters
    patterns: Sequence[str]  # from --gate; without any, all gates
    steps: Sequence[int]  # whose logits a port is expected to dump
    focus: Collection[str] = ()  # if any: only these gates matter, and so those that they follow from
    inner: Sequence[str] = ()  # the patterns from --inner
    allowed: Sequence[str] = ()  # those from --allow-gate
    dumped: frozenset[str] = frozenset()  # whatever gates a port has, beyond the usual ones

    def with_dumped(self, names: Iterable[str]) -> "Selection":
        return replace(self, dumped=self.dumped.union(names))

    @cached_property
    def graph(self) -> Graph:
        """An inner gate is in it if it was dumped, or asked for by a pattern that can mean nothing else."""
        streams, steps = rules_for(self.hp).can_stream, {*self.steps, *steps_of(self.dumped)}
        outer = Graph(self.hp, streams, steps)
        others = [pattern for pattern in self.patterns if not outer.matching(pattern)]
        named = [gate.name for host in outer for gate in inside(host) if any(map(gate.matches, others))]
        return Graph(self.hp, streams, steps, {*self.dumped, *named, *inner_gates(self.hp, self.inner)})

    @cached_property
    def gates(self) -> list[Gate]:
        """Those that may be judged."""
        chosen = [gate for gate in self.graph if any(map(gate.matches, self.patterns or ["*"]))]
        behind = self.graph.with_ancestors(self.focus)
        return [gate for gate in chosen if gate.name in behind or not self.focus]

    @property
    def needed(self) -> set[str] | None:
        """The gates whose weights bear on the verdict, if not all do. Any of the decoder's may need its tokens."""
        if any(gate.side is Side.DECODER for gate in self.gates):
            return None
        return {name for gate in self.gates for name in (gate.host or gate.name, *self.graph.ancestors(gate.name))}

    def _require_matches(self, flag: str) -> None:
        for pattern in (pattern for pattern in self.patterns if not self.graph.matching(pattern)):
            raise VoxgateError(f"{flag} {pattern} matches no gate of this model, such as enc.block.0.out or 'dec.*'.")

    def validate(self) -> None:
        self._require_matches("--gate")
        replace(self, patterns=self.allowed)._require_matches("--allow-gate")
        if all(map(self.allows, (logits_gate(0), TOKENS, TEXT))):
            raise VoxgateError(_NO_OUTPUT)

    def allows(self, name: str) -> bool:
        return any(map(self.graph[name].matches, self.allowed))

    def problem_with(self, dump: Collection[str]) -> str | None:
        """What `validate` refuses, for a port that dumps only some outputs. Text shows only that it fits the tokens."""
        dumped = [gate for gate in replace(self, focus=()).gates if gate.name in dump and gate.inputs]
        outputs = [gate.name for gate in dumped if not gate.is_activation]
        left = [name for name in outputs if not self.allows(name)]
        if outputs and not left:
            return _NO_OUTPUT
        blocks = (gate.name for gate in dumped if gate.side is Side.DECODER and gate.stack)
        tests_the_decoder = not all(map(self.allows, blocks))
        return _ONLY_TEXT if left == [TEXT] and TOKENS in outputs and not tests_the_decoder else None

    def expected(self, dump: Collection[str], streamed: bool, generated: int | None = None) -> list[str]:
        """The gates to report on, given how many tokens the port `generated` if that is known."""
        steps = [step for step in self.steps if generated is None or step < max(generated, 1)]
        logits = {logits_gate(step, mode) for step in steps for mode in (False, streamed)}
        usual = {gate.name for gate in self.graph if gate.step is None} | logits | set(dump)
        selected: set[str] = set()
        for pattern in self.patterns or ["*"]:
            matching = set(self.graph.matching(pattern))
            selected |= matching & usual or matching
        selected &= {gate.name for gate in self.gates}
        if TEXT in selected and TOKENS in dump:  # the text is held against them, so they cannot go unjudged
            selected.add(TOKENS)
        return [name for name in self.graph.names if name in selected]

    def missing(self, compared: Collection[str], dump: Collection[str], streamed: bool) -> Iterator[Fault]:
        """The gates that were not dumped, and that the check cannot do without."""
        if self.focus:
            return
        if not self.patterns and (required := logits_gate(0, streamed)) not in dump:
            yield Fault(
                required, "It is missing, so nothing shows the port right from end to end. For a part, use --gate."
            )
        expected = self.expected(dump, streamed)
        for pattern in self.patterns:
            selected = [name for name in expected if self.graph[name].matches(pattern)]
            if not any(name in compared for name in selected):
                yield Fault(selected[0], f"It is missing, and the port dumped no other gate for --gate {pattern}.")
