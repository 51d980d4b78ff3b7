"""The third step: a cause for each wrong gate, in execution order, with what earlier gates showed taken as known."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from voxgate.model.gates import Axis, Side
from voxgate.parity.catalogue.symptoms import COARSER
from voxgate.parity.explain import hints
from voxgate.parity.explain.naming import Cause, Explainer, Explanation
from voxgate.parity.measure import blame
from voxgate.parity.measure.blame import Outcome
from voxgate.parity.measure.choices import weigh
from voxgate.parity.measure.comparison import grade_all
from voxgate.parity.measure.head import could_come_from_the_head
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.reference.model import IDS
from voxgate.parity.replay.forms import Form, KnownFault
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Comparison, Subject
from voxgate.parity.result import Fault, GateResult, Status

_SEARCHES_IN_VAIN = 3  # in one stack, after which its other blocks are only replayed with the faults already named


@dataclass(frozen=True)
class Diagnosis:
    outcomes: dict[str, Outcome]
    explained: dict[str, Assumptions]  # under which each gate holds, if any do
    known: Assumptions  # all that the port was shown to do, with each fault wherever it could be
    where_seen: Assumptions  # the same, with each only in the stages that showed it


def named(result: GateResult, cause: Cause) -> Fault:
    remedy = " Or: ".join(fault.remedy for fault in cause.suspects)
    first_row = result.first_row if cause.first_row is None else cause.first_row
    ids = tuple(fault.id for fault in cause.suspects)
    return Fault(result.name, result.message, ids, remedy, first_row, cause.form.value, cause.weights)


def diagnose(measured: Measured, declared: Assumptions) -> Diagnosis:
    return _Rounds(measured, declared).run()


class _Rounds:
    def __init__(self, measured: Measured, declared: Assumptions) -> None:
        self.measured, self.scene, self.declared, self.known = measured, measured.scene, declared, declared
        self.outcomes = {name: Outcome(found.result) for name, found in measured.gates.items()}
        self.explained: dict[str, Assumptions] = {}
        self.causes: dict[Form, Cause] = {}
        self.seen_in: dict[Form, frozenset[str]] = {}  # the stages in which each was proved
        self.unproved: dict[KnownFault, GateResult] = {}  # the first gate that each explained in part
        self.searched_in_vain: Counter[Side] = Counter()

    def run(self) -> Diagnosis:
        for subject in self.measured.subjects:
            if self.measured.holds(subject):
                self.explained |= {gate.name: self.declared for gate in subject.gates}
            else:
                self.outcomes |= {outcome.result.name: outcome for outcome in self._outcomes(subject)}
        where_seen = replace(self.known, forms=self._forms_where_seen())
        return Diagnosis(self.outcomes, self.explained, self.known, where_seen)

    def _forms_where_seen(self) -> tuple[Form, ...]:
        return tuple(replace(form, only=self.seen_in[form]) for form in self.known.forms)

    def _outcomes(self, subject: Subject) -> Iterator[Outcome]:
        results = [self.measured.gates[gate.name].result for gate in subject.gates]
        wrong = [result for result in results if result.wrong]
        if spoilers := blame.spoilers(self.measured, subject, self.explained):
            yield from (blame.inheriting(result, spoilers) for result in wrong)
        elif not all(result.error for result in results):
            yield from map(blame.failing, wrong)
        else:
            yield from self._searched(subject, results, wrong)

    def _searched(self, subject: Subject, results: list[GateResult], wrong: list[GateResult]) -> Iterator[Outcome]:
        error = max(result.error.rel_l2 for result in wrong if result.error)
        holding = (other for other in self.measured.subjects if self.measured.holds(other))
        beside = [other for other in holding if other.gate.is_activation and other.stage.host == subject.stage.host]
        explainer = Explainer(self.scene, subject, error, beside)
        explanation = self._explain(explainer, subject)
        if explanation.proved:
            yield from self._of_explained(subject, results, explanation, explainer.compare(explanation.assumed))
            return
        for form in explanation.assumed.forms:
            self.unproved.setdefault(form.fault, wrong[0])
        yield from (self._of_unexplained(subject, result) for result in wrong)

    def _starts(self, subject: Subject) -> list[Assumptions]:
        """With none of the faults named so far, with each wherever it could be, and with each only where it was."""
        stages, plain = self.scene.segment(subject).stages, replace(self.known, forms=())
        where_seen = self._forms_where_seen()
        self.causes |= {local: self.causes[form] for local, form in zip(where_seen, self.known.forms, strict=True)}
        starts = [plain]
        held = [stage for stage in stages if self.explained.get(stage.gate) == self.declared]
        is_local = any(form.reaches(self.scene.case, stage) for form in self.known.forms for stage in held)
        for forms in (where_seen, self.known.forms) if is_local else (self.known.forms, where_seen):
            reaching = [form for form in forms if any(form.reaches(self.scene.case, stage) for stage in stages)]
            starts.append(plain.with_forms(*reaching))
        return list(dict.fromkeys(starts))

    def _explain(self, explainer: Explainer, subject: Subject) -> Explanation:
        starts = self._starts(subject)
        if explanation := explainer.by_known([start for start in starts if start != self.declared]):
            return explanation
        if (subject.gate.step or 0) > self.measured.decoding.sure_steps:  # no replay on guessed tokens proves a fault
            return explainer.by_convention(starts[0])
        blocks = self.scene.segment(subject).blocks
        # A search costs some forty replays of the segment, and a fault that no entry covers defeats it in every block.
        if blocks and self.searched_in_vain[blocks[-1].side] >= (_SEARCHES_IN_VAIN if len(blocks) == 1 else 1):
            return Explanation(self.declared, proved=False)
        # After a wrong block that the wider search did not explain, the next is most likely wrong in the same way.
        explanation = explainer.afresh(starts, widely=not (blocks and self._follows_a_riddle(subject)))
        if blocks and not explanation.proved:
            self.searched_in_vain[blocks[-1].side] += 1
        return explanation

    def _follows_a_riddle(self, subject: Subject) -> bool:
        origins = [self.measured.gates.get(name) for name in self.scene.segment(subject).origin]
        blocks = [found.subject.gate.name for found in origins if found and found.subject.stage.stack]
        return not subject.gate.part and any(name not in self.explained for name in blocks)

    def _learn(self, subject: Subject, explanation: Explanation) -> None:
        assumed, stages = explanation.assumed, self.scene.segment(subject).hosts
        for cause in explanation.causes:
            self.causes.setdefault(cause.form, cause)
        for replayed in assumed.forms:
            form = self.causes[replayed].form
            self.seen_in[form] = self.seen_in.get(form, frozenset()) | (stages & (replayed.only or stages))
        self.known = replace(assumed, forms=tuple(self.seen_in))
        self.explained |= {gate.name: assumed for gate in subject.gates}

    def _of_explained(
        self, subject: Subject, results: list[GateResult], explanation: Explanation, at: Comparison
    ) -> Iterator[Outcome]:
        assumed, segment = explanation.assumed, self.scene.segment(subject)
        conventions = tuple(sorted(assumed.conventions - self.known.conventions, key=lambda one: one.id))
        coarser = any(
            assumed.arithmetic[stage.side] != self.declared.arithmetic[stage.side] for stage in segment.stages
        )
        is_news = bool(explanation.causes) or assumed.arithmetic != self.known.arithmetic
        self._learn(subject, explanation)
        replayed = grade_all(self.scene, subject, at, assumed)
        for result, again in zip(results, replayed, strict=True):
            if not result.wrong:
                continue
            again = replace(again, accumulated=result.accumulated, logits=result.logits)
            again = replace(again, quantisation=result.quantisation, quantised_logits=result.quantised_logits)
            faults = [named(self.unproved.get(form.fault, result), self.causes[form]) for form in assumed.forms]
            faults += [Fault(result.name, result.message, (COARSER.id,), COARSER.remedy)] * coarser
            if not faults:
                yield Outcome(again, conventions=conventions)
            elif not is_news and (ancestors := blame.carried_through(self.measured, subject)):
                yield replace(blame.inheriting(result, ancestors, again), faults=tuple(faults), conventions=conventions)
            else:
                yield Outcome(result, tuple(faults), (), again, conventions)

    def _of_unexplained(self, subject: Subject, result: GateResult) -> Outcome:
        gate = self.scene.reader.graph[result.name]
        if self._may_be_another_branch(subject, result):
            message = (
                "It does not fit the tokens that were guessed, and the port may have chosen others: dump `tokens`."
            )
            return Outcome(GateResult(result.name, Status.UNDECIDED, message))
        hint = hints.for_unexplained(self.measured, subject, gate)
        return blame.failing(replace(result, message=f"{result.message} {hint}".strip()))

    def _may_be_another_branch(self, subject: Subject, result: GateResult) -> bool:
        """Whether the gate may follow from other tokens than those that were guessed."""
        case, decoding, gate = self.scene.case, self.measured.decoding, self.scene.reader.graph[result.name]
        if gate.axis is Axis.POSITION and not subject.misfit:
            guessed = (result.first_row or 0) >= len(case.prompt) + decoding.sure_steps
            return guessed and IDS in self.scene.segment(subject).origin
        if gate.step is None or gate.step <= decoding.sure_steps:
            return False
        choices = weigh(case, self.declared, self.measured.recomputer.hidden(self.scene), decoding.fed[: gate.step])
        if decoding.closest_dropped[gate.step] > max(choice.allowed for choice in choices):
            return False
        at = self.scene.compare(subject, self.declared).row(subject.gates.index(gate))
        return could_come_from_the_head(case, at, at.limits)
