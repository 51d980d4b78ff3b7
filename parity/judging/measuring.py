"""The first step: compare every gate with what the reference makes of the port's own input to it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from voxgate.model.gates import EMBEDDED, HIDDEN, PROJECTED, PROMPT, Axis, Gate, Side
from voxgate.parity.judging import decoding, distances
from voxgate.parity.judging.assumptions import Assumptions
from voxgate.parity.judging.conventions import Convention
from voxgate.parity.judging.decoding import Decoding
from voxgate.parity.judging.executor import Executor, plan
from voxgate.parity.judging.grading import grade
from voxgate.parity.judging.lengths import Fit, Lengths, Progress
from voxgate.parity.judging.reader import Reader, Unreadable
from voxgate.parity.judging.scene import Anchor, Comparison, Scene, Subject, logits_subject
from voxgate.parity.judging.trace import Trace
from voxgate.parity.reference.model import ALL_LOGITS, IDS, SAMPLES
from voxgate.parity.reference.stage import Stage
from voxgate.parity.report.result import GateResult, Status

_ABSURD = 1000  # times the reference's largest value
_LONGEST = 3  # times the right length, up to which the later stages run on a port's own


@dataclass(frozen=True)
class Measurement:
    result: GateResult
    subject: Subject
    conventions: tuple[Convention, ...] = ()
    absurd: bool = False  # too large for anything that follows to be judged

    @property
    def compared(self) -> bool:
        return self.result.error is not None


@dataclass(frozen=True)
class Influence:
    """For each row, the size of what a block adds, and of the stream after it."""

    update: Tensor
    stream: Tensor


@dataclass(frozen=True)
class Measured:
    scene: Scene
    gates: dict[str, Measurement]
    influences: dict[str, Influence]
    decoding: Decoding = field(default_factory=lambda: Decoding([]))
    audio: Tensor | None = None  # the port's own rows where it dumped them; likewise, in each variation:
    hidden: Sequence[Tensor] = ()
    prompt_unreadable: bool = False

    @property
    def subjects(self) -> list[Subject]:
        """In execution order."""
        return list({found.subject.gate: found.subject for found in self.gates.values()}.values())

    def holds(self, subject: Subject) -> bool:
        return all(self.gates[gate.name].result.status is Status.PASS for gate in subject.gates)


@dataclass(frozen=True)
class Traces:
    stored: Trace  # the reference on the candidate's weights
    exact: Trace | None  # and on the checkpoint's, if those differ


def measure(
    reader: Reader, judged: Collection[str], declared: Assumptions, traces: Traces, progress: Progress
) -> Measured:
    """Only the `judged` gates stand in for the reference's, so that none goes unchecked."""
    return _Sweep(reader, judged, declared, traces, progress).run()


class _Sweep:
    """The reference and its imitations go through the stages once, side by side."""

    def __init__(
        self, reader: Reader, judged: Collection[str], declared: Assumptions, traces: Traces, progress: Progress
    ) -> None:
        self.reader, self.judged, self.declared, self.traces = reader, judged, declared, traces
        case = traces.stored.case
        self.anchors: dict[str, Anchor] = {}
        self.scene, self.lengths = Scene(case, reader, self.anchors), Lengths(case, case.audio_tokens, progress)
        self.executor = Executor(case, {SAMPLES: case.padded}, declared.variations)
        self.gates: dict[str, Measurement] = {}
        self.influences: dict[str, Influence] = {}

    def run(self) -> Measured:
        judged = [gate for gate in self.reader.graph if gate.name in self.judged and gate.name != PROMPT]
        decodes = any(gate.side is Side.DECODER for gate in judged)
        self._through("Judging the encoder", plan(self.scene.case.stages, [PROJECTED] if decodes else self.judged, ()))
        if not decodes:
            return Measured(self.scene, self.gates, self.influences)
        audio = self.executor.values[PROJECTED][0]
        found = self._feed_the_decoder(audio)
        stepped = [gate for gate in judged if gate.step is not None]
        steps = sorted({gate.step or 0 for gate in stepped} & set(range(len(self.scene.tokens) + 1)))
        for trace in filter(None, (self.traces.stored, self.traces.exact)):
            trace.decode(list(self.scene.tokens), steps)
        self._through("Judging the decoder", plan(self.scene.case.stages, [HIDDEN], [PROJECTED]))
        hidden = self.executor.values[HIDDEN]
        self._measure_logits(stepped, steps, found)
        gates = {name: self.gates[name] for name in self.reader.graph.names if name in self.gates}
        unreadable = PROMPT in self.judged and self.reader.ids_if_sound(PROMPT) is None
        return Measured(self.scene, gates, self.influences, found, audio, hidden, unreadable)

    def _feed_the_decoder(self, audio: Tensor) -> Decoding:
        """Settle the port's prompt and tokens."""
        prompt = decoding.own_prompt(self.scene.case, self.reader, len(audio), PROMPT in self.judged)
        case = replace(self.scene.case, prompt=prompt)
        self.scene = replace(self.scene, case=case)
        listed = decoding.listed_tokens(case, self.reader, audio)
        found = listed or decoding.guessed_tokens(self.scene, self.declared, audio, self._positions_dumped())
        room = (len(audio) if case.hp.family.streams else case.hp.decoder.positions) - len(prompt)
        self.scene = replace(self.scene, tokens=found.fed[:room])
        self.lengths = Lengths(case, len(audio), self.lengths.progress, found.generated is not None)
        self.executor.case = case
        self.executor.give(IDS, self.scene.ids)
        return found

    def _positions_dumped(self) -> int:
        gates = (gate for gate in self.reader.graph if gate.name in self.judged and gate.axis is Axis.POSITION)
        first = next((rows for gate in gates if (rows := self.reader.rows_if_sound(gate.name)) is not None), ())
        return len(first)

    def _through(self, label: str, stages: Sequence[Stage]) -> None:
        for stage in self.executor.run(label, stages):
            if stage.stack:
                before, after = (self.executor.values[name][0] for name in (stage.inputs[0], stage.gate))
                self.influences[stage.gate] = Influence((after - before).norm(dim=1), after.norm(dim=1))
            if stage.gate in self.judged:
                self.gates[stage.gate] = self._measure_activation(self.reader.graph[stage.gate], stage)
                self.scene.anchor(self.executor, stage.gate)

    def _measure_activation(self, gate: Gate, stage: Stage) -> Measurement:
        subject, outputs = Subject((gate,), stage, slice(0, None)), self.executor.values[gate.name]
        try:
            found = self.reader.rows(gate.name)
        except Unreadable as fault:
            return Measurement(GateResult(gate.name, Status.FAIL, str(fault), first_row=fault.first_row), subject)
        full = len(outputs[0])
        if fit := self.lengths.fit(gate, len(found), full):
            found = found[: full - fit.first]  # any others follow the last known token
            end = fit.first + len(found)
            subject = Subject((gate,), stage, slice(fit.first, end), fit.first, end / gate.rows_per_token)
            self.anchors[gate.name] = Anchor(fit.first, len(found), whole=len(found) == full)
        elif self._can_go_on_from(gate, len(found), full):
            self.anchors[gate.name] = Anchor(0, len(found), whole=True)
        at = Comparison.of(subject, found, [rows[subject.rows] for rows in outputs])
        result = self._with_drift(grade(self.scene, subject, gate, at, self.declared), at, gate.name, subject.since)
        absurd = bool(found.abs().max() > _ABSURD * self.traces.stored[gate.name].abs().max())
        return Measurement(result, subject, self._conventions(gate, fit), absurd)

    def _conventions(self, gate: Gate, fit: Fit | None) -> tuple[Convention, ...]:
        by_frame = gate.axis is Axis.MEL_FRAME and not self.reader.time_runs_across(gate.name)
        return tuple(filter(None, [Convention.MEL_BY_FRAME if by_frame else None, fit.convention if fit else None]))

    def _can_go_on_from(self, gate: Gate, rows: int, full: int) -> bool:
        """Whether the later stages can run on a gate of this wrong length."""
        case = self.scene.case
        fewest_tokens = len(case.prompt) + 1 if case.hp.family.streams else 1
        return gate.name != EMBEDDED and fewest_tokens * gate.rows_per_token <= rows <= _LONGEST * full

    def _with_drift(self, result: GateResult, at: Comparison, name: str, first: int) -> GateResult:
        """Add the distances from the reference's own pass, which are shown and not judged."""
        rows = slice(first, first + len(at.found))
        unaided = self.traces.stored[name][rows]
        if not (result.error and len(unaided)):
            return result
        found, agreement = at.found[: len(unaided)], distances.agreement if name == ALL_LOGITS else lambda *_: None
        result = replace(result, accumulated=distances.distance(found, unaided), logits=agreement(found, unaided))
        if not self.traces.exact:
            return result
        exact = self.traces.exact[name][rows]
        cost = distances.distance(unaided, exact)
        return replace(result, quantisation=cost, quantised_logits=agreement(unaided, exact))

    def _measure_logits(self, gates: list[Gate], steps: list[int], found: Decoding) -> None:
        case, sound = self.scene.case, []
        for gate in gates:
            try:
                self.reader.rows(gate.name)
                if gate.step not in steps:
                    raise Unreadable(f"Is for step {gate.step}, but the port generated only {len(found.fed)} tokens.")
                sound.append(gate)
            except Unreadable as fault:
                result = GateResult(gate.name, Status.FAIL, str(fault))
                self.gates[gate.name] = Measurement(result, logits_subject(case, [gate]))
        if not sound:
            return
        outputs = self.executor.result([case.head(steps)])
        anchor = self.anchors.get(HIDDEN)
        isolated = anchor.first + anchor.count - len(case.prompt) if anchor else -1
        # The limit comes from the worst of all steps that are as isolated as this one.
        for alike in _split(sound, isolated):
            rows = [steps.index(gate.step or 0) for gate in alike]
            together = logits_subject(case, alike)
            at = Comparison.of(together, self.scene.found(together), [logits[rows] for logits in outputs])
            for part in _split(alike, found.sure_steps):
                subject = logits_subject(case, part)
                for gate in part:
                    own = at.row(alike.index(gate))
                    result = grade(self.scene, subject, gate, own, self.declared)
                    result = self._with_drift(result, own, ALL_LOGITS, steps.index(gate.step or 0))
                    self.gates[gate.name] = Measurement(result, subject)


def _split(gates: Sequence[Gate], step: float) -> list[list[Gate]]:
    """The gates up to this step, and those after it."""
    parts = ([gate for gate in gates if ((gate.step or 0) > step) == after] for after in (False, True))
    return [part for part in parts if part]
