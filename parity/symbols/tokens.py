"""The gate on the generated ids: each against the port's own logits and against the reference's, and their end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from voxgate.engines.engine import Candidate
from voxgate.model.arithmetic import Rounding
from voxgate.model.gates import HIDDEN, MEL, TEXT, TOKENS
from voxgate.model.vocabulary import EOS
from voxgate.parity.catalogue.symptoms import NOT_ARGMAX
from voxgate.parity.explain.diagnosis import Diagnosis
from voxgate.parity.measure import blame
from voxgate.parity.measure.blame import Outcome
from voxgate.parity.measure.choices import Choice, first_stray, weigh
from voxgate.parity.measure.decoding import stepwise, weigh_unaided
from voxgate.parity.measure.port_text import plain
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.result import Fault, GateResult, Status
from voxgate.parity.symbols.ending import Ending, judge_ending

# A port may take the argmax of log-probabilities in its own type, where two close ones become equal.
_LAST_BIT = {Rounding.BF16: 2**-7, Rounding.F16: 2**-10}


@dataclass(frozen=True)
class _View:
    """The tokens as the reference sees them under some assumptions."""

    assumed: Assumptions
    choices: list[Choice]
    ending: Ending

    @property
    def holds(self) -> bool:
        return first_stray(self.choices) is None and self.ending.status is not Status.FAIL


def own_logits(measured: Measured, candidate: Candidate) -> Mapping[int, Tensor]:
    """By step, the logits from which the port chose."""
    return measured.scene.reader.logits_by_step() if candidate.logits_chose_tokens else {}


class TokenJudge:
    def __init__(self, measured: Measured, candidate: Candidate, declared: Assumptions) -> None:
        self.measured, self.candidate, self.declared = measured, candidate, declared
        self.scene, self.logits = measured.scene, own_logits(measured, candidate)
        self.tokens = self._with_unfed_token(list(measured.decoding.generated or []))
        self.as_declared = self._without_imitations() or self._with_imitations()

    @cached_property
    def _exact_hidden(self) -> list[Tensor]:
        return [self.measured.recomputer.exact_value(self.scene, HIDDEN)]

    def _without_imitations(self) -> _View | None:
        """No rounding need be known if every token is the reference's best, and they end rightly."""
        if not self.measured.recomputer.shortcuts:
            return None
        view = self._view(self.declared, self._weighed(self.declared, self._exact_hidden))
        return view if view.ending.status is Status.PASS and not any(choice.lead for choice in view.choices) else None

    def _with_imitations(self) -> _View:
        return self._view(self.declared, self._weighed(self.declared, self.measured.recomputer.hidden(self.scene)))

    @property
    def _weighable(self) -> list[int]:
        """The tokens and then an EOS, as far as the decoder has positions for."""
        return [*self.tokens, EOS][: len(self.scene.tokens) + 1]

    def _weighed(self, assumed: Assumptions, hidden: Sequence[Tensor]) -> list[Choice]:
        return weigh(self.scene.case, assumed, hidden, self._weighable)

    def _with_unfed_token(self, tokens: list[int]) -> list[int]:
        """Embeddings show only the tokens that were fed. The text shows whether one more was generated."""
        dump, spell = self.candidate.dump, self.scene.case.reference.prompter.text
        if TOKENS in dump or TEXT not in dump or len(tokens) > len(self.scene.tokens):
            return tokens
        following = weigh(self.scene.case, self.declared, self._exact_hidden, [*tokens, EOS])[-1].likeliest
        options = (tokens, *([*tokens, token] for token in following))
        return next((option for option in options if plain(spell(option)) == plain(dump.text())), tokens)

    def _view(self, assumed: Assumptions, choices: list[Choice]) -> _View:
        count = len(self.tokens)
        eos = choices[count] if len(choices) > count else None
        if eos and count in self.logits and self._behind_own_best(count, EOS):
            eos = replace(eos, lead=math.inf)
        return _View(assumed, choices[:count], judge_ending(self.measured, self.candidate, self.tokens, eos))

    def _behind_own_best(self, step: int, token: int) -> float:
        logits = self.logits[step].double()
        lead = float(logits.max() - logits[token])
        tie = _LAST_BIT.get(self.declared.arithmetic.dec, 2**-23) * float(logits.logsumexp(0) - logits[token])
        return lead if lead > tie else 0

    def _not_argmax(self) -> Iterator[Fault]:
        for step in sorted(self.logits.keys() & range(len(self.tokens))):
            if lead := self._behind_own_best(step, self.tokens[step]):
                best = int(self.logits[step].argmax())
                message = (
                    f"Token {step} is {self.tokens[step]}, but the port's own logits put {best} ahead by {lead:.3g}."
                )
                yield Fault(TOKENS, message, (NOT_ARGMAX.id,), NOT_ARGMAX.remedy, step)
                return

    def _dumped_the_choosing_pass(self, known: Assumptions) -> bool:
        """Shown where the logits of a later step chose its token, and follow from the port's own last block."""
        if not self.candidate.logits_chose_tokens or Convention.SECOND_PASS in known.conventions:
            return False
        later = [subject for subject in self.measured.subjects if any(gate.step for gate in subject.gates)]
        return any(not self.scene.segment(subject).blocks for subject in later)

    def _views(self, diagnosis: Diagnosis) -> Iterator[_View]:
        """As declared; with what the other gates have shown; and as chosen in a pass that was not dumped."""
        yield self.as_declared
        for known in dict.fromkeys([diagnosis.known, diagnosis.where_seen]):
            yield from self._views_given(known)

    def _views_given(self, known: Assumptions) -> Iterator[_View]:
        if known != self.declared:
            yield self._view(known, self._weighed(known, self.scene.hidden(known.variations)))
        if known.arithmetic.dec is not Rounding.F32 and not self._dumped_the_choosing_pass(known):
            other = stepwise(known, self.scene.case)
            if self.scene.has_decoder_gates:
                other = other.with_convention(Convention.SECOND_PASS)
            if other != known:
                yield self._view(other, weigh_unaided(self.scene, other, self._weighable))
        if Convention.SECOND_PASS in known.conventions and known.arithmetic.enc is not Rounding.F32:
            # A second pass of the whole model ran the encoder again too, and rounded it otherwise.
            mel = {name: anchor for name, anchor in self.scene.anchors.items() if name == MEL}
            yield self._view(known, weigh_unaided(replace(self.scene, anchors=mel), known, self._weighable))

    def _faults(self, view: _View, not_argmax: bool) -> Iterator[Fault]:
        if (step := first_stray(view.choices)) is not None and not not_argmax:
            choice = view.choices[step]
            message = f"Token {step} is {choice.token}, but the reference chooses {choice.best} by {choice.lead:.3g}"
            if choice.is_near_tie:
                message += ". Rounding could explain that once, but not as often as the port loses such near-ties."
            else:
                message += f" in logits, and rounding explains {choice.allowed:.3g} at that step."
            yield Fault(TOKENS, message, first_row=step)
        if view.ending.status is Status.FAIL:
            cause = view.ending.cause
            yield Fault(TOKENS, view.ending.message, (cause.id,) if cause else (), cause.remedy if cause else "")

    def _beyond_own_logits(self, view: _View, held: GateResult) -> GateResult:
        """A way of choosing cannot be replayed, so allowing it leaves open every other stray token."""
        if first_stray([choice for step, choice in enumerate(view.choices) if step not in self.logits]) is None:
            return held
        message = "Some tokens stray at steps whose logits were not dumped: dump the logits of every step."
        return replace(held, status=Status.UNDECIDED, message=message)

    def outcome(self, diagnosis: Diagnosis) -> Outcome:
        wrong = [name for name in blame.behind_the_tokens(self.measured) if diagnosis.outcomes[name].result.wrong]
        unexplained = blame.spoilers_of_tokens(self.measured, diagnosis.explained)
        own_faults, views = list(self._not_argmax()), []
        for view in self._views(diagnosis):
            views.append(view)
            if view.holds or unexplained:
                break
        view = views[-1]
        faults = list(self._faults(view, bool(own_faults)))
        ties = sum(choice.lead > 0 for choice in view.choices)
        origin = "the port's own logits, and the noise of each step's logits in the reference"
        message = view.ending.message or f"{len(self.tokens)} tokens, {ties} of them at near-ties."
        status = Status.UNDECIDED if view.ending.status is Status.UNDECIDED else Status.PASS
        held = GateResult(TOKENS, status, message, limit_origin=origin)
        conventions = tuple(
            filter(None, [view.ending.convention, *view.assumed.conventions - diagnosis.known.conventions])
        )
        if faults and unexplained and not own_faults:
            return blame.inheriting(replace(held, message=faults[0].message), unexplained)
        if faults := own_faults + ([] if unexplained else faults):
            failed = replace(held, status=Status.FAIL, message=faults[0].message, first_row=faults[0].first_row)
            excused = self._beyond_own_logits(view, held) if own_faults else held
            return Outcome(failed, tuple(faults), excused=excused, conventions=conventions if view.holds else ())
        if wrong and view is not self.as_declared:
            return blame.inheriting(replace(held, message="The tokens are those that its fault gives."), wrong, held)
        return Outcome(held, conventions=conventions)
