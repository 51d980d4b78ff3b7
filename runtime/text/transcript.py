"""What a run returns."""

from dataclasses import dataclass, field
from typing import Literal

from voxgate.model.hparams import TOKEN_MS
from voxgate.model.vocabulary import STREAMING_WORD
from voxgate.runtime.text.tokenizer import TextDecoder, Tokenizer

StopReason = Literal["eos", "end_of_audio", "max_tokens", "budget", "context", "repetition"]
PAUSE_SECONDS = 0.8
_CUT_SHORT = {
    "max_tokens": "it reached --max-tokens",
    "budget": "it grew longer than this much audio can explain; --max-tokens allows more",
    "context": "the model's context is full",
    "repetition": "it fell into a loop; --max-tokens lets it go on",
}


@dataclass(frozen=True)
class Word:
    text: str  # with the space before it, if there is one
    start: float
    end: float


@dataclass(frozen=True)
class Transcript:
    text: str
    tokens: list[int]  # every generated id, control ids included
    stop_reason: StopReason
    seconds: float  # of audio heard
    prompt: list[int] = field(repr=False)
    words: list[Word] | None = None  # 2507 has no times
    warnings: list[str] = field(default_factory=list)


def cut_short(stop_reason: StopReason) -> list[str]:
    """A warning, if that stop calls for one."""
    return [f"The text is cut short ({stop_reason}): {_CUT_SHORT[stop_reason]}."] if stop_reason in _CUT_SHORT else []


def timed_words(tokens: list[int], tokenizer: Tokenizer, seconds: float, offset: float = 0.0) -> list[Word]:
    """Realtime's token n stands n + 1 steps into the audio. A space, a word marker or a long pause starts a word."""
    words: list[Word] = []
    decoder, joined, first = TextDecoder(tokenizer), False, None
    for n, token in enumerate(tokens):
        joined &= token != STREAMING_WORD
        if not tokenizer.piece(token):
            continue
        first = n if first is None else first  # a character may take several tokens
        if not (text := decoder.add([token])):
            continue
        start = offset + min((first + 1) * TOKEN_MS / 1000, max(0, seconds - TOKEN_MS / 1000))
        end = offset + min((n + 2) * TOKEN_MS / 1000, seconds)
        first = None
        if words and start - words[-1].end > PAUSE_SECONDS:
            if words[-1].text.isspace():
                text = words.pop().text + text
            elif joined and not any(map(str.isalnum, text)):  # a late full stop takes no time
                end = words[-1].end
            else:
                joined = False
        if words and (words[-1].text.isspace() or (joined and not text[0].isspace())):
            earlier = words.pop()
            text, start = earlier.text + text, earlier.start
        words.append(Word(text, round(start, 3), round(end, 3)))
        joined = True
    return [word for word in words if not word.text.isspace()]
