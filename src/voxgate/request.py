"""What a user asks of a model."""

import math
from dataclasses import dataclass

from voxgate.errors import VoxgateError
from voxgate.model.family import FAMILIES
from voxgate.model.hparams import DELAYS, SAMPLE_RATE, TOKEN_MS, Hyperparameters
from voxgate.support.options import option

# Fast speech takes about 8 tokens a second. The answer to a prompt need not follow the audio's length.
_TOKENS_A_SECOND, _SPARE_TOKENS, _ANSWER_TOKENS = 25, 64, 2048


def language_name(code: str) -> str:
    import pycountry

    language = pycountry.languages.get(alpha_2=code)
    if language is None or code != code.lower():
        raise VoxgateError(f"{code!r} is not a language code. Give two lower-case letters, such as en or fr.")
    return language.name.partition(" (")[0]


@dataclass(frozen=True)
class Request:
    """The first four fields are for 2507 models, the next three for Realtime."""

    language: str | None = option(None, "2507: the spoken language. By default no hint is given.", "XX")
    translate: bool = option(False, "2507: translate the speech.")
    target_language: str | None = option(None, "2507: translate to this language, and not to English.", "XX")
    prompt: str | None = option(None, "2507: an instruction about the audio.", "TEXT")
    stream: bool = option(False, "Realtime: feed the audio in small pieces.")
    stream_chunk_ms: int = option(TOKEN_MS, "The size of those pieces.  [default: 80]", "N", bounds=(1, None))
    delay_ms: int | None = option(None, "Realtime: 80 to 1200 in steps of 80, or 2400.", "N")
    max_tokens: int | None = option(None, "Stop after this many tokens.", "N", bounds=(1, None))
    device: str = option("cpu", "Where to compute.", choices=("cpu", "cuda"))

    @property
    def instruction(self) -> str | None:
        """The text that follows the audio, or None for a transcription."""
        if self.translate or self.target_language:
            return f"Translate this to {language_name(self.target_language or 'en')}."
        return self.prompt

    @property
    def feed_samples(self) -> int:
        return self.stream_chunk_ms * SAMPLE_RATE // 1000

    def delay(self, hp: Hyperparameters) -> int:
        """The delay in tokens; 0 for a 2507 model."""
        return (self.delay_ms or 0) // TOKEN_MS or hp.delay or 0

    def token_budget(self, seconds: float) -> int:
        """More tokens than so much audio can explain."""
        return math.ceil(_TOKENS_A_SECOND * seconds) + (_ANSWER_TOKENS if self.prompt else _SPARE_TOKENS)

    def validate(self, hp: Hyperparameters) -> None:
        """Refuse what this model cannot do."""
        (other,) = (family for family in FAMILIES.values() if family != hp.family)
        for field in other.controls:
            if getattr(self, field) is not getattr(Request, field):
                option = "--" + field.replace("_", "-")
                raise VoxgateError(
                    f"A {hp.family.label} model has no such control: {option}. Drop it, or use a {other.label} model."
                )
        if self.delay_ms is not None and self.delay_ms / TOKEN_MS not in DELAYS:
            raise VoxgateError(f"The model has no delay of {self.delay_ms} ms. Use 80 to 1200 in steps of 80, or 2400.")
        if self.prompt is not None and (self.translate or self.target_language):
            raise VoxgateError("--translate is itself a prompt, so it cannot go with --prompt. Give one of them.")
        if self.instruction == "":
            raise VoxgateError("--prompt is empty. Leave it out to transcribe.")
        if self.stream_chunk_ms < 1 or (self.max_tokens is not None and self.max_tokens < 1):
            raise VoxgateError("--stream-chunk-ms and --max-tokens must be at least 1.")
        if self.language is not None:
            language_name(self.language)
