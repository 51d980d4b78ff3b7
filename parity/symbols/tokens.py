"""The gate on the generated ids.

Each token must be the argmax of the port's own logits, where those were dumped. It must also be the reference's best,
or lose only a near-tie, and the tokens must end rightly. The reference's view is taken as declared, then with what the
other gates have shown, and then as from a pass that the port did not dump. The first view that holds counts.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from voxgate.engines.engine import Candidate
from voxgate.model.arithmetic import FLOAT32
from voxgate.model.gates import HIDDEN, MEL, TEXT, TOKENS
from voxgate.model.vocabulary import EOS
from voxgate.parity.catalogue.symptoms import NOT_ARGMAX
from voxgate.parity.explain.diagnosis import Hypotheses
from voxgate.parity.measure import Choice, Measured, blame, first_departure, token_choices
from voxgate.parity.measure.decoding import choices_when_decoding, stepwise
from voxgate.parity.measure.port_text import plain
from voxgate.parity.replay import Hypothesis
from voxgate.parity.result import Convention, Evidence, Fault
from voxgate.parity.symbols.ending import Ending, ending_of


@dataclass(frozen=True)
class _View:
    """The tokens as the reference sees them under a hypothesis."""

    hypothesis: Hypothesis
    choices: list[Choice]
    ending: Ending

    @property
    def holds(self) -> bool:
        return first_departure(self.choices) is None and not self.ending.fault


def own_logits(measured: Measured, candidate: Candidate) -> Mapping[int, Tensor]:
    """By step, the logits from which the port chose."""
    return measured.replayer.reader.logits_by_step() if candidate.logits_chose_tokens else {}


class TokenJudge:
    def __init__(self, measured: Measured, candidate: Candidate, allowed_steps: Collection[int] = ()) -> None:
        """At the `allowed_steps`, the port's own logits count whatever they hold."""
        self._allowed_steps = allowed_steps
        self.measured, self.candidate, self.declared = measured, candidate, measured.replayer.declared
        self.replayer, self.logits = measured.replayer, own_logits(measured, candidate)
        self.tokens = self._with_unfed_token(list(measured.decoding.generated or []))
        self.as_declared = self._without_imitations() or self._with_imitations()

    @cached_property
    def _exact_hidden(self) -> list[Tensor]:
        return [self.replayer.exact_value(HIDDEN)]

    def _without_imitations(self) -> _View | None:
        """No rounding need be known if every token is the reference's best, and they end rightly."""
        if not self.replayer.shortcuts:
            return None
        view = self._view(self.declared, self._choices(self.declared, self._exact_hidden))
        ends_rightly = not (view.ending.fault or view.ending.open_question)
        return view if ends_rightly and not any(choice.margin for choice in view.choices) else None

    def _with_imitations(self) -> _View:
        return self._view(self.declared, self._choices(self.declared, self.replayer.declared_hidden()))

    @property
    def _with_eos(self) -> list[int]:
        """The tokens and then an EOS, as far as the decoder has positions for."""
        return [*self.tokens, EOS][: len(self.replayer.tokens) + 1]

    def _choices(self, hypothesis: Hypothesis, hidden: Sequence[Tensor]) -> list[Choice]:
        return token_choices(self.replayer.case, hypothesis, hidden, self._with_eos)

    def _with_unfed_token(self, tokens: list[int]) -> list[int]:
        """Embeddings show only the tokens that were fed. The text shows whether one more was generated."""
        dump, spell = self.candidate.dump, self.replayer.case.reference.prompter.text
        if TOKENS in dump or TEXT not in dump or len(tokens) > len(self.replayer.tokens):
            return tokens
        following = token_choices(self.replayer.case, self.declared, self._exact_hidden, [*tokens, EOS])[-1].likeliest
        options = (tokens, *([*tokens, token] for token in following))
        return next((option for option in options if plain(spell(option)) == plain(dump.text())), tokens)

    def _view(self, hypothesis: Hypothesis, choices: list[Choice]) -> _View:
        choices = [replace(one, margin=0) if n in self._allowed_steps else one for n, one in enumerate(choices)]
        count = len(self.tokens)
        eos = choices[count] if len(choices) > count else None
        if eos and count in self.logits and self._behind_own_best(count, EOS):
            eos = replace(eos, margin=math.inf)
        ending = ending_of(self.tokens, self.candidate, self.measured.expected_tokens, self.replayer.case.delay, eos)
        return _View(hypothesis, choices[:count], ending)

    def _behind_own_best(self, step: int, token: int) -> float:
        """A port may take the argmax of log-probabilities in its own type, where two close ones become equal."""
        logits = self.logits[step].double()
        margin = float(logits.max() - logits[token])
        last_bit = 2.0**-self.declared.arithmetic.dec.storage.bits
        tie = last_bit * float(logits.logsumexp(0) - logits[token])
        return margin if margin > tie else 0

    def _not_argmax(self) -> Iterator[Fault]:
        for step in sorted(self.logits.keys() & range(len(self.tokens))):
            if margin := self._behind_own_best(step, self.tokens[step]):
                best = int(self.logits[step].argmax())
                message = (
                    f"Token {step} is {self.tokens[step]}, but the port's own logits put {best} ahead by {margin:.3g}."
                )
                yield Fault(TOKENS, message, (NOT_ARGMAX.id,), NOT_ARGMAX.remedy, step)
                return

    def _dumped_the_choosing_pass(self, known: Hypothesis) -> bool:
        """Shown where the logits of a later step chose its token, and follow from the port's own last block."""
        if not self.candidate.logits_chose_tokens or Convention.SECOND_PASS in known.conventions:
            return False
        later = [region for region in self.measured.regions if any(gate.step for gate in region.gates)]
        return any(not self.replayer.segment(region).blocks for region in later)

    def _views(self, shown: Hypotheses) -> Iterator[_View]:
        yield self.as_declared
        for known in dict.fromkeys([shown.known, shown.where_seen]):
            yield from self._views_given(known)

    def _views_given(self, known: Hypothesis) -> Iterator[_View]:
        if known != self.declared:
            yield self._view(known, self._choices(known, self.replayer.hidden(known.variations)))
        if known.arithmetic.dec != FLOAT32 and not self._dumped_the_choosing_pass(known):
            other = stepwise(known, self.replayer.case)
            if self.replayer.has_decoder_gates:
                other = other.with_conventions(Convention.SECOND_PASS)
            if other != known:
                yield self._view(other, choices_when_decoding(self.replayer, other, self._with_eos))
        if Convention.SECOND_PASS in known.conventions and known.arithmetic.enc != FLOAT32:
            # A second pass of the whole model ran the encoder again too, and rounded it otherwise.
            yield self._view(known, choices_when_decoding(self.replayer.with_only([MEL]), known, self._with_eos))

    def _faults(self, view: _View, not_argmax: bool) -> Iterator[Fault]:
        if (step := first_departure(view.choices)) is not None and not not_argmax:
            choice = view.choices[step]
            message = f"Token {step} is {choice.token}, but the reference chooses {choice.best} by {choice.margin:.3g}"
            if choice.is_near_tie:
                message += ". Rounding could explain that once, but not as often as the port loses such near-ties."
            else:
                message += f" in logits, and rounding explains {choice.allowed:.3g} at that step."
            yield Fault(TOKENS, message, first_row=step)
        if view.ending.fault:
            yield view.ending.fault

    def _beyond_own_logits(self, view: _View, held: Evidence) -> Evidence:
        """A way of choosing cannot be replayed, so allowing it leaves open every other token that departs."""
        if first_departure([choice for step, choice in enumerate(view.choices) if step not in self.logits]) is None:
            return held
        message = "Some tokens stray at steps whose logits were not dumped: dump the logits of every step."
        return replace(held, message=message, open_question=True)

    def evidence(self, gates: Mapping[str, Evidence], shown: Hypotheses) -> Evidence:
        """`gates` are the tensors, as they were diagnosed."""
        wrong = [name for name in blame.behind_the_tokens(self.measured) if gates[name].is_wrong]
        unexplained = blame.wrong_inputs_of_tokens(self.measured, shown.by_gate)
        own_faults = list(self._not_argmax())
        for view in self._views(shown):
            if view.holds or unexplained:
                break
        faults, ending = list(self._faults(view, bool(own_faults))), view.ending
        ties = sum(choice.margin > 0 for choice in view.choices)
        message = ending.open_question or f"There are {len(self.tokens)} tokens, {ties} of them at near-ties."
        origin = "the port's own logits, and the noise of each step's logits in the reference"
        held = Evidence(
            TOKENS, message, limit_origin=origin, within_limits=True, open_question=bool(ending.open_question)
        )
        conventions = tuple(filter(None, [ending.convention, *view.hypothesis.conventions - shown.known.conventions]))
        if faults and unexplained and not own_faults:
            return replace(held, message=faults[0].message).following(unexplained)
        if faults := own_faults + ([] if unexplained else faults):
            failed = replace(held, message=faults[0].message, first_row=faults[0].first_row, faults=tuple(faults))
            replayed = self._beyond_own_logits(view, held) if own_faults else held
            return replace(failed, replayed=replayed, conventions=conventions if view.holds else ())
        if wrong and view is not self.as_declared:
            return replace(held, message="The tokens are those that its fault gives.").following(wrong, held)
        return replace(held, conventions=conventions)
