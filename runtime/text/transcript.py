"""What a run returns."""

from dataclasses import dataclass, field
from typing import Literal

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
    start: float  # an estimate: the model marks only where a word ends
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
