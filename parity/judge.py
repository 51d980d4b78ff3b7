"""Judge one clip: measure every gate, look for causes, gather the evidence on the ids and the text, and decide."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from voxgate.engines.engine import Candidate
from voxgate.files.findings import Finding
from voxgate.model.gates import PROMPT, TEXT, TOKENS, Axis, Side, steps_of
from voxgate.parity import decide
from voxgate.parity.allowances import Allowances, allowed_gate
from voxgate.parity.explain import consequences, screening, skipped_blocks, taps
from voxgate.parity.explain.diagnosis import Hypotheses, diagnose
from voxgate.parity.explain.listing import Listing
from voxgate.parity.family_rules import Progress
from voxgate.parity.measure import Measured, blame, decoding
from voxgate.parity.measure.quantisation import with_changed_tokens
from voxgate.parity.measure.reach import reach, taken_as_given
from voxgate.parity.measure.sweep import measure
from voxgate.parity.measure.tolerances import Tolerances
from voxgate.parity.options import Options
from voxgate.parity.replay import Replayer, Unreadable
from voxgate.parity.result import ClipResult, Convention, Evidence, Fault, Screened
from voxgate.parity.selection import Selection
from voxgate.parity.symbols import prompt, text
from voxgate.parity.symbols.tokens import TokenJudge


@dataclass(frozen=True)
class Judge:
    options: Options
    candidate: Candidate
    replayer: Replayer  # with none of the port's gates in it yet
    selection: Selection
    judged: Collection[str]  # the gates that are selected and dumped
    findings: Sequence[Finding]  # where the file differs from the checkpoint
    tolerances: Tolerances | None
    other_delay_ms: int | None  # the port's own, at which it is judged, if that is not the one asked for

    def result(self, audio: str) -> ClipResult:
        measured, tokens = self._measure()
        tapped = taps.wrong_taps(measured, bool(tokens and tokens.as_declared.holds)) if self.options.naming else {}
        if not tapped:
            return self._result(audio, measured, tokens, {})
        judge = self._without(tapped)
        return judge._result(audio, *judge._measure(), tapped)

    def _without(self, gates: Collection[str]) -> "Judge":
        """As if the port had not dumped these."""
        dump = self.candidate.dump.without(gates)
        replayer = replace(self.replayer, reader=replace(self.replayer.reader, dump=dump))
        judged = [name for name in self.judged if name not in gates]
        return replace(self, candidate=replace(self.candidate, dump=dump), replayer=replayer, judged=judged)

    @property
    def _allowed(self) -> list[str]:
        return [name for name in self.judged if self.selection.allows(name)]

    def _evidence(
        self, measured: Measured, tokens: TokenJudge | None
    ) -> tuple[dict[str, Evidence], Hypotheses, dict[str, Screened]]:
        """On each judged gate, in execution order."""
        allow = Allowances(self.options.allow)
        diagnosed, shown = diagnose(measured, self.options.naming, allow.conventions)
        screens = self.options.screen and self._screening_bears_on_the_focus(measured, shown)
        gates, screened = screening.screen(measured, diagnosed, shown) if screens else (diagnosed, {})
        gates = gates | self._symbols(measured, diagnosed, shown, tokens)
        gates |= consequences.after_a_restart(gates)
        gates |= consequences.in_surplus_rows(measured, gates, allow.cover)
        if tensors := [name for name in self._allowed if name not in gates]:
            gates |= measure(self.replayer, tensors, Progress.ALL_TOKENS).gates
        gates |= {name: gates[name].allowed() for name in self._allowed}
        return {name: gates[name] for name in self.replayer.graph.names if name in gates}, shown, screened

    def _result(
        self, audio: str, measured: Measured, tokens: TokenJudge | None, tapped: Mapping[str, Evidence]
    ) -> ClipResult:
        graph, case, allow = self.replayer.graph, self.replayer.case, Allowances(self.options.allow)
        gates, shown, screened = self._evidence(measured, tokens)
        counted = decide.counted(gates, graph, allow)
        doubts = skipped_blocks.doubts(measured, shown, counted) if all(map(decide.passes, counted.values())) else {}
        counted |= decide.counted(doubts, graph, allow) | decide.counted(tapped, graph, allow)
        found = [fault for gate in (*gates.values(), *doubts.values()) for fault in gate.faults]
        listing = Listing(measured, gates, shown, self.findings)
        listed = [*listing.once_each(filterfalse(allow.cover, found)), *listing.once_each(filter(allow.cover, found))]
        listed += dict.fromkeys(fault for gate in tapped.values() for fault in gate.faults)

        delay, dumped = self._wrong_delay(), {*self.candidate.dump.names, *tapped}
        counted |= {fault.gate: Evidence.of(fault) for fault in delay}
        missing = list(self.selection.missing(counted, dumped, case.streamed))
        counted |= {fault.gate: Evidence.of(fault) for fault in missing}
        counted, past_bounds = self.tolerances.apply(counted) if self.tolerances else (counted, [])

        generated = None if measured.decoding.generated is None else len(measured.decoding.generated)
        expected = self.selection.expected(dumped, case.streamed, generated)
        names = [name for name in graph.names if name in counted or name in expected]
        clip = decide.clip_result(audio, names, counted, [*delay, *listed, *missing, *past_bounds], allow)
        conventions = ((name, one) for name, gate in gates.items() for one in gate.conventions)
        accepted = (*clip.accepted, *(Fault(name, one.value, (one.id,), blame=None) for name, one in conventions))
        accepted += tuple(allowed_gate(gates[name], audio) for name in self._allowed)
        clip = with_changed_tokens(clip, measured) if TOKENS in gates else clip
        clip = replace(clip, accepted=accepted, screened=screened, reference_reused=self.replayer.trace.reused)
        clip = replace(clip, audio_tokens=case.audio_tokens, streamed=case.streamed, generated=generated)
        clip = replace(clip, notes=tuple(gate.note for gate in gates.values() if gate.note))
        return replace(clip, reach=reach(measured), taken_as_given=taken_as_given(measured, self.judged))

    def _wrong_delay(self) -> list[Fault]:
        message = f"The prompt and the padding are those of --delay-ms {self.other_delay_ms}."
        return [Fault(PROMPT, f"{message} The other gates were judged at that.")] if self.other_delay_ms else []

    def _screening_bears_on_the_focus(self, measured: Measured, shown: Hypotheses) -> bool:
        screened = (gate.name for region in screening.screened(measured, shown) for gate in region.gates)
        return not self.selection.focus or any(name in self.selection.focus for name in screened)

    @property
    def _judges_tokens(self) -> bool:
        """The text can be no better than the tokens, and embedded tokens are judged like listed ones."""
        if TOKENS in self.candidate.dump:
            return TOKENS in self.judged
        return any(self.replayer.graph[name].side is Side.DECODER and name != PROMPT for name in self.judged)

    def _measure_as(self, progress: Progress, judged: Collection[str]) -> tuple[Measured, TokenJudge | None]:
        graph, allowed = self.replayer.graph, self._allowed
        # An allowed tensor takes the reference's place like one that was not selected.
        judged = [name for name in judged if name not in allowed or graph[name].axis is Axis.SYMBOL]
        measured = measure(self.replayer, judged, progress)
        if measured.decoding.on_few_branches and blame.wrong_logits(measured):  # another branch may explain them
            measured = measure(replace(self.replayer, shortcuts=False), judged, progress)
        known = measured.decoding.generated is not None and (self._judges_tokens or TOKENS in judged)
        return measured, TokenJudge(measured, self.candidate, steps_of(allowed)) if known else None

    def _measure(self) -> tuple[Measured, TokenJudge | None]:
        """A Realtime encoder may end where the tokens rightly do. If they turn out not to, measure again."""
        case = self.replayer.case
        expected, listed = case.audio_tokens - len(case.prompt), self.replayer.reader.ids_if_sound(TOKENS) or []
        if len(listed) >= expected:
            return self._measure_as(Progress.ALL_TOKENS, self.judged)
        measured, tokens = self._measure_as(Progress.STOPPED, self.judged)
        short = (name for name, gate in measured.gates.items() if Convention.AUDIO_ENDS_WITH_TOKENS in gate.conventions)
        if not (positions_heard := min((int(measured.region_of[name].until) for name in short), default=0)):
            return measured, tokens
        proof = tokens or self._measure_as(Progress.STOPPED, [*self.judged, TOKENS])[1]
        count = len(proof.tokens) if proof else 0
        if proof and proof.as_declared.ending.is_early and len(case.prompt) + count - 1 <= positions_heard:
            return measured, tokens
        return self._measure_as(Progress.ALL_TOKENS if count >= expected else Progress.UNPROVED, self.judged)

    def _symbols(
        self, measured: Measured, diagnosed: Mapping[str, Evidence], shown: Hypotheses, tokens: TokenJudge | None
    ) -> dict[str, Evidence]:
        case, reader, gates = self.replayer.case, self.replayer.reader, {}
        if PROMPT in self.judged:
            audio_rows = case.audio_tokens if measured.audio is None else len(measured.audio)
            gates[PROMPT] = prompt.prompt_evidence(case, reader, audio_rows)
        if tokens:
            gates[TOKENS] = tokens.evidence(diagnosed, shown)
        if tokens and tokens.as_declared.ending.fault:
            gates |= {name: diagnosed[name].following([TOKENS]) for name in blame.past_the_tokens(measured)}
        if tokens and TEXT in self.judged:
            gates[TEXT] = text.text_evidence(measured, self.candidate, tokens.tokens)
        elif TEXT in self.judged:
            gates[TEXT] = self._text_without_ids(measured, diagnosed, shown)
        source = measured.decoding.source or TOKENS
        if source in measured.gates and measured.gates[source].is_wrong:  # so the ids may have been misread
            gates |= {
                name: gate.following([source]) for name, gate in gates.items() if name != PROMPT and gate.is_wrong
            }
        if TOKENS in self.judged:
            try:
                decoding.dumped_tokens(case, reader)
            except Unreadable as fault:
                gates[TOKENS] = Evidence(TOKENS, str(fault)).with_unnamed_fault()
        return gates

    def _text_without_ids(self, measured: Measured, diagnosed: Mapping[str, Evidence], shown: Hypotheses) -> Evidence:
        gate = text.text_evidence_without_ids(measured, self.candidate, replace(shown.known, forms=()))
        wrong = [*blame.against_the_search(measured), *blame.wrong_logits(measured)]
        wrong = [name for name in wrong if diagnosed[name].is_wrong or measured.gates[name].is_absurd]
        return gate.following(wrong) if wrong and not gate.within_limits else gate
