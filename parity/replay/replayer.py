"""Recompute any of a port's gates from the port's own earlier gates.

The port's gates take the reference's place one after another. To recompute a gate, the replayer runs the stages from
the nearest such gates, under one or several variations side by side. Where the port dumped only some rows of a gate,
the reference carries the others on.

`replay` starts afresh each time. `carried` is for the one sweep through all gates under the declared hypothesis: it
goes on from where it last stood, so that a stage which the port did not dump is run once, and not once for each later
gate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.gates import HIDDEN, Graph, Side
from voxgate.parity.reference import ALL_LOGITS, IDS, SAMPLES, Case, Stage
from voxgate.parity.replay.executor import Executor, Variation, plan
from voxgate.parity.replay.hypothesis import Hypothesis
from voxgate.parity.replay.reader import Reader
from voxgate.parity.replay.region import Region, Segment
from voxgate.parity.replay.trace import Trace, digest_rows
from voxgate.parity.result import Convention
from voxgate.support import cache

Group = tuple[Variation, ...]


@dataclass(frozen=True)
class Replayer:
    case: Case  # with the port's own prompt, once that is known
    reader: Reader
    declared: Hypothesis
    trace: Trace  # the reference's own pass, on the port's weights
    checkpoint_trace: Trace | None  # and on the checkpoint's, if those differ
    shortcuts: bool
    port_gates: Mapping[str, Region] = field(default_factory=dict)  # that take the reference's place
    drifted: frozenset[str] = frozenset()  # those of them that do not agree with the reference's own pass
    history: str = ""  # a digest of them all
    tokens: Sequence[int] = ()  # that the decoder is fed after the prompt
    _carried: dict[Group, dict[str, list[Tensor]]] = field(default_factory=dict)  # a cache

    def with_gate(self, region: Region, rows: Tensor, has_drifted: bool) -> "Replayer":
        name = region.gate.name
        history = cache.digest(self.history, name, region.first, region.is_whole, digest_rows(rows))
        drifted = self.drifted | {name} if has_drifted else self.drifted
        return replace(self, port_gates={**self.port_gates, name: region}, drifted=drifted, history=history)

    def with_only(self, names: Sequence[str]) -> "Replayer":
        kept = {name: region for name, region in self.port_gates.items() if name in names}
        return replace(self, port_gates=kept, _carried={})

    def decoding(self, tokens: Sequence[int]) -> "Replayer":
        """The decoder on these tokens, with no help from the port's decoder gates."""
        return replace(self.with_only([gate.name for gate in self.graph if gate.side is Side.ENCODER]), tokens=tokens)

    def under(self, hypothesis: Hypothesis, region: Region) -> "Replayer":
        """Blocks from a second pass are no input to the logits."""
        is_another_pass = Convention.SECOND_PASS in hypothesis.conventions and not region.gate.is_activation
        return self.decoding(self.tokens) if is_another_pass else self

    @property
    def graph(self) -> Graph:
        return self.reader.graph

    @property
    def ids(self) -> Tensor:
        return torch.tensor([*self.case.prompt, *self.tokens], device=self.case.reference.device)

    @property
    def has_decoder_gates(self) -> bool:
        return any(region.gate.side is Side.DECODER for region in self.port_gates.values())

    @property
    def audio_rows(self) -> int:
        """How many the port has, by the last of its encoder's gates."""
        encoder = [region for region in self.port_gates.values() if region.gate.side is Side.ENCODER]
        return encoder[-1].count // encoder[-1].gate.rows_per_token if encoder else self.case.audio_tokens

    def found(self, region: Region) -> Tensor:
        """The port's rows."""
        rows = torch.cat([self.reader.rows(gate.name) for gate in region.gates])
        return region.centred(rows if region.has_wrong_length else rows[: region.count])

    def start(self, region: Region) -> Tensor | None:
        """The port's own rows that the region's blocks add to, if it is a block's output and they were dumped."""
        segment = self.segment(region)
        if not region.gate.stack or region.has_wrong_length or segment.blocks[0].inputs[0] not in segment.origin:
            return None
        return self._given(segment.blocks[0].inputs[0])[region.rows]

    def whole(self, name: str) -> Region:
        """Every row of a stage, whether the port dumped them or not."""
        return Region((self.graph[name],), next(stage for stage in self.case.stages if stage.gate == name))

    def _covers(self, given: Region, wanted: Region) -> bool:
        """Whether the port's rows of one gate are all that another needs of it."""
        same_clock = given.gate.side is wanted.gate.side or self.case.rules.token_for_each_audio_row
        return given.is_whole or (same_clock and given.first <= wanted.since and given.until >= wanted.until)

    def segment(self, region: Region) -> Segment:
        known = {SAMPLES, IDS, *(name for name, given in self.port_gates.items() if self._covers(given, region))}
        stages = (*plan(self.case.stages, set(region.stage.inputs) - known, known), region.stage)
        origin = dict.fromkeys(name for stage in stages for name in stage.inputs if name in known)
        return Segment(tuple(origin), stages)

    def _given(self, name: str) -> Tensor:
        if name in (SAMPLES, IDS):
            return self.case.padded if name == SAMPLES else self.ids
        return F.pad(self.found(self.port_gates[name]), (0, 0, self.port_gates[name].first, 0))

    def _with_ports_rows(self, name: str, computed: Tensor) -> Tensor:
        if not (given := self.port_gates.get(name)):
            return computed
        return torch.cat([computed[: given.first], self.found(given), computed[given.first + given.count :]])

    def _substitute(self, executor: Executor, name: str) -> None:
        """Let the port's rows of a gate, if it dumped any, replace those that were just computed."""
        if (given := self.port_gates.get(name)) and given.is_whole:
            executor.give(name, self.found(given))
        elif given:
            executor.values[name] = [self._with_ports_rows(name, own) for own in executor.values[name]]

    def _run(self, region: Region, variations: Sequence[Variation], rows: slice) -> Executor:
        segment = self.segment(region)
        executor = Executor(self.case, {name: self._given(name) for name in segment.origin}, variations)
        for stage in executor.run("Replaying", segment.stages, rows, bar=False):
            if stage is not region.stage:
                self._substitute(executor, stage.gate)
        return executor

    def replay(self, region: Region, variations: Sequence[Variation], stride: int = 1) -> list[Tensor]:
        """The region's rows in each variation; with a `stride`, those that `strided` takes."""
        outputs = self._run(region, variations, region.strided(stride)).values[region.stage.gate]
        return list(map(region.centred, outputs))

    def hidden(self, variations: Sequence[Variation]) -> list[Tensor]:
        """What the head reads, in each variation."""
        executor = self._run(self.whole(HIDDEN), variations, slice(None))
        self._substitute(executor, HIDDEN)
        return executor.values[HIDDEN]

    @property
    def groups(self) -> list[Group]:
        """The declared variations, in the order in which a sweep asks for them for as long as it needs more."""
        exact, first, *others = self.declared.variations
        groups = [(exact,), (first,), tuple(others)] if self.shortcuts else [(exact, first, *others)]
        return list(filter(None, groups))

    def carried(self, group: Group, stage: Stage) -> list[Tensor]:
        """In each variation of the group, what the stage makes of the port's input to it."""
        held = self._carried.setdefault(group, {})  # as computed, before the port's rows replace them
        if stage.gate in held:
            return held[stage.gate]
        known = {SAMPLES, IDS, *held, *(name for name, given in self.port_gates.items() if given.is_whole)}
        stages = [*plan(self.case.stages, set(stage.inputs) - known, known), stage]
        executor = Executor(self.case, {}, group)
        for name in {name for step in stages for name in step.inputs} & known:
            if name in held:
                executor.values[name] = held[name]
                self._substitute(executor, name)
            else:
                executor.give(name, self._given(name))
        for done in executor.run("Recomputing", stages, bar=False):
            if done.gate != ALL_LOGITS:  # which stands for any steps
                held = self._read_after(done.gate, held) | {done.gate: executor.values[done.gate]}
                self._carried[group] = held
            if done is not stage:
                self._substitute(executor, done.gate)
        return executor.values[stage.gate]

    def _read_after(self, gate: str, held: Mapping[str, list[Tensor]]) -> dict[str, list[Tensor]]:
        later = takewhile(lambda stage: stage.gate != gate, reversed(self.case.stages))
        return {name: held[name] for stage in later for name in stage.inputs if name in held}

    def _carried_on(self, group: Group, name: str) -> list[Tensor]:
        """What the stage after this gate reads: the port's rows where it dumped them."""
        if name in self.port_gates and self.port_gates[name].is_whole:
            return [self._given(name)] * len(group)
        return [self._with_ports_rows(name, rows) for rows in self.carried(group, self.whole(name).stage)]

    def exact_output(self, region: Region) -> Tensor:
        """Every row that the reference makes of the port's input."""
        return self.carried(self.groups[0], region.stage)[0]

    def exact_value(self, name: str) -> Tensor:
        """What the stage after this gate reads, with no rounding imitated."""
        if name not in self.drifted and self.trace_stands_in(self.whole(name)):
            return self._with_ports_rows(name, self.trace[name])
        return self._carried_on(self.groups[0], name)[0]

    def declared_hidden(self) -> list[Tensor]:
        """What the head reads, in each of the declared variations."""
        return [rows for group in self.groups for rows in self._carried_on(group, HIDDEN)]

    @property
    def is_in_step(self) -> bool:
        """Whether the port has the lengths and the prompt of the reference's own pass."""
        same_lengths = not any(given.has_wrong_length for given in self.port_gates.values())
        return same_lengths and self.case.prompt == self.trace.case.prompt

    def port_inputs(self, region: Region) -> set[str]:
        """The port's gates from which the region is recomputed."""
        segment = self.segment(region)
        return {*segment.origin, *segment.names} & self.port_gates.keys() - {region.stage.gate}

    def trace_stands_in(self, region: Region) -> bool:
        """Whether the reference makes of the port's input what it made of its own, but for the last bits."""
        return self.shortcuts and self.is_in_step and not self.port_inputs(region) & self.drifted
