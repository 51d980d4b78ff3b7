"""Judge one clip: measure every gate, attribute blame along the graph, and diagnose each fault."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from voxgate.model.gates import HIDDEN, PROMPT, TEXT, TOKENS, Side
from voxgate.model.vocabulary import EOS
from voxgate.parity.engines.engine import Candidate
from voxgate.parity.faults.diagnosis import Diagnosis, diagnose
from voxgate.parity.faults.screening import screen
from voxgate.parity.judging import blame, decoding
from voxgate.parity.judging.assumptions import Assumptions
from voxgate.parity.judging.blame import Outcome
from voxgate.parity.judging.measuring import Measured, Traces, measure
from voxgate.parity.judging.prompt import judge_prompt
from voxgate.parity.judging.reader import Reader, Unreadable
from voxgate.parity.judging.text import judge_text, judge_text_alone
from voxgate.parity.judging.tokens import TokenJudge
from voxgate.parity.report.result import GateResult, Screened, Status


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

    def run(self, screening: bool) -> Judgement:
        measured, tokens = self._measure(self._generated())
        if tokens and tokens.as_declared.ending.status is Status.FAIL and _audio_ends_with_the_tokens(measured):
            measured, tokens = self._measure(None)  # no EOS stopped it, so its audio is too short
        diagnosis = diagnose(measured, self.declared)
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

    def _generated(self) -> int | None:
        """How many tokens the port gave, if its gates may be taken to end with them."""
        case = self.traces.stored.case
        if not (listed := decoding.listed_tokens(case, self.reader)) or listed.generated is None:
            return None
        tokens = listed.generated
        ends_rightly = tokens[-1:] == [EOS] or len(case.prompt) + len(tokens) >= case.audio_tokens
        return len(tokens) if ends_rightly or self._judges_tokens else None

    def _measure(self, generated: int | None) -> tuple[Measured, TokenJudge | None]:
        measured = measure(self.reader, self.judged, self.declared, self.traces, generated)
        known = self._judges_tokens and measured.decoding.generated is not None
        return measured, TokenJudge(measured, self.candidate, self.declared) if known else None

    def _symbols(self, measured: Measured, diagnosis: Diagnosis, tokens: TokenJudge | None) -> dict[str, Outcome]:
        case, outcomes = self.traces.stored.case, {}
        if PROMPT in self.judged:
            audio_rows = case.audio_tokens if measured.audio is None else len(measured.audio)
            outcomes[PROMPT] = judge_prompt(case, self.reader, audio_rows)
        if tokens:
            outcomes[TOKENS] = tokens.outcome(diagnosis)
        if TOKENS in self.judged:
            try:
                self.reader.ids(TOKENS)
            except Unreadable as fault:
                outcomes[TOKENS] = blame.failing(GateResult(TOKENS, Status.FAIL, str(fault)))
        if TEXT in self.judged and tokens:
            outcomes[TEXT] = judge_text(measured, self.candidate, tokens.tokens)
        elif TEXT in self.judged:
            outcomes[TEXT] = self._text_alone(measured, diagnosis)
        return outcomes

    def _text_alone(self, measured: Measured, diagnosis: Diagnosis) -> Outcome:
        outcome = judge_text_alone(measured, self.candidate, replace(diagnosis.known, forms=()))
        # The text is followed with a right decoder, from the port's own audio as far as it dumped that.
        followed = measured.scene.unaided(()).segment(measured.scene.whole(HIDDEN))
        wrong = [
            name
            for name, found in measured.gates.items()
            if found.absurd
            or (
                diagnosis.outcomes[name].result.wrong
                and (name in followed.names or found.subject.gate.side is Side.DECODER)
            )
        ]
        return (
            blame.inheriting(outcome.result, wrong) if wrong and outcome.result.status is not Status.PASS else outcome
        )


def _audio_ends_with_the_tokens(measured: Measured) -> bool:
    """Whether some Realtime encoder gate was taken to be short because the tokens are."""
    short = (name for name, anchor in measured.scene.anchors.items() if not anchor.whole)
    graph = measured.scene.reader.graph
    return measured.scene.case.hp.family.streams and any(graph[name].side is Side.ENCODER for name in short)
