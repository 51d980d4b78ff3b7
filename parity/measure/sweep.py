"""The first step: compare every gate with what the reference makes of the port's own input to it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from voxgate.model.gates import EMBEDDED, ENCODED, HIDDEN, IN_ROPE_ORDER, MEL, PROJECTED, PROMPT, Axis, Gate, Side
from voxgate.parity.catalogue.resizing import POOLED_FORMS
from voxgate.parity.family_rules import Fit, Lengths, Progress
from voxgate.parity.measure import decoding, distances
from voxgate.parity.measure.comparison import grade
from voxgate.parity.measure.decoding import Decoding
from voxgate.parity.measure.isolating import Recomputer
from voxgate.parity.reference.model import ALL_LOGITS
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.reader import Reader, Unreadable
from voxgate.parity.replay.replayer import Anchor, Scene, Subject, logits_subject
from voxgate.parity.result import Distance, GateResult, Status
from voxgate.support.terminal import progress as shown

_ABSURD = 1000  # times the reference's largest value
_CLEARLY = 0.8  # times the error in the other order
_GROSS = 0.1  # a relative error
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
class Measured:
    scene: Scene
    gates: dict[str, Measurement]
    recomputer: Recomputer
    decoding: Decoding = field(default_factory=lambda: Decoding([]))
    audio: Tensor | None = None  # the port's own rows where it dumped them
    prompt_unreadable: bool = False

    @property
    def subjects(self) -> list[Subject]:
        """In execution order."""
        return list({found.subject.gate: found.subject for found in self.gates.values()}.values())

    def holds(self, subject: Subject) -> bool:
        return all(self.gates[gate.name].result.status is Status.PASS for gate in subject.gates)


def measure(reader: Reader, judged: Collection[str], recomputer: Recomputer, progress: Progress) -> Measured:
    """Only the `judged` gates stand in for the reference's, so that none goes unchecked."""
    return _Sweep(reader, judged, recomputer, progress).run()


class _Sweep:
    """Goes through the judged gates in order. Each takes the reference's place for those that follow."""

    def __init__(self, reader: Reader, judged: Collection[str], recomputer: Recomputer, progress: Progress) -> None:
        self.reader, self.judged, self.recomputer = reader, judged, recomputer
        self.declared, self.traces = recomputer.declared, recomputer.traces
        case = self.traces.stored.case
        self.anchors: dict[str, Anchor] = {}
        self.scene, self.lengths = Scene(case, reader, self.anchors), Lengths(case, case.audio_tokens, progress)
        self.gates: dict[str, Measurement] = {}
        self._ordered: set[Side] = set()  # those whose RoPE order is settled

    def run(self) -> Measured:
        judged = [gate for gate in self.reader.graph if gate.name in self.judged and gate.name != PROMPT]
        self._through("Judging the encoder", [gate for gate in judged if gate.side is Side.ENCODER])
        if not any(gate.side is Side.DECODER for gate in judged):
            return Measured(self.scene, self.gates, self.recomputer)
        audio = self.recomputer.exact_value(self.scene, PROJECTED)
        found = self._feed_the_decoder(audio)
        stepped = [gate for gate in judged if gate.step is not None]
        steps = sorted({gate.step or 0 for gate in stepped} & set(range(len(self.scene.tokens) + 1)))
        for trace in filter(None, (self.traces.stored, self.traces.exact)):
            trace.decode(list(self.scene.tokens), steps)
        self._through("Judging the decoder", [gate for gate in judged if gate.axis is Axis.POSITION])
        self._measure_logits(stepped, steps, found)
        gates = {name: self.gates[name] for name in self.reader.graph.names if name in self.gates}
        unreadable = PROMPT in self.judged and self.reader.ids_if_sound(PROMPT) is None
        return Measured(self.scene, gates, self.recomputer, found, audio, unreadable)

    def _feed_the_decoder(self, audio: Tensor) -> Decoding:
        """Settle the port's prompt and tokens."""
        prompt = decoding.own_prompt(self.scene.case, self.reader, len(audio), PROMPT in self.judged)
        case = replace(self.scene.case, prompt=prompt)
        self.scene = replace(self.scene, case=case)
        listed = decoding.listed_tokens(case, self.reader, audio)
        quick = self.recomputer.shortcuts
        found = listed or decoding.guessed_tokens(self.scene, self.declared, audio, self._positions_dumped(), quick)
        room = (len(audio) if case.hp.family.streams else case.hp.decoder.positions) - len(prompt)
        self.scene = replace(self.scene, tokens=found.fed[:room])
        self.lengths = Lengths(case, len(audio), self.lengths.progress, found.generated is not None)
        return found

    def _positions_dumped(self) -> int:
        gates = (gate for gate in self.reader.graph if gate.name in self.judged and gate.axis is Axis.POSITION)
        first = next((rows for gate in gates if (rows := self.reader.rows_if_sound(gate.name)) is not None), ())
        return len(first)

    def _through(self, label: str, gates: Sequence[Gate]) -> None:
        with shown(label, len(gates), "gates") as advance:
            for gate in gates:
                self.gates[gate.name] = self._measure_activation(gate)
                advance(1)

    def _measure_activation(self, gate: Gate) -> Measurement:
        subject = replace(self.scene.whole(gate.name), rows=slice(0, None))
        try:
            if gate.part in IN_ROPE_ORDER and gate.side not in self._ordered:
                self._settle_rope_order(subject)
            found = self.reader.rows(gate.name)
        except Unreadable as fault:
            return Measurement(GateResult(gate.name, Status.FAIL, str(fault), first_row=fault.first_row), subject)
        unaided = self.traces.stored[gate.name]
        in_step = self.recomputer.is_in_step(self.scene)
        full = len(unaided if in_step else self.recomputer.from_own_input(self.scene, subject))
        anchor, fit = None, self.lengths.fit(gate, len(found), full)
        if fit and fit.convention is Convention.FIRST_CHUNKS and self._is_pooled(subject, found, full):
            fit = None
        if fit:
            found = found[: full - fit.first]  # any others follow the last known token
            end = fit.first + len(found)
            subject = Subject((gate,), subject.stage, slice(fit.first, end), fit.first, end / gate.rows_per_token)
            anchor = Anchor(fit.first, len(found), whole=len(found) == full)
        elif self._can_go_on_from(gate, len(found), full):
            anchor = Anchor(0, len(found), whole=True)
        compared = found[:full]
        drift = _drift(compared, unaided[subject.since :])
        result = self.recomputer.judge_activation(self.scene, subject, found, unaided, drift)
        if result.error and drift:
            result = self._with_quantisation(
                replace(result, accumulated=drift), gate.name, subject.since, len(compared)
            )
        if anchor:
            self.anchors[gate.name] = anchor
            self.recomputer.note(subject, anchor, found, drift)
        absurd = _largest(found) > _ABSURD * _largest(unaided)
        return Measurement(result, subject, self._conventions(gate, fit), absurd)

    def _is_pooled(self, subject: Subject, found: Tensor, full: int) -> bool:
        """Two pooled chunks are as long as the first one alone."""
        if subject.gate.name not in (ENCODED, PROJECTED) or 2 * len(found) != full:
            return False
        as_first_chunks = _drift(found, self.recomputer.from_own_input(self.scene, subject))
        if not as_first_chunks or as_first_chunks.rel_l2 < _GROSS:
            return False
        replays = self.scene.replay(subject, [self.declared.with_forms(form).exact for form in POOLED_FORMS])
        errors = (distances.distance(found, rows).rel_l2 for rows in replays if rows.shape == found.shape)
        return any(error < as_first_chunks.rel_l2 / 2 for error in errors)

    def _settle_rope_order(self, subject: Subject) -> None:
        """By the first of a stack's q and k that shows it. They must all agree, or attention would be wrong."""
        gate, stack = subject.gate, subject.stage.stack
        if not (stack and stack.rope_theta):
            return
        paired = replace(self.reader, paired={**self.reader.paired, gate.side: stack.head_dim})
        wanted = self.recomputer.from_own_input(self.scene, subject)
        in_halves, in_pairs = (_drift(reader.rows(gate.name), wanted) for reader in (self.reader, paired))
        assert in_halves and in_pairs
        if in_pairs.rel_l2 < _CLEARLY * in_halves.rel_l2:
            self.reader, self.scene = paired, replace(self.scene, reader=paired)
        elif in_halves.rel_l2 > _CLEARLY * in_pairs.rel_l2:
            return
        self._ordered.add(gate.side)

    def _conventions(self, gate: Gate, fit: Fit | None) -> tuple[Convention, ...]:
        shown = {
            Convention.MEL_BY_FRAME: gate.name == MEL and not self.reader.time_runs_across(gate.name),
            Convention.OWN_RESAMPLER: gate.name == MEL and bool(self.scene.case.original),
            Convention.ROPE_PAIRS: gate.part in IN_ROPE_ORDER and gate.side in self.reader.paired,
        }
        return tuple(filter(None, [*filter(shown.get, shown), fit.convention if fit else None]))

    def _can_go_on_from(self, gate: Gate, rows: int, full: int) -> bool:
        """Whether the later stages can run on a gate of this wrong length."""
        case = self.scene.case
        fewest_tokens = len(case.prompt) + 1 if case.hp.family.streams else 1
        is_an_input = gate.name != EMBEDDED and not gate.part  # the others must match the rows beside them
        return is_an_input and fewest_tokens * gate.rows_per_token <= rows <= _LONGEST * full

    def _with_quantisation(self, result: GateResult, name: str, first: int, count: int) -> GateResult:
        """Add what the file's types cost, which is shown and not judged."""
        if not self.traces.exact:
            return result
        unaided, exact = (trace[name][first : first + count] for trace in (self.traces.stored, self.traces.exact))
        logits = distances.agreement(unaided, exact) if name == ALL_LOGITS else None
        return replace(result, quantisation=distances.distance(unaided, exact), quantised_logits=logits)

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
        anchor = self.anchors.get(HIDDEN)
        isolated = anchor.first + anchor.count - len(case.prompt) if anchor else -1
        # The limit comes from the worst of all steps that are as isolated as this one.
        for alike in _split(sound, isolated):
            rows = [steps.index(gate.step or 0) for gate in alike]
            unaided = self.traces.stored[ALL_LOGITS][rows]
            at = self.recomputer.compare_logits(self.scene, logits_subject(case, alike), unaided)
            for part in _split(alike, found.sure_steps):
                subject = logits_subject(case, part)
                for gate in part:
                    n = alike.index(gate)
                    result = grade(self.scene, subject, gate, at.row(n), self.declared)
                    if result.error:
                        pair = at.found[n : n + 1], unaided[n : n + 1]
                        result = replace(result, accumulated=_drift(*pair), logits=distances.agreement(*pair))
                        result = self._with_quantisation(result, ALL_LOGITS, rows[n], 1)
                    self.gates[gate.name] = Measurement(result, subject)


def _largest(rows: Tensor) -> float:
    least, most = rows.aminmax()
    return float(max(-least, most))


def _drift(found: Tensor, unaided: Tensor) -> Distance | None:
    """The distance from the reference's own pass, over the rows that both have."""
    count = min(len(found), len(unaided))
    return distances.distance(found[:count], unaided[:count]) if count else None


def _split(gates: Sequence[Gate], step: float) -> list[list[Gate]]:
    """The gates up to this step, and those after it."""
    parts = ([gate for gate in gates if ((gate.step or 0) > step) == after] for after in (False, True))
    return [part for part in parts if part]
