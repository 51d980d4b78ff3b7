"""Judge one clip, gate by gate."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import takewhile

from torch import Tensor

from voxgate.model.gates import MEL, PROMPT, TEXT, TOKENS, step_of
from voxgate.parity.faults.diagnosis import Comparison, Diagnosis
from voxgate.parity.judging import decoding, distances
from voxgate.parity.judging.decoding import Path
from voxgate.parity.judging.distances import MARGIN, TENSOR_FLOOR, Limits
from voxgate.parity.judging.reader import Candidate, Reader, Unreadable
from voxgate.parity.judging.walk import Choices, Value, Walk
from voxgate.parity.reference.model import ALL_LOGITS, AUDIO, HIDDEN, IDS, SAMPLES
from voxgate.parity.reference.trace import Trace
from voxgate.parity.reference.weights import EMBEDDING
from voxgate.parity.report.result import GateResult, Screened, Status


class Judge:
    """`trace` is the reference on the candidate's weights, and `exact` on the checkpoint's if those differ."""

    def __init__(
        self, candidate: Candidate, reader: Reader, arithmetic: str, screen: bool, trace: Trace, exact: Trace | None
    ) -> None:
        self.candidate, self.reader, self.screen, self.trace, self.exact = candidate, reader, screen, trace, exact
        self.case = reader.case
        self.walk, self.diagnosis = Walk(self.case, arithmetic), Diagnosis(self.case, arithmetic)
        self.results: dict[str, GateResult] = {}
        self.screened: dict[str, Screened] = {}
        self.notes: list[str] = []
        self._uncompared: str | None = None  # a gate that could not be read, so that the next has the wrong input

    def run(self) -> None:
        judged, stages = self.reader.judged, self.case.reference.encoder_stages(self.case)
        if PROMPT in judged:
            self._record(PROMPT, partial(decoding.judge_prompt, self.reader))
        if decodes := any(gate.startswith(("dec", "stream")) or gate in (TOKENS, TEXT) for gate in judged):
            needed = len(stages)
        else:
            needed = max((n + 1 for n, stage in enumerate(stages) if stage.gate in judged), default=0)
        self._judge_all(self.walk.through("Judging the encoder", stages[:needed]))
        if decodes:
            self._decode()
        self.screened, present = self.diagnosis.screened()
        for gate, causes in present.items():
            message = "Within its limits, but its error holds the signature of a known fault."
            self.results[gate] = replace(self.results[gate], status=Status.FAIL, message=message, causes=causes)

    @property
    def _failed(self) -> bool:
        return any(result.wrong for result in self.results.values())

    def _judge_all(self, gates: Iterable[str]) -> None:
        for gate in gates:
            if gate in self.reader.judged:
                self._record(gate, partial(self._judge_activation, gate))

    def _record(self, gate: str, judge: Callable[[], GateResult]) -> None:
        try:
            result = judge()
        except Unreadable as fault:
            result = GateResult(gate, Status.FAIL, str(fault), causes=[] if self._failed else fault.causes)
        if result.wrong and self._uncompared:
            message = f"Follows from {self._uncompared}. {result.message}"
            result = replace(result, status=Status.INHERITED, message=message)
        if result.wrong and not result.error:
            self._uncompared = self._uncompared or gate
        elif result.error and gate != "dec.token_emb":
            self._uncompared = None
        self.results[gate] = result

    def _judge_activation(self, gate: str) -> GateResult:
        value, dumped = self.walk.values[gate], self.reader.rows(gate)
        count = min(len(dumped), len(value.clean))
        if count < len(dumped):
            self.notes.append(f"Only the first {count} positions of dec.* were compared: dump `tokens` for all.")
        elif count < len(value.clean) and not gate.startswith("dec"):
            self.notes.append("Some encoder gates hold only the first chunks, and were compared on those.")
        imitations = [rows[:count] for rows in value.imitations]
        at = Comparison(gate, dumped[:count], value.clean[:count], imitations, value.segment)
        limits, storage = Limits.derive(at.clean, at.imitations), self.case.reference.weights.storage
        if gate == "dec.token_emb" and not limits.noise and not (storage and "Q" in storage.type_of(EMBEDDING)):
            limits = Limits(0, 0, 0, 0)
        result = self._compare(at, limits, lambda trace: trace[gate][:count])
        self.walk.anchor(gate, at.found)
        return result

    def _origin(self, at: Comparison, limits: Limits) -> str:
        if not limits.tensor:
            return "exact: a lookup"
        starts = ["the audio" if name == SAMPLES else name for name in at.segment.origin if name != IDS]
        imitated = f"{MARGIN} times the error of imitated {self.walk.arithmetic} rounding ({limits.noise:.1e})"
        basis = "the float32 floor" if limits.tensor == TENSOR_FLOOR else imitated
        return f"{basis}; recomputed from {' and '.join(starts) or 'the ids'}"

    def _compare(self, at: Comparison, limits: Limits, rows_of: Callable[[Trace], Tensor]) -> GateResult:
        error, unaided, step = distances.error(at.found, at.clean), rows_of(self.trace), step_of(at.gate)
        result = GateResult(at.gate, Status.PASS, "", error, limits.tensor, limits.row, self._origin(at, limits))
        result.accumulated, result.rows = distances.error(at.found, unaided), len(at.found)
        result.logits = None if step is None else distances.agreement(at.found, unaided)
        if self.exact:
            result.quantisation = distances.error(unaided, exact := rows_of(self.exact))
            result.quantised_logits = None if step is None else distances.agreement(unaided, exact)
        if not limits.allow(error):
            result.status = Status.FAIL
            result.first_row, where = distances.whereabouts(at.found, at.clean, limits)
            result.message = f"{limits.breach(error)} {where}"
            if not self._failed:
                self._explain(at, limits, result)
        elif self._failed:
            if not limits.allow(result.accumulated) and result.accumulated.rel_l2 > MARGIN * self._usual_drift():
                result.status, result.message = Status.INHERITED, "Right for its input, which is wrong."
        elif self.screen and not step and self.diagnosis.screen(at):
            result.heat_map = distances.heat_map(at.found, at.clean)  # in case the screen fails it
        return result

    def _usual_drift(self) -> float:
        """The accumulated error just before the first failure. It only tells `inherited` from `pass`."""
        sound = takewhile(lambda result: not result.wrong, self.results.values())
        return max((result.accumulated.rel_l2 for result in sound if result.accumulated), default=0)

    def _explain(self, at: Comparison, limits: Limits, result: GateResult) -> None:
        result.heat_map = distances.heat_map(at.found, at.clean)
        if explanation := self.diagnosis.explain(at):
            result.causes, result.first_row = explanation.causes, explanation.first_row
        elif limits.allow(distances.error(at.found.reshape(at.found.shape[::-1]).T, at.clean)):
            result.message = "Is transposed: its values are right, but they lie in the order [width, time]."
        elif at.gate == MEL and result.error and result.error.rel_l2 > 0.1:
            result.message += " It hardly resembles the mel of this clip: was the dump made from other audio?"
        elif SAMPLES in at.segment.origin and at.gate != MEL:
            result.message += f" Without {MEL}, a dump made from other audio looks like this too."
        elif step_of(at.gate):
            result.message += " The gates before it hold, so look at the decoding step: the KV cache and its positions."

    def _stepwise_choices(self, after_encoder: Walk, tokens: list[int]) -> Choices:
        """As a port makes them that decodes token by token, with no help from its dumped decoder gates."""
        walk = after_encoder.fork(replace(self.case, streamed=self.case.hp.family.streams))
        for _ in walk.decoder("Weighing near-ties", tokens):
            pass
        return walk.choices(tokens)

    def _find_path(self) -> Path:
        find = partial(decoding.find_path, self.reader, self.walk.values[AUDIO].clean)
        if (path := find(math.inf)).strays:  # a right port leaves the greedy path only at near-ties
            choices = self._stepwise_choices(self.walk, path.tokens)
            if any(choices.leads[step] > choices.allowed for step in path.strays):
                return find(choices.allowed)
        return path

    def _decode(self) -> None:
        judged, path, after_encoder = self.reader.judged, self._find_path(), self.walk.fork(self.case)
        stepped = {gate: step for gate in judged if (step := step_of(gate)) is not None}
        steps = sorted({step for step in stepped.values() if step <= len(path.tokens)})
        for trace in filter(None, (self.trace, self.exact)):
            trace.decode(self.case.prompt + path.tokens, steps)
        self._judge_all(self.walk.decoder("Judging the decoder", path.tokens))
        logits = self.walk.logits(steps) if steps else None
        for gate, step in stepped.items():
            self._record(gate, partial(self._judge_logits, gate, step, steps, logits, path))
        if TOKENS in judged or (path.whole and TOKENS not in self.reader.dump):
            self._record(TOKENS, partial(self._judge_tokens, path, after_encoder))
        if TEXT in judged:
            self._record(TEXT, partial(self._judge_text, path, after_encoder))

    def _judge_text(self, path: Path, after_encoder: Walk) -> GateResult:
        if path.whole:
            return decoding.judge_text(self.reader, path)
        choices_of = partial(self._stepwise_choices, after_encoder)
        result = decoding.judge_text_alone(self.reader, self.candidate, after_encoder.values[AUDIO].clean, choices_of)
        return replace(result, status=Status.INHERITED) if result.wrong and self._failed else result

    def _judge_tokens(self, path: Path, after_encoder: Walk) -> GateResult:
        judge = partial(decoding.judge_tokens, self.reader, self.candidate, path)
        result = judge(self.walk.choices(path.tokens))
        if result.wrong and self.candidate.dumps_a_second_pass and not self._failed:
            return judge(self._stepwise_choices(after_encoder, path.tokens))
        return result

    def _judge_logits(self, gate: str, step: int, steps: list[int], logits: Value | None, path: Path) -> GateResult:
        found = self.reader.rows(gate)
        if logits is None or step not in steps:
            raise Unreadable(f"Is for step {step}, but the port generated only {len(path.tokens)} tokens.")
        # The limit comes from the worst of all steps that are as isolated as this one.
        isolated = [len(self.case.prompt) + other <= self.walk.values[HIDDEN].anchored for other in steps]
        n = steps.index(step)
        alike = [m for m in range(len(steps)) if isolated[m] == isolated[n]]
        limits = Limits.derive(logits.clean[alike], [rows[alike] for rows in logits.imitations], each_row_alone=True)
        clean, *imitations = (rows[n : n + 1] for rows in (logits.clean, *logits.imitations))
        dropped = path.closest_dropped.get(step, math.inf)
        unmatched = dropped < math.inf and not limits.allow(distances.error(found, clean))
        if unmatched and dropped <= self.walk.choices(path.tokens).allowed:
            return GateResult(gate, Status.UNDECIDED, "Too many near-ties to follow without the port's ids.")
        at = Comparison(gate, found, clean, imitations, logits.segment, n)
        return self._compare(at, limits, lambda trace: trace[ALL_LOGITS][n : n + 1])
