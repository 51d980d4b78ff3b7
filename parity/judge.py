"""Judge one clip: measure every gate, attribute blame along the graph, and diagnose each fault."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from voxgate.engines.engine import Candidate
from voxgate.model.gates import PROMPT, TEXT, TOKENS, Side
from voxgate.parity.explain.diagnosis import Diagnosis, diagnose
from voxgate.parity.explain.screening import screen, screened
from voxgate.parity.family_rules import Progress
from voxgate.parity.measure import blame, decoding
from voxgate.parity.measure.blame import Outcome
from voxgate.parity.measure.isolating import Recomputer, Traces
from voxgate.parity.measure.sweep import Measured, measure
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.reader import Reader, Unreadable
from voxgate.parity.result import GateResult, Screened, Status
from voxgate.parity.symbols.prompt import judge_prompt
from voxgate.parity.symbols.text import judge_text, judge_text_alone
from voxgate.parity.symbols.tokens import TokenJudge


@dataclass(frozen=True)
class Judgement:
    measured: Measured
    diagnosis: Diagnosis
    outcomes: dict[str, Outcome]  # in execution order
    screened: dict[str, Screened]


@dataclass(frozen=True)
class Judge:
    candidate: Candidate
    reader: Reader
    judged: Collection[str]
    declared: Assumptions
    traces: Traces
    shortcuts: bool

    def run(self, screening: bool, focus: Collection[str] = ()) -> Judgement:
        measured, tokens = self._measure()
        diagnosis = diagnose(measured, self.declared)
        if focus:  # no other gate's result can change
            screening &= any(gate.name in focus for subject in screened(measured, diagnosis) for gate in subject.gates)
        found = screen(measured, diagnosis) if screening else None
        outcomes = {
            name: replace(outcome, conventions=(*measured.gates[name].conventions, *outcome.conventions))
            for name, outcome in (found.outcomes if found else diagnosis.outcomes).items()
        }
        outcomes |= self._symbols(measured, diagnosis, tokens)
        graph = self.reader.graph
        ordered = {name: outcomes[name] for name in graph.names if name in outcomes}
        return Judgement(measured, diagnosis, blame.mark_drifted(ordered, graph), found.verdicts if found else {})

    @property
    def _judges_tokens(self) -> bool:
        """The text can be no better than the tokens, and embedded tokens are judged like listed ones."""
        if TOKENS in self.reader.dump:
            return TOKENS in self.judged
        return any(self.reader.graph[name].side is Side.DECODER and name != PROMPT for name in self.judged)

    def _measure_as(self, progress: Progress, judged: Collection[str]) -> tuple[Measured, TokenJudge | None]:
        measured = measure(self.reader, judged, Recomputer(self.declared, self.traces, self.shortcuts), progress)
        if measured.decoding.hurried and blame.wrong_logits(measured):  # another branch may explain them
            measured = measure(self.reader, judged, Recomputer(self.declared, self.traces, shortcuts=False), progress)
        known = measured.decoding.generated is not None and (self._judges_tokens or TOKENS in judged)
        return measured, TokenJudge(measured, self.candidate, self.declared) if known else None

    def _measure(self) -> tuple[Measured, TokenJudge | None]:
        """A Realtime encoder may end where the tokens rightly do. If they turn out not to, measure again."""
        case = self.traces.stored.case
        owed, listed = case.audio_tokens - len(case.prompt), self.reader.ids_if_sound(TOKENS) or []
        if len(listed) >= owed:
            return self._measure_as(Progress.ALL_TOKENS, self.judged)
        measured, tokens = self._measure_as(Progress.STOPPED, self.judged)
        if not (short := _positions_heard(measured)):
            return measured, tokens
        evidence = tokens or self._measure_as(Progress.STOPPED, [*self.judged, TOKENS])[1]
        count = len(evidence.tokens) if evidence else 0
        if evidence and evidence.as_declared.ending.is_early and len(case.prompt) + count - 1 <= short:
            return measured, tokens
        return self._measure_as(Progress.ALL_TOKENS if count >= owed else Progress.UNPROVED, self.judged)

    def _symbols(self, measured: Measured, diagnosis: Diagnosis, tokens: TokenJudge | None) -> dict[str, Outcome]:
        case, outcomes = self.traces.stored.case, {}
        if PROMPT in self.judged:
            audio_rows = case.audio_tokens if measured.audio is None else len(measured.audio)
            outcomes[PROMPT] = judge_prompt(case, self.reader, audio_rows)
        if tokens:
            outcomes[TOKENS] = tokens.outcome(diagnosis)
        if tokens and TEXT in self.judged:
            outcomes[TEXT] = judge_text(measured, self.candidate, tokens.tokens)
        elif TEXT in self.judged:
            outcomes[TEXT] = self._text_alone(measured, diagnosis)
        source = measured.decoding.source or TOKENS
        if source in measured.gates and measured.gates[source].result.wrong:  # so the ids may have been misread
            wrong = [name for name in (TOKENS, TEXT) if name in outcomes and outcomes[name].result.wrong]
            outcomes |= {name: blame.inheriting(outcomes[name].result, [source]) for name in wrong}
        if TOKENS in self.judged:
            try:
                decoding.dumped_tokens(case, self.reader)
            except Unreadable as fault:
                outcomes[TOKENS] = blame.failing(GateResult(TOKENS, Status.FAIL, str(fault)))
        return outcomes

    def _text_alone(self, measured: Measured, diagnosis: Diagnosis) -> Outcome:
        outcome = judge_text_alone(measured, self.candidate, replace(diagnosis.known, forms=()))
        wrong = [*blame.against_the_search(measured), *blame.wrong_logits(measured)]
        wrong = [name for name in wrong if diagnosis.outcomes[name].result.wrong or measured.gates[name].absurd]
        if wrong and outcome.result.status is not Status.PASS:
            return blame.inheriting(outcome.result, wrong)
        return outcome


def _positions_heard(measured: Measured) -> int | None:
    """By the shortest of the encoder's gates that were taken to end with the tokens."""
    short = (found for found in measured.gates.values() if Convention.AUDIO_ENDS_WITH_TOKENS in found.conventions)
    return min((int(found.subject.until) for found in short), default=None)
