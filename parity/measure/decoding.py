"""Which ids the port was fed. The reference is fed the same, so that one near-tie does not fail all that follows."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from voxgate.model.gates import EMBEDDED, FUSED, PROMPT, TOKENS
from voxgate.model.vocabulary import EOS, PAD
from voxgate.parity import policy
from voxgate.parity.measure.choices import Choice, token_choices
from voxgate.parity.measure.search import BRANCHES, greedy, likeliest_path
from voxgate.parity.reference import EMBEDDING, Case
from voxgate.parity.replay import Hypothesis, Reader, Replayer, Unreadable
from voxgate.parity.result import Convention

_FEW_BRANCHES = 4  # which cost no more than one


@dataclass(frozen=True)
class Decoding:
    fed: list[int]  # after the prompt
    generated: list[int] | None = None  # None if `fed` is only a guess from a few steps' logits
    source: str | None = None  # the gate that shows them
    sure_steps: float = math.inf  # up to this one, the tokens before a step are no guess
    closest_dropped: dict[int, float] = field(default_factory=dict)  # as in `Guess`
    on_few_branches: bool = False  # whether only a few branches were followed


def nearest_ids(case: Case, embedded: Tensor) -> list[int]:
    table = case.reference.table(EMBEDDING)
    nearest = [torch.cdist(embedded, table.loader.load(EMBEDDING, rows)).min(1) for rows in table.slices]
    ids = torch.stack([found.indices + rows.start for found, rows in zip(nearest, table.slices, strict=True)])
    return ids.gather(0, torch.stack([found.values for found in nearest]).argmin(0)[None])[0].tolist()


def own_prompt(case: Case, reader: Reader, audio_rows: int) -> list[int]:
    """The prompt that the port dumped, if the decoder can run on it."""
    wanted, dumped = case.rules.prompt_for(case.prompt, audio_rows), reader.ids_if_sound(PROMPT)
    return dumped if dumped and len(dumped) < case.rules.longest_prompt(wanted, audio_rows) else wanted


def stepwise(hypothesis: Hypothesis, case: Case) -> Hypothesis:
    """Whatever pass its gates are from, a Realtime port chooses its tokens one position at a time."""
    in_f16 = (
        case.rules.token_for_each_audio_row and hypothesis.arithmetic.dec.sums_attention_in_f16 and not case.streamed
    )
    return hypothesis.with_conventions(Convention.SHORT_BATCHES) if in_f16 else hypothesis


def choices_when_decoding(
    replayer: Replayer, hypothesis: Hypothesis, tokens: list[int], exact: Tensor | None = None
) -> list[Choice]:
    """As a port makes its choices that decodes token by token, with no help from its dumped decoder gates.

    `exact` is what the head read when a search found these tokens. With it, imitations are run only until every token
    is cleared: more can only allow more.
    """
    decoder, variations = replayer.decoding(tokens[:-1]), hypothesis.variations
    if exact is None or not replayer.shortcuts:
        return token_choices(replayer.case, hypothesis, decoder.hidden(variations), tokens)
    hidden = [exact]
    choices = token_choices(replayer.case, hypothesis, hidden, tokens)
    for more in filter(None, (variations[1:2], variations[2:])):
        if sum(choice.margin / (choice.allowed or 1e-30) for choice in choices) <= 1:
            break
        hidden += decoder.hidden(more)
        choices = token_choices(replayer.case, hypothesis, hidden, tokens)
    return choices


def dumped_tokens(case: Case, reader: Reader) -> list[int]:
    tokens = reader.ids(TOKENS)
    if tokens[: len(case.prompt)] == case.prompt:
        raise Unreadable("It begins with the prompt. Dump only the generated ids.")
    return tokens


def listed_tokens(case: Case, reader: Reader, audio: Tensor) -> Decoding | None:
    """From `tokens`; or for Realtime, whose gates cover every position, from the embeddings of its ids."""
    if TOKENS in reader.dump:
        with suppress(Unreadable):  # its own gate says why
            tokens = dumped_tokens(case, reader)
            return Decoding(tokens, tokens, TOKENS)
    if not case.rules.token_for_each_audio_row:
        return None
    source, embedded = EMBEDDED, reader.rows_if_sound(EMBEDDED)
    if embedded is None and (fused := reader.rows_if_sound(FUSED)) is not None:
        source, embedded = FUSED, fused[: len(audio)] - audio[: len(fused)]
    if embedded is None or not len(case.prompt) < len(embedded) <= 2 * len(audio):
        return None
    fed = nearest_ids(case, embedded[len(case.prompt) :])
    end = fed.index(EOS) + 1 if EOS in fed else len(fed)
    stopped = set(fed[end:]) <= {PAD, EOS}  # a pass over all positions is filled up after an EOS
    return Decoding(fed, fed[:end] if stopped else fed, source)


def is_as_close(errors: dict[int, float]) -> bool:
    """Whether the logits of each step are about as close as those of the first, on which no guess bears."""
    return max(errors.values()) <= policy.AS_CLOSE * errors[0]


def _behind_the_logits(replayer: Replayer, audio: Tensor) -> Decoding:
    """The tokens that best explain the port's logits."""
    case = replayer.case
    room = (len(audio) + 1 if case.hp.family.streams else case.hp.decoder.positions) - len(case.prompt)
    dumped = {step: logits for step, logits in replayer.reader.logits_by_step().items() if step < room}
    if not any(dumped):  # no step after the first
        return Decoding([int(logits.argmax()) for logits in dumped.values()], sure_steps=len(dumped))
    search = partial(likeliest_path, case, audio, dumped)
    narrow = search(math.inf, _FEW_BRANCHES) if replayer.shortcuts and 0 in dumped else None
    on_few_branches = bool(narrow and is_as_close(narrow.errors))
    guess = narrow if narrow and on_few_branches else search(math.inf, BRANCHES)
    if guess.departures:  # a right port leaves the greedy path only at near-ties
        choices = choices_when_decoding(replayer, stepwise(replayer.declared, case), guess.tokens, guess.hidden)
        if not all(choices[step].is_near_tie for step in guess.departures):
            guess = search(max(choice.allowed for choice in choices), BRANCHES)
    sure_steps = next(step for step in range(len(dumped) + 1) if step not in dumped)
    on_few_branches &= sure_steps < len(dumped)  # otherwise no token was a guess
    return Decoding(guess.tokens, None, None, sure_steps, guess.closest_dropped, on_few_branches)


def guessed_tokens(replayer: Replayer, audio: Tensor, positions: int) -> Decoding:
    """After the last dumped logits they are the reference's own, as far as the port's gates have `positions`."""
    case, guess = replayer.case, _behind_the_logits(replayer, audio)
    count = min(positions - len(case.prompt), case.rules.most_guessed(case.prompt, len(audio)))
    return replace(guess, fed=greedy(case, audio, count, guess.fed)) if count > len(guess.fed) else guess
