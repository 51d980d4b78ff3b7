"""Which ids the port was fed. The reference is fed the same, so that one near-tie does not fail all that follows."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from voxgate.model.gates import EMBEDDED, FUSED, PROMPT, TOKENS
from voxgate.model.vocabulary import AUDIO, EOS, PAD
from voxgate.parity.measure.choices import Choice, weigh
from voxgate.parity.measure.search import BRANCHES, greedy, likeliest_path
from voxgate.parity.reference.model import Case
from voxgate.parity.reference.weights import EMBEDDING
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.reader import Reader, Unreadable
from voxgate.parity.replay.replayer import Scene

_MOST_GUESSED = 4096  # tokens of a 2507 answer
_FEW_BRANCHES = 4  # which cost no more than one
_AS_CLOSE = 3  # times the error of the first step, which no guess bears on


@dataclass(frozen=True)
class Decoding:
    fed: list[int]  # after the prompt
    generated: list[int] | None = None  # None if `fed` is only a guess from a few steps' logits
    source: str | None = None  # the gate that shows them
    sure_steps: float = math.inf  # up to this one, the tokens before a step are no guess
    closest_dropped: dict[int, float] = field(default_factory=dict)  # as in `Guess`
    hurried: bool = False  # whether only a few branches were followed


def nearest_ids(case: Case, embedded: Tensor) -> list[int]:
    table = case.reference.table(EMBEDDING)
    nearest = [torch.cdist(embedded, table.loader.load(EMBEDDING, rows)).min(1) for rows in table.slices]
    ids = torch.stack([found.indices + rows.start for found, rows in zip(nearest, table.slices, strict=True)])
    return ids.gather(0, torch.stack([found.values for found in nearest]).argmin(0)[None])[0].tolist()


def prompt_for(case: Case, audio_rows: int) -> list[int]:
    """The right prompt for so many rows of audio."""
    if case.hp.family.streams:
        return case.prompt
    start = case.prompt.index(AUDIO)
    return case.prompt[:start] + [AUDIO] * audio_rows + case.prompt[start + case.audio_tokens :]


def own_prompt(case: Case, reader: Reader, audio_rows: int, judged: bool) -> list[int]:
    """The prompt that the port dumped, if the decoder can run on it."""
    wanted, dumped = prompt_for(case, audio_rows), reader.ids_if_sound(PROMPT) if judged else None
    longest = audio_rows if case.hp.family.streams else 2 * len(wanted)
    return dumped if dumped and len(dumped) < longest else wanted


def stepwise(assumed: Assumptions, case: Case) -> Assumptions:
    """Whatever pass its gates are from, a Realtime port chooses its tokens one position at a time."""
    in_f16 = case.hp.family.streams and assumed.arithmetic.dec.is_ggml and not case.streamed
    return assumed.with_convention(Convention.SHORT_BATCHES) if in_f16 else assumed


def weigh_unaided(scene: Scene, assumed: Assumptions, tokens: list[int], exact: Tensor | None = None) -> list[Choice]:
    """As a port makes its choices that decodes token by token, with no help from its dumped decoder gates.

    `exact` is what the head read when a search found these tokens. With it, imitations are run only until every token
    is cleared: more can only allow more.
    """
    unaided, variations = scene.unaided(tokens[:-1]), assumed.variations
    if exact is None:
        return weigh(scene.case, assumed, unaided.hidden(variations), tokens)
    hidden = [exact]
    choices = weigh(scene.case, assumed, hidden, tokens)
    for more in filter(None, (variations[1:2], variations[2:])):
        if sum(choice.lead / (choice.allowed or 1e-30) for choice in choices) <= 1:
            break
        hidden += unaided.hidden(more)
        choices = weigh(scene.case, assumed, hidden, tokens)
    return choices


def dumped_tokens(case: Case, reader: Reader) -> list[int]:
    tokens = reader.ids(TOKENS)
    if tokens[: len(case.prompt)] == case.prompt:
        raise Unreadable("Begins with the prompt. Dump only the generated ids.")
    return tokens


def listed_tokens(case: Case, reader: Reader, audio: Tensor) -> Decoding | None:
    """From `tokens`; or for Realtime, whose gates cover every position, from the embeddings of its ids."""
    if TOKENS in reader.dump:
        with suppress(Unreadable):  # its own gate says why
            tokens = dumped_tokens(case, reader)
            return Decoding(tokens, tokens, TOKENS)
    if not case.hp.family.streams:
        return None
    source, embedded = EMBEDDED, reader.rows_if_sound(EMBEDDED)
    if embedded is None and (fused := reader.rows_if_sound(FUSED)) is not None:
        source, embedded = FUSED, fused[: len(audio)] - audio[: len(fused)]
    if embedded is None or not len(case.prompt) < len(embedded) <= 2 * case.audio_tokens:
        return None
    fed = nearest_ids(case, embedded[len(case.prompt) :])
    end = fed.index(EOS) + 1 if EOS in fed else len(fed)
    stopped = set(fed[end:]) <= {PAD, EOS}  # a pass over all positions is filled up after an EOS
    return Decoding(fed, fed[:end] if stopped else fed, source)


def _behind_the_logits(scene: Scene, assumed: Assumptions, audio: Tensor, shortcuts: bool) -> Decoding:
    """The tokens that best explain the port's logits."""
    case = scene.case
    room = (len(audio) + 1 if case.hp.family.streams else case.hp.decoder.positions) - len(case.prompt)
    dumped = {step: logits for step, logits in scene.reader.logits_by_step().items() if step < room}
    if not any(dumped):  # no step after the first
        return Decoding([int(logits.argmax()) for logits in dumped.values()], sure_steps=len(dumped))
    search = partial(likeliest_path, case, audio, dumped)
    narrow = search(math.inf, _FEW_BRANCHES) if shortcuts and 0 in dumped else None
    hurried = bool(narrow and max(narrow.errors.values()) <= _AS_CLOSE * narrow.errors[0])
    guess = narrow if narrow and hurried else search(math.inf, BRANCHES)
    if guess.strays:  # a right port leaves the greedy path only at near-ties
        choices = weigh_unaided(scene, stepwise(assumed, case), guess.tokens, guess.hidden if shortcuts else None)
        if not all(choices[step].is_near_tie for step in guess.strays):
            guess = search(max(choice.allowed for choice in choices), BRANCHES)
    sure_steps = next(step for step in range(len(dumped) + 1) if step not in dumped)
    hurried &= sure_steps < len(dumped)  # otherwise no token was a guess
    return Decoding(guess.tokens, None, None, sure_steps, guess.closest_dropped, hurried)


def guessed_tokens(scene: Scene, assumed: Assumptions, audio: Tensor, positions: int, shortcuts: bool) -> Decoding:
    """After the last dumped logits they are the reference's own, as far as the port's gates have `positions`."""
    case, guess = scene.case, _behind_the_logits(scene, assumed, audio, shortcuts)
    most = len(audio) if case.hp.family.streams else len(case.prompt) + _MOST_GUESSED
    count = min(positions, most) - len(case.prompt)
    return replace(guess, fed=greedy(case, audio, count, guess.fed)) if count > len(guess.fed) else guess
