"""Recompute a port's gates from its own inputs, with only as much of the reference and its imitations as it takes."""

from dataclasses import dataclass

from torch import Tensor

from voxgate.model.gates import EMBEDDED, HIDDEN
from voxgate.parity.measure import shortcuts
from voxgate.parity.measure.comparison import grade
from voxgate.parity.measure.distances import distance
from voxgate.parity.replay.follower import Follower
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Anchor, Comparison, Scene, Subject
from voxgate.parity.replay.trace import Trace, digest_rows
from voxgate.parity.result import Distance, GateResult
from voxgate.support import cache


@dataclass(frozen=True)
class Traces:
    stored: Trace  # the reference on the candidate's weights
    exact: Trace | None  # and on the checkpoint's, if those differ


class Recomputer:
    """For one sweep. It is told of each gate that takes the reference's place."""

    def __init__(self, declared: Assumptions, traces: Traces, shortcuts: bool) -> None:
        self.declared, self.traces, self.shortcuts = declared, traces, shortcuts
        exact, first, *others = declared.variations
        groups = [[exact], [first], others] if shortcuts else [declared.variations]
        self._followers = [Follower(group) for group in groups if group]
        self._misfit = False  # whether a gate of another length took the reference's place
        self._drifted: set[str] = set()  # those that took it, and do not agree with the reference's own pass
        self._history = ""  # a digest of all that took it

    def note(self, subject: Subject, anchor: Anchor, found: Tensor, drift: Distance | None) -> None:
        self._misfit |= subject.misfit
        self._history = cache.digest(self._history, subject.gate.name, anchor, digest_rows(found))
        if not (drift and shortcuts.agrees(drift)):
            self._drifted.add(subject.gate.name)

    def is_in_step(self, scene: Scene) -> bool:
        """Whether the port has the lengths and the prompt of the reference's own pass."""
        return not self._misfit and scene.case.prompt == self.traces.stored.case.prompt

    def _inputs(self, scene: Scene, subject: Subject) -> set[str]:
        """The port's gates from which the subject is recomputed."""
        segment = scene.segment(subject)
        return {*segment.origin, *segment.names} & scene.anchors.keys() - {subject.stage.gate}

    def trace_stands_in(self, scene: Scene, subject: Subject) -> bool:
        """Whether the reference makes of the port's input what it made of its own, but for the last bits."""
        return self.shortcuts and self.is_in_step(scene) and not self._inputs(scene, subject) & self._drifted

    def from_own_input(self, scene: Scene, subject: Subject) -> Tensor:
        """Every row that the reference makes of the port's input."""
        return self._followers[0].outputs(scene, subject.stage)[0]

    def exact_value(self, scene: Scene, name: str) -> Tensor:
        """What the stage after this gate reads, with no rounding imitated."""
        if name not in self._drifted and self.trace_stands_in(scene, scene.whole(name)):
            return scene.anchored(name, self.traces.stored[name])
        return self._followers[0].values(scene, name)[0]

    def hidden(self, scene: Scene) -> list[Tensor]:
        """What the head reads, in each of the declared variations."""
        return [rows for follower in self._followers for rows in follower.values(scene, HIDDEN)]

    def _suffices(self, scene: Scene, subject: Subject, at: Comparison) -> bool:
        """Whether further imitations, which can only widen its limits, would change nothing."""
        if not at.holds:
            return False
        if subject.gate.name == EMBEDDED:  # its floor is zero, unless an imitation rounds it
            return not at.error.max_abs or bool(at.limits.noise)
        segment, arithmetic = scene.segment(subject), self.declared.arithmetic
        return shortcuts.narrower_limits_do(self.traces.stored, segment, subject.since, arithmetic, at.limits)

    def _isolated(self, scene: Scene, subject: Subject, found: Tensor, unaided: Tensor) -> Comparison:
        outputs: list[Tensor] = []
        for follower in self._followers:
            if not outputs and self.trace_stands_in(scene, subject) and not self._inputs(scene, subject):
                outputs = [unaided]
            else:
                outputs += [rows[subject.rows] for rows in follower.outputs(scene, subject.stage)]
            at = Comparison.of(subject, found, outputs)
            if self._suffices(scene, subject, at):
                break
        return at

    def judge_activation(
        self, scene: Scene, subject: Subject, found: Tensor, unaided: Tensor, drift: Distance | None
    ) -> GateResult:
        """`unaided` is the gate in the reference's own pass, and `drift` the port's distance from that."""

        def isolate() -> GateResult:
            at = self._isolated(scene, subject, found, unaided[subject.rows])
            return grade(scene, subject, subject.gate, at, self.declared)

        if subject.misfit or not (self.shortcuts and self.is_in_step(scene)):
            return isolate()
        if drift and shortcuts.agrees(drift) and self.trace_stands_in(scene, subject):
            at = Comparison.with_the_trace(found, unaided[subject.rows], drift)
            if self._suffices(scene, subject, at):
                return grade(scene, subject, subject.gate, at, self.declared)
        arithmetic, conventions = self.declared.arithmetic, sorted(self.declared.conventions)
        asked = arithmetic[subject.gate.side], arithmetic.enc, conventions, scene.case.streamed
        port = self._history, subject.stage.given, subject.rows, digest_rows(found), len(self.declared.variations)
        return shortcuts.remembered_pass(cache.digest(self.traces.stored.key(subject.gate.name), asked, port), isolate)

    def compare_logits(self, scene: Scene, subject: Subject, unaided: Tensor) -> Comparison:
        found = scene.found(subject)
        drifts = [distance(found[n : n + 1], unaided[n : n + 1]) for n in range(len(found))]
        if all(map(shortcuts.agrees, drifts)) and self.trace_stands_in(scene, subject):
            at = Comparison.with_the_trace(found, unaided, distance(found, unaided))
            if self._suffices(scene, subject, at):
                return at
        return self._isolated(scene, subject, found, unaided)
