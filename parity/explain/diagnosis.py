"""Find a cause for each wrong gate, in execution order.

What earlier gates have shown is taken as known, and is tried first. A fault that was proved in some blocks may be in
all of them or only in those, so both are tried. A gate whose input is unknown is blamed for nothing.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from voxgate.model.gates import Axis, Side
from voxgate.parity.catalogue.symptoms import COARSER
from voxgate.parity.explain import hints
from voxgate.parity.explain.naming import Cause, Explainer, Explanation
from voxgate.parity.measure import Comparison, Measured, blame, compare, token_choices
from voxgate.parity.measure.comparison import evidence_of
from voxgate.parity.measure.head import could_come_from_the_head
from voxgate.parity.reference import IDS
from voxgate.parity.replay import Form, Hypothesis, KnownFault, Region
from voxgate.parity.result import Convention, Evidence, Fault

_SEARCHES_IN_VAIN = 3  # in one stack, after which its other blocks are only replayed with the faults already named


@dataclass(frozen=True)
class Hypotheses:
    """What a port was shown to do."""

    by_gate: dict[str, Hypothesis]  # under which each gate holds, if any does
    known: Hypothesis  # all of it, with each fault wherever it could be
    where_seen: Hypothesis  # the same, with each fault only in the stages that showed it


def diagnose(
    measured: Measured, naming: bool, conventions: Collection[Convention]
) -> tuple[dict[str, Evidence], Hypotheses]:
    """`conventions` are those that the user has declared, and that need no proof."""
    return _Rounds(measured, naming, conventions).run()


class _Rounds:
    def __init__(self, measured: Measured, naming: bool, conventions: Collection[Convention]) -> None:
        self.measured, self.replayer, self.naming, self.conventions = measured, measured.replayer, naming, conventions
        self.declared = self.known = measured.replayer.declared
        self.explained: dict[str, Hypothesis] = {}
        self.causes: dict[Form, Cause] = {}
        self.seen_in: dict[Form, frozenset[str]] = {}  # the stages in which each was proved
        self.unproved: dict[KnownFault, Evidence] = {}  # the first gate that each explained in part
        self.searched_in_vain: Counter[Side] = Counter()

    def run(self) -> tuple[dict[str, Evidence], Hypotheses]:
        gates = dict(self.measured.gates)
        for region in self.measured.regions:
            if self.measured.holds(region):
                self.explained |= {gate.name: self.declared for gate in region.gates}
            else:
                gates |= {gate.name: gate for gate in self._diagnosed(region)}
        return gates, Hypotheses(self.explained, self.known, replace(self.known, forms=self._forms_where_seen()))

    def _forms_where_seen(self) -> tuple[Form, ...]:
        return tuple(replace(form, only=self.seen_in[form]) for form in self.known.forms)

    def _diagnosed(self, region: Region) -> Iterator[Evidence]:
        gates = [self.measured.gates[gate.name] for gate in region.gates]
        wrong = [gate for gate in gates if gate.is_wrong]
        if wrong_inputs := blame.wrong_inputs(self.measured, region, self.explained):
            return (gate.following(wrong_inputs) for gate in wrong)
        if not all(gate.error for gate in gates):
            return map(Evidence.with_unnamed_fault, wrong)
        explainer = Explainer(self.measured, region, self.conventions)
        explanation = self._explain(explainer, region)
        if explanation.proved:
            return self._of_explained(region, explanation, explainer.compare(explanation.hypothesis))
        for form in explanation.hypothesis.forms:
            self.unproved.setdefault(form.fault, wrong[0])
        is_first = all(name in self.explained for name in takewhile(region.gate.name.__ne__, self.measured.gates))
        unproved = explainer.unproved_convention(self.known) if is_first else None
        return (self._of_unexplained(region, gate, unproved) for gate in wrong)

    def _starts(self, region: Region) -> list[Hypothesis]:
        """With none of the faults named so far, with each wherever it could be, and with each only where it was."""
        case, stages, plain = self.replayer.case, self.replayer.segment(region).stages, replace(self.known, forms=())
        where_seen = self._forms_where_seen()
        self.causes |= {local: self.causes[form] for local, form in zip(where_seen, self.known.forms, strict=True)}
        starts = [plain]
        held = [stage for stage in stages if self.explained.get(stage.gate) == self.declared]
        is_local = any(form.reaches(case, stage) for form in self.known.forms for stage in held)
        for forms in (where_seen, self.known.forms) if is_local else (self.known.forms, where_seen):
            starts.append(plain.with_forms(*(form for form in forms if any(form.reaches(case, s) for s in stages))))
        return list(dict.fromkeys(starts))

    def _explain(self, explainer: Explainer, region: Region) -> Explanation:
        starts = self._starts(region)
        if explanation := explainer.by_known([start for start in starts if start != self.declared]):
            return explanation
        if (region.gate.step or 0) > self.measured.decoding.sure_steps:  # no replay on guessed tokens proves a fault
            return explainer.by_convention(starts[0])
        # A fault that fits under a convention's wider limits must still be looked for, or it would pass.
        if not (self.naming or explainer.by_convention(starts[0]).proved):
            return Explanation(self.declared, proved=False)
        blocks = self.replayer.segment(region).blocks
        # A search costs some forty replays of the segment, and a fault that no entry covers defeats it in every block.
        if blocks and self.searched_in_vain[blocks[-1].side] >= (_SEARCHES_IN_VAIN if len(blocks) == 1 else 1):
            return Explanation(self.declared, proved=False)
        explanation = explainer.afresh(starts, widely=not (blocks and self._follows_unexplained_block(region)))
        if blocks and not explanation.proved:
            self.searched_in_vain[blocks[-1].side] += 1
        return explanation

    def _follows_unexplained_block(self, region: Region) -> bool:
        """If so, it is most likely wrong in the same way, which the wider search did not find."""
        origins = [self.measured.region_of.get(name) for name in self.replayer.segment(region).origin]
        blocks = [origin.gate.name for origin in origins if origin and origin.stage.stack]
        return not region.gate.part and any(name not in self.explained for name in blocks)

    def _learn(self, region: Region, explanation: Explanation) -> None:
        hypothesis, stages = explanation.hypothesis, self.replayer.segment(region).hosts
        for cause in explanation.causes:
            self.causes.setdefault(cause.form, cause)
        for replayed in hypothesis.forms:
            form = self.causes[replayed].form
            self.seen_in[form] = self.seen_in.get(form, frozenset()) | (stages & (replayed.only or stages))
        self.known = replace(hypothesis, forms=tuple(self.seen_in))
        self.explained |= {gate.name: hypothesis for gate in region.gates}

    def _of_explained(self, region: Region, explanation: Explanation, at: Comparison) -> Iterator[Evidence]:
        hypothesis, sides = explanation.hypothesis, {stage.side for stage in self.replayer.segment(region).stages}
        conventions = sorted(hypothesis.conventions - self.known.conventions, key=lambda one: one.id)
        is_coarser = any(hypothesis.arithmetic[side] != self.declared.arithmetic[side] for side in sides)
        is_new = bool(explanation.causes) or hypothesis.arithmetic != self.known.arithmetic
        self._learn(region, explanation)
        for n, one in enumerate(region.gates):
            if not (gate := self.measured.gates[one.name]).is_wrong:
                continue
            again = evidence_of(self.replayer, region, one, at if one.is_activation else at.row(n), hypothesis)
            again = replace(again, accumulated=gate.accumulated, logits=gate.logits)
            again = replace(again, quantisation=gate.quantisation, quantised_logits=gate.quantised_logits)
            faults = [self.causes[form].fault_at(self.unproved.get(form.fault, gate)) for form in hypothesis.forms]
            faults += [Fault(gate.name, gate.message, (COARSER.id,), COARSER.remedy)] * is_coarser
            if faults and not is_new and (ancestors := blame.carried_through(self.measured, region)):
                gate = gate.following(ancestors)
            yield replace(gate, faults=tuple(faults), replayed=again, conventions=(*gate.conventions, *conventions))

    def _of_unexplained(self, region: Region, gate: Evidence, unproved: Convention | None) -> Evidence:
        if self._may_be_another_branch(region, gate):
            message = "It does not fit the guessed tokens, but the port may have chosen others: dump `tokens`."
            return Evidence(gate.name, message, open_question=True, conventions=gate.conventions)
        hint = hints.for_unexplained(self.measured, region, self.replayer.graph[gate.name])
        sentences = gate.message, hint, unproved and hints.to_declare(unproved)
        return replace(gate, message=" ".join(filter(None, sentences))).with_unnamed_fault()

    def _may_be_another_branch(self, region: Region, evidence: Evidence) -> bool:
        """Whether the gate may follow from other tokens than those that were guessed."""
        case, decoding, gate = self.replayer.case, self.measured.decoding, self.replayer.graph[evidence.name]
        if gate.axis is Axis.POSITION and not region.has_wrong_length:
            is_guessed = (evidence.first_row or 0) >= len(case.prompt) + decoding.sure_steps
            return is_guessed and IDS in self.replayer.segment(region).origin
        if gate.step is None or gate.step <= decoding.sure_steps:
            return False
        choices = token_choices(case, self.declared, self.replayer.declared_hidden(), decoding.fed[: gate.step])
        if decoding.closest_dropped[gate.step] > max(choice.allowed for choice in choices):
            return False
        at = compare(self.replayer, region, self.declared).row(region.gates.index(gate))
        return could_come_from_the_head(case, at)
