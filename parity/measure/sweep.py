"""Measure the judged gates in execution order.

Each gate is read, placed among the reference's rows, and compared. It then takes the reference's place for the gates
that follow, so that error does not build up and one wrong block does not fail the next. Between the encoder and the
decoder, the port's prompt and tokens are settled, since the reference must be fed the same.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from voxgate.model.gates import EMBEDDED, ENCODED, HIDDEN, IN_ROPE_ORDER, MEL, PROJECTED, PROMPT, Axis, Gate, Side
from voxgate.model.hparams import CHUNK_SAMPLES, TOKEN_SAMPLES
from voxgate.parity import policy
from voxgate.parity.catalogue.resizing import POOLED_FORMS
from voxgate.parity.family_rules import Extent, Progress
from voxgate.parity.measure import decoding, distances, isolating
from voxgate.parity.measure.comparison import evidence_of
from voxgate.parity.measure.decoding import Decoding
from voxgate.parity.reference import ALL_LOGITS
from voxgate.parity.replay import Region, Replayer, Unreadable
from voxgate.parity.result import Convention, Distance, Evidence
from voxgate.support.terminal import progress as shown


@dataclass(frozen=True)
class Measured:
    replayer: Replayer
    gates: dict[str, Evidence]  # as measured, with no cause looked for yet
    region_of: dict[str, Region]
    decoding: Decoding = field(default_factory=lambda: Decoding([]))
    audio: Tensor | None = None  # the port's own rows where it dumped them
    prompt_unreadable: bool = False

    @property
    def regions(self) -> list[Region]:
        """In execution order."""
        return list({self.region_of[name].gate: self.region_of[name] for name in self.gates}.values())

    @cached_property
    def _positions(self) -> int:
        assert self.audio is not None
        return _audio_positions(self.replayer, self.audio)

    @property
    def expected_tokens(self) -> int | None:
        """How many the port must generate for its own audio, unless an EOS decides."""
        case = self.replayer.case
        return None if self.audio is None else case.rules.expected_tokens(case.prompt, self._positions)

    def holds(self, region: Region) -> bool:
        return all(self.gates[gate.name].within_limits for gate in region.gates)


def measure(replayer: Replayer, judged: Collection[str], progress: Progress) -> Measured:
    """The dumped gates that lead to the `judged` ones take the reference's place too, but are not compared."""
    return _Sweep(replayer.with_only([]), judged, progress).run()


class _Sweep:
    def __init__(self, replayer: Replayer, judged: Collection[str], progress: Progress) -> None:
        self.replayer, self.judged = replayer, judged
        self.extent = Extent(len(replayer.case.prompt), replayer.case.audio_tokens, progress)
        self.gates: dict[str, Evidence] = {}
        self.region_of: dict[str, Region] = {}
        self._ordered: set[Side] = set()  # those whose RoPE order is settled

    def run(self) -> Measured:
        graph, dump = self.replayer.graph, self.replayer.reader.dump
        wanted = graph.with_ancestors(self.judged) - {PROMPT}
        taken = [gate for gate in graph if gate.name in wanted and (gate.name in dump or gate.name in self.judged)]
        self._through("Judging the encoder", [gate for gate in taken if gate.side is Side.ENCODER])
        if not any(gate.side is Side.DECODER for gate in taken):
            return Measured(self.replayer, self.gates, self.region_of)
        audio = self.replayer.exact_value(PROJECTED)
        by_position = [gate for gate in taken if gate.axis is Axis.POSITION]
        found = self._feed_the_decoder(audio, by_position)
        stepped = [gate for gate in graph if gate.step is not None and gate.name in dump]
        stepped *= any(gate.name in self.judged for gate in stepped)  # each step's limit depends on the others' noise
        steps = sorted({gate.step or 0 for gate in stepped} & set(range(len(self.replayer.tokens) + 1)))
        for trace in filter(None, (self.replayer.trace, self.replayer.checkpoint_trace)):
            trace.decode(list(self.replayer.tokens), steps)
        self._through("Judging the decoder", by_position)
        self._measure_logits(stepped, steps, found)
        gates = {name: self.gates[name] for name in graph.names if name in self.gates and name in self.judged}
        unreadable = PROMPT in self.judged and self.replayer.reader.ids_if_sound(PROMPT) is None
        return Measured(self.replayer, gates, self.region_of, found, audio, unreadable)

    def _feed_the_decoder(self, audio: Tensor, by_position: Sequence[Gate]) -> Decoding:
        """Settle the port's prompt and tokens."""
        reader = self.replayer.reader
        prompt = decoding.own_prompt(self.replayer.case, reader, len(audio))
        replayer = replace(self.replayer, case=replace(self.replayer.case, prompt=prompt))
        dumped = (len(rows) for gate in by_position if (rows := reader.rows_if_sound(gate.name)) is not None)
        found = decoding.listed_tokens(replayer.case, reader, audio)
        found = found or decoding.guessed_tokens(replayer, audio, positions=next(dumped, 0))
        room = replayer.case.rules.positions(_audio_positions(replayer, audio)) - len(prompt)
        self.replayer = replace(replayer, tokens=found.fed[:room])
        self.extent = Extent(len(prompt), len(audio), self.extent.progress, found.generated is not None)
        return found

    def _through(self, label: str, gates: Sequence[Gate]) -> None:
        with shown(label, len(gates), "gates") as advance:
            for gate in gates:
                evidence, region = self._measure_activation(gate)
                if gate.name in self.judged:
                    self.gates[gate.name], self.region_of[gate.name] = evidence, region
                advance(1)

    def _measure_activation(self, gate: Gate) -> tuple[Evidence, Region]:
        region = self.replayer.whole(gate.name)
        try:
            if gate.part in IN_ROPE_ORDER and gate.side not in self._ordered:
                self._settle_rope_order(region)
            found = self.replayer.reader.rows(gate.name)
        except Unreadable as fault:
            return Evidence(gate.name, str(fault), first_row=fault.first_row), region
        replayer, reference_output = self.replayer, self.replayer.trace[gate.name]
        full = len(reference_output if replayer.is_in_step else replayer.exact_output(region))
        length = replayer.case.rules.length(gate, len(found), full, self.extent)
        if length is None or (Convention.FIRST_CHUNKS in length and self._is_pooled(region, found, full)):
            region, length = replace(region, count=len(found)), ()
        else:
            first = self.extent.prompt - 1 if Convention.LOGIT_ROWS_ONLY in length else 0
            found = found[: full - first]  # any others follow the last known token
            until = (first + len(found)) / gate.rows_per_token
            region = Region((gate,), region.stage, first, len(found), False, len(found) == full, first, until)
        drift = _drift(found[:full], reference_output[region.since :])
        evidence = Evidence(gate.name)
        if gate.name in self.judged:
            evidence = isolating.measure_activation(replayer, region, found, reference_output, drift)
        if evidence.error and drift:
            rows = slice(region.since, region.since + len(found[:full]))
            evidence = self._with_quantisation(replace(evidence, accumulated=drift), gate.name, rows)
        if not region.has_wrong_length or self._can_go_on_from(gate, len(found), full):
            self.replayer = replayer.with_gate(region, found, has_drifted=not isolating.agrees(drift))
        conventions = (*self._conventions(gate), *length)
        return replace(evidence, conventions=conventions, is_absurd=is_absurd(found, reference_output)), region

    def _is_pooled(self, region: Region, found: Tensor, full: int) -> bool:
        """Two pooled chunks are as long as the first one alone."""
        if region.gate.name not in (ENCODED, PROJECTED) or 2 * len(found) != full:
            return False
        as_first_chunks = _drift(found, self.replayer.exact_output(region))
        if not as_first_chunks or as_first_chunks.rel_l2 < policy.GROSS_ERROR:
            return False
        replays = self.replayer.replay(region, [self.replayer.declared.with_forms(form).exact for form in POOLED_FORMS])
        errors = (distances.distance(found, rows).rel_l2 for rows in replays if rows.shape == found.shape)
        return any(error < as_first_chunks.rel_l2 / 2 for error in errors)

    def _settle_rope_order(self, region: Region) -> None:
        """By the first of a stack's q and k that shows it. They must all agree, or attention would be wrong."""
        gate, stack, reader = region.gate, region.stage.stack, self.replayer.reader
        if not (stack and stack.rope_theta):
            return
        paired = replace(reader, paired={**reader.paired, gate.side: stack.head_dim})
        wanted = self.replayer.exact_output(region)
        in_halves, in_pairs = (_drift(one.rows(gate.name), wanted) for one in (reader, paired))
        assert in_halves and in_pairs
        if (is_paired := is_in_pairs(in_halves.rel_l2, in_pairs.rel_l2)) is not None:
            self.replayer = replace(self.replayer, reader=paired if is_paired else reader)
            self._ordered.add(gate.side)

    def _conventions(self, gate: Gate) -> list[Convention]:
        reader, declared = self.replayer.reader, self.replayer.declared.conventions
        shows = {
            Convention.MEL_BY_FRAME: gate.name == MEL and not reader.time_runs_across(gate.name),
            Convention.OWN_RESAMPLER: gate.name == MEL and Convention.OWN_RESAMPLER in declared,
            Convention.ROPE_PAIRS: gate.part in IN_ROPE_ORDER and gate.side in reader.paired,
        }
        return list(filter(shows.get, shows))

    def _can_go_on_from(self, gate: Gate, rows: int, full: int) -> bool:
        """Whether the later stages can run on a gate of this wrong length."""
        case = self.replayer.case
        is_an_input = gate.name != EMBEDDED and not gate.part  # the others must match the rows beside them
        fewest = case.rules.fewest_audio_rows(case.prompt) * gate.rows_per_token
        return is_an_input and fewest <= rows <= longest(full, gate.rows_per_token)

    def _with_quantisation(self, evidence: Evidence, name: str, rows: slice) -> Evidence:
        """Add what the file's types cost, which is shown and not judged."""
        if not self.replayer.checkpoint_trace:
            return evidence
        rounded, exact = self.replayer.trace[name][rows], self.replayer.checkpoint_trace[name][rows]
        if name != ALL_LOGITS:
            return replace(evidence, quantisation=distances.distance(rounded, exact))
        cost, logits = distances.between_logits(rounded, exact), distances.agreement(rounded, exact)
        return replace(evidence, quantisation=cost, quantised_logits=logits)

    def _measure_logits(self, gates: list[Gate], steps: list[int], found: Decoding) -> None:
        replayer, case, sound = self.replayer, self.replayer.case, []
        for gate in gates:
            try:
                replayer.reader.rows(gate.name)
                if gate.step not in steps:
                    raise Unreadable(
                        f"It is for step {gate.step}, but the port generated only {len(found.fed)} tokens."
                    )
                sound.append(gate)
            except Unreadable as fault:
                self.gates[gate.name] = Evidence(gate.name, str(fault))
                self.region_of[gate.name] = Region.of_logits(case, [gate])
        hidden = replayer.port_gates.get(HIDDEN)
        last_isolated = hidden.first + hidden.count - len(case.prompt) if hidden else -1
        # A step's limit is at least that of the typical step that is as isolated.
        for alike in _split(sound, last_isolated):
            rows = [steps.index(gate.step or 0) for gate in alike]
            reference_output = replayer.trace[ALL_LOGITS][rows]
            at = isolating.compare_logits(replayer, Region.of_logits(case, alike), reference_output)
            for part in _split([gate for gate in alike if gate.name in self.judged], found.sure_steps):
                region = Region.of_logits(case, part)
                for n, gate in ((alike.index(gate), gate) for gate in part):
                    evidence = evidence_of(replayer, region, gate, at.row(n), replayer.declared)
                    if evidence.error:
                        pair = replayer.reader.rows(gate.name), reference_output[n : n + 1]
                        drift = distances.between_logits(*pair)
                        evidence = replace(evidence, accumulated=drift, logits=distances.agreement(*pair))
                        evidence = self._with_quantisation(evidence, ALL_LOGITS, slice(rows[n], rows[n] + 1))
                    self.gates[gate.name], self.region_of[gate.name] = evidence, region


def longest(right: int, rows_per_token: int) -> int:
    """However short a clip is, a port may fill it up to a chunk."""
    return policy.LONGEST * max(right, rows_per_token * CHUNK_SAMPLES // TOKEN_SAMPLES)


def is_in_pairs(error_in_halves: float, error_in_pairs: float) -> bool | None:
    """None if these errors do not show the order of q or k."""
    if error_in_pairs < policy.CLEARLY_CLOSER * error_in_halves:
        return True
    return False if error_in_halves <= policy.CLEARLY_CLOSER * error_in_pairs else None


def is_absurd(found: Tensor, reference_output: Tensor) -> bool:
    ports, references = (float(max(map(abs, rows.aminmax()))) for rows in (found, reference_output))
    return ports > policy.ABSURD * references


def _audio_positions(replayer: Replayer, audio: Tensor) -> int:
    """A gate with audio in it fails if it runs past the audio. The tokens are then counted by its rows."""
    with_audio = (gate.name for gate in replayer.graph if gate.axis is Axis.POSITION and gate.name != EMBEDDED)
    dumped = map(replayer.reader.rows_if_sound, with_audio)
    rows = next((len(rows) for rows in dumped if rows is not None), 0)
    return rows if len(audio) < rows <= longest(len(audio), 1) else len(audio)


def _drift(found: Tensor, reference_output: Tensor) -> Distance | None:
    """The distance over the rows that both have."""
    count = min(len(found), len(reference_output))
    return distances.distance(found[:count], reference_output[:count]) if count else None


def _split(gates: Sequence[Gate], step: float) -> list[list[Gate]]:
    """The gates up to this step, and those after it."""
    parts = ([gate for gate in gates if ((gate.step or 0) > step) == after] for after in (False, True))
    return [part for part in parts if part]
