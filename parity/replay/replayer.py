"""A port's gates set among the reference's stages, so that any of them can be recomputed from the port's own input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.gates import HIDDEN, Axis, Gate, Side
from voxgate.parity.measure.distances import Limits, distance
from voxgate.parity.reference.model import IDS, SAMPLES, Case
from voxgate.parity.reference.stage import Stage
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.executor import Executor, Variation, plan
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.reader import Reader
from voxgate.parity.result import Distance


@dataclass(frozen=True)
class Anchor:
    """The rows of a gate that the port dumped. They replace the reference's for the stages that follow."""

    first: int
    count: int
    whole: bool  # if not, the reference carries the other rows on


@dataclass(frozen=True)
class Subject:
    """What is compared as one: a gate, or the logits of several steps as the rows of one tensor."""

    gates: tuple[Gate, ...]
    stage: Stage
    rows: slice  # of the stage's output; all of them if the port's length is wrong
    since: int = 0  # the span of audio tokens or positions that those stand for
    until: float = math.inf

    @property
    def gate(self) -> Gate:
        return self.gates[0]

    @property
    def misfit(self) -> bool:
        return self.rows.stop is None

    def every(self, stride: int) -> slice:
        """Of the stage's output, the rows that `every` takes of the port's."""
        start, stop = self.rows.start, self.rows.stop
        return slice(start + (stop - start - 1) % stride if stride > 1 else start, stop, stride)


@dataclass(frozen=True)
class Segment:
    """The stages that lead to a subject, and the values that they start from."""

    origin: tuple[str, ...]
    stages: tuple[Stage, ...]

    @property
    def names(self) -> frozenset[str]:
        return frozenset(stage.gate for stage in self.stages)

    @property
    def blocks(self) -> list[Stage]:
        """One stage for each block that it runs, whole or in part."""
        return list({stage.host: stage for stage in self.stages if stage.stack}.values())

    @property
    def whole_blocks(self) -> list[Stage]:
        return [block for block in self.blocks if not block.part]

    @property
    def hosts(self) -> frozenset[str]:
        return frozenset(stage.host for stage in self.stages)


@dataclass(frozen=True)
class Comparison:
    """A subject's rows beside the reference's, as far as both have them."""

    found: Tensor
    clean: Tensor
    imitations: list[Tensor]
    lengths: tuple[int, int]  # the port's and the reference's
    limits: Limits
    error: Distance
    isolated: bool = True  # if not, `clean` is from the reference's own pass

    @classmethod
    def of(cls, subject: Subject, found: Tensor, outputs: Sequence[Tensor]) -> "Comparison":
        """`outputs` are the subject's rows in the exact variation, then in each imitation."""
        count = min(len(found), len(outputs[0]))
        clean, *imitations = (rows[:count] for rows in outputs)
        limits = Limits.derive(clean, imitations, each_row_alone=subject.gate.axis is Axis.STEP)
        lengths, found = (len(found), len(outputs[0])), found[:count]
        return cls(found, clean, imitations, lengths, limits, distance(found, clean))

    @classmethod
    def with_the_trace(cls, found: Tensor, unaided: Tensor, error: Distance) -> "Comparison":
        return cls(found, unaided, [], (len(found), len(unaided)), Limits.derive(unaided, []), error, isolated=False)

    def row(self, n: int) -> "Comparison":
        found, clean, *imitations = (rows[n : n + 1] for rows in (self.found, self.clean, *self.imitations))
        return Comparison(found, clean, imitations, (1, 1), self.limits, distance(found, clean), self.isolated)

    @property
    def holds(self) -> bool:
        return self.lengths[0] == self.lengths[1] and self.limits.allow(self.error)


def every(stride: int, rows: Tensor) -> Tensor:
    """Counted back from the last, since faults of position show in late rows."""
    return rows[(len(rows) - 1) % stride :: stride]


def logits_subject(case: Case, gates: Sequence[Gate]) -> Subject:
    steps, prompt = [gate.step or 0 for gate in gates], len(case.prompt)
    return Subject(tuple(gates), case.head(steps), slice(0, len(steps)), prompt - 1 + min(steps), prompt + max(steps))


@dataclass(frozen=True)
class Scene:
    case: Case  # with the port's own prompt
    reader: Reader
    anchors: Mapping[str, Anchor]
    tokens: Sequence[int] = ()  # that the decoder is fed after the prompt

    @property
    def ids(self) -> Tensor:
        return torch.tensor([*self.case.prompt, *self.tokens], device=self.case.reference.device)

    @property
    def has_decoder_gates(self) -> bool:
        return any(self.reader.graph[name].side is Side.DECODER for name in self.anchors)

    def found(self, subject: Subject) -> Tensor:
        rows = torch.cat([self.reader.rows(gate.name) for gate in subject.gates])
        return rows if subject.misfit else rows[: subject.rows.stop - subject.rows.start]

    def whole(self, name: str) -> Subject:
        """Every row of a stage, whether the port dumped them or not."""
        stage = next(stage for stage in self.case.stages if stage.gate == name)
        return Subject((self.reader.graph[name],), stage, slice(None))

    def unaided(self, tokens: Sequence[int]) -> "Scene":
        """The decoder on these tokens, with no help from the port's decoder gates."""
        anchors = {name: at for name, at in self.anchors.items() if self.reader.graph[name].side is Side.ENCODER}
        return replace(self, anchors=anchors, tokens=tokens)

    def under(self, assumed: Assumptions, subject: Subject) -> "Scene":
        """Blocks from a second pass are no input to the logits."""
        if Convention.SECOND_PASS in assumed.conventions and not subject.gate.is_activation:
            return self.unaided(self.tokens)
        return self

    def _suffices(self, name: str, subject: Subject) -> bool:
        """Whether the port's rows of this gate are all that the subject needs of it."""
        anchor, gate = self.anchors[name], self.reader.graph[name]
        same_clock = gate.side is subject.gate.side or self.case.hp.family.streams
        until = (anchor.first + anchor.count) / gate.rows_per_token
        return anchor.whole or (same_clock and anchor.first <= subject.since and until >= subject.until)

    def segment(self, subject: Subject) -> Segment:
        known = {SAMPLES, IDS, *(name for name in self.anchors if self._suffices(name, subject))}
        earlier = plan(self.case.stages, set(subject.stage.inputs) - known, known)
        stages = (*earlier, subject.stage)
        origin = dict.fromkeys(name for stage in stages for name in stage.inputs if name in known)
        return Segment(tuple(origin), stages)

    def _anchored_rows(self, name: str) -> Tensor:
        return self.reader.rows(name)[: self.anchors[name].count]

    def given(self, name: str) -> Tensor:
        if name in (SAMPLES, IDS):
            return self.case.padded if name == SAMPLES else self.ids
        return F.pad(self._anchored_rows(name), (0, 0, self.anchors[name].first, 0))

    def _run(self, subject: Subject, variations: Sequence[Variation], rows: slice) -> Executor:
        segment = self.segment(subject)
        executor = Executor(self.case, {name: self.given(name) for name in segment.origin}, variations)
        for stage in executor.run("Replaying", segment.stages, rows, bar=False):
            if stage is not subject.stage:
                self.anchor(executor, stage.gate)
        return executor

    def anchor(self, executor: Executor, name: str) -> None:
        """Let the port's rows of a gate, if it dumped any, replace those that were just computed."""
        if (anchor := self.anchors.get(name)) and anchor.whole:
            executor.give(name, self._anchored_rows(name))
        elif anchor:
            executor.values[name] = [self.anchored(name, own) for own in executor.values[name]]

    def anchored(self, name: str, computed: Tensor) -> Tensor:
        """The port's rows of a gate, among the computed ones where it dumped none."""
        if not (anchor := self.anchors.get(name)):
            return computed
        return torch.cat([computed[: anchor.first], self._anchored_rows(name), computed[anchor.first + anchor.count :]])

    def replay(self, subject: Subject, variations: Sequence[Variation], stride: int = 1) -> list[Tensor]:
        """The subject's rows in each variation; with a `stride`, those that `every` takes."""
        return self._run(subject, variations, subject.every(stride)).values[subject.stage.gate]

    def compare(self, subject: Subject, assumed: Assumptions) -> Comparison:
        outputs = self.under(assumed, subject).replay(subject, assumed.variations)
        return Comparison.of(subject, self.found(subject), outputs)

    def hidden(self, variations: Sequence[Variation]) -> list[Tensor]:
        """What the head reads, in each variation."""
        executor = self._run(self.whole(HIDDEN), variations, slice(None))
        self.anchor(executor, HIDDEN)
        return executor.values[HIDDEN]
