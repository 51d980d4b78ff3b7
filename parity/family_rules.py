"""All that the judge must know about how the two families differ. It is chosen once, and asked by name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from voxgate.model.gates import BEFORE_ATTENTION, HIDDEN, MEL, Gate, Side
from voxgate.model.hparams import CHUNK_SAMPLES, LEFT_PAD_TOKENS, RIGHT_PAD_TOKENS, TOKEN_SAMPLES, Hyperparameters
from voxgate.model.vocabulary import AUDIO
from voxgate.parity.result import Convention

Length = tuple[Convention, ...] | None  # the conventions under which a gate's length is right, or None if it is wrong
_MOST_GUESSED = 4096  # tokens of a 2507 answer


class Progress(Enum):
    """How far a Realtime port decoded, which is how far its encoder must have gone."""

    ALL_TOKENS = auto()
    STOPPED = auto()  # rightly, before the end of the audio
    UNPROVED = auto()


@dataclass(frozen=True)
class Extent:
    """What is known of how far a port ran."""

    prompt: int  # its length
    audio_rows: int
    progress: Progress
    tokens_known: bool = False


@dataclass(frozen=True)
class FamilyRules(ABC):
    hp: Hyperparameters
    # With a token for each row of audio, the encoder and the decoder keep one clock and dump every position.
    # Otherwise the audio is part of the prompt, and the tokens are decoded after it until an EOS.
    token_for_each_audio_row = False
    has_delay = False
    can_stream = False
    pads_to_chunks = False
    may_print_controls = False  # in its text. Realtime's is full of pads unless they are left out
    left_pad_samples = 0

    @abstractmethod
    def right_pad_samples(self, samples: int, delay: int) -> int:
        """The silence after so many samples, counted from the start of the left padding."""

    @abstractmethod
    def prompt_for(self, prompt: list[int], audio_rows: int) -> list[int]:
        """The right prompt for a port that has so many rows of audio, given the reference's."""

    @abstractmethod
    def longest_prompt(self, right: list[int], audio_rows: int) -> int:
        """The decoder can be run on a wrong prompt that is shorter than this."""

    @abstractmethod
    def fewest_audio_rows(self, prompt: list[int]) -> int:
        """On which the decoder can be run."""

    @abstractmethod
    def audio_at(self, audio: Any, positions: Any) -> Any:
        """The rows of audio that join the text at these positions after the prompt."""

    @abstractmethod
    def first_in_short_batches(self, prompt: list[int]) -> int:
        """The row from which on a port may have only a few rows to run at a time."""

    @abstractmethod
    def positions(self, audio_rows: int) -> int:
        """How many the decoder has."""

    @abstractmethod
    def expected_tokens(self, prompt: list[int], audio_rows: int) -> int | None:
        """How many tokens a port must generate, or None if an EOS decides."""

    def most_guessed(self, prompt: list[int], audio_rows: int) -> int:
        expected = self.expected_tokens(prompt, audio_rows)
        return _MOST_GUESSED if expected is None else expected

    @abstractmethod
    def _encoder_length(self, gate: Gate, rows: int, full: int, extent: Extent) -> Length: ...

    @abstractmethod
    def _decoder_length(self, rows: int, full: int, extent: Extent) -> Length: ...

    def length(self, gate: Gate, rows: int, full: int, extent: Extent) -> Length:
        """`full` is how many rows the reference makes of the port's own input, and of its known tokens."""
        if rows == full:
            return ()
        if gate.side is Side.ENCODER:
            return self._encoder_length(gate, rows, full, extent)
        if (length := self._decoder_length(rows, full, extent)) is not None:
            return length
        in_last_block = gate.block == self.hp.decoder.layers - 1
        after_attention = gate.name == HIDDEN or (in_last_block and gate.part not in BEFORE_ATTENTION)
        with_prompt = extent.prompt - 1 + rows
        fits = with_prompt == full or self._decoder_length(with_prompt, full, extent) is not None
        return (Convention.LOGIT_ROWS_ONLY,) if after_attention and fits else None


class _Chunked(FamilyRules):
    pads_to_chunks = may_print_controls = True

    def right_pad_samples(self, samples: int, delay: int) -> int:
        return -samples % CHUNK_SAMPLES

    def prompt_for(self, prompt: list[int], audio_rows: int) -> list[int]:
        start = prompt.index(AUDIO)
        return prompt[:start] + [AUDIO] * audio_rows + prompt[start + prompt.count(AUDIO) :]

    def longest_prompt(self, right: list[int], audio_rows: int) -> int:
        return 2 * len(right)

    def fewest_audio_rows(self, prompt: list[int]) -> int:
        return 1

    def audio_at(self, audio: Any, positions: Any) -> Any:
        return audio[:0]

    def first_in_short_batches(self, prompt: list[int]) -> int:
        return max((position + 1 for position, token in enumerate(prompt) if token == AUDIO), default=0)

    def positions(self, audio_rows: int) -> int:
        return self.hp.decoder.positions

    def expected_tokens(self, prompt: list[int], audio_rows: int) -> int | None:
        return None

    def _encoder_length(self, gate: Gate, rows: int, full: int, extent: Extent) -> Length:
        whole_chunks = rows < full and rows % (gate.rows_per_token * CHUNK_SAMPLES // TOKEN_SAMPLES) == 0
        return (Convention.FIRST_CHUNKS,) if whole_chunks else None

    def _decoder_length(self, rows: int, full: int, extent: Extent) -> Length:
        """Some ports run the last token, or even one step ahead."""
        has_steps = abs(rows - full) == 1 if extent.tokens_known else extent.prompt < rows < full
        return () if rows == extent.prompt or has_steps else None


class _Realtime(FamilyRules):
    token_for_each_audio_row = has_delay = can_stream = True
    left_pad_samples = LEFT_PAD_TOKENS * TOKEN_SAMPLES

    def right_pad_samples(self, samples: int, delay: int) -> int:
        return -samples % TOKEN_SAMPLES + (delay + RIGHT_PAD_TOKENS) * TOKEN_SAMPLES

    def prompt_for(self, prompt: list[int], audio_rows: int) -> list[int]:
        return prompt

    def longest_prompt(self, right: list[int], audio_rows: int) -> int:
        return audio_rows

    def fewest_audio_rows(self, prompt: list[int]) -> int:
        return len(prompt) + 1

    def audio_at(self, audio: Any, positions: Any) -> Any:
        return audio[positions]

    def first_in_short_batches(self, prompt: list[int]) -> int:
        return 0

    def positions(self, audio_rows: int) -> int:
        return audio_rows

    def expected_tokens(self, prompt: list[int], audio_rows: int) -> int | None:
        return audio_rows - len(prompt)

    def _encoder_length(self, gate: Gate, rows: int, full: int, extent: Extent) -> Length:
        token = gate.rows_per_token
        # A mel that is one token short is a fault of padding, unless the tokens show that none was lost.
        if rows == full - token and (extent.progress is Progress.ALL_TOKENS or gate.name != MEL):
            return (Convention.LAST_POSITION_UNRUN,)
        stopped = extent.progress is Progress.STOPPED and extent.prompt * token <= rows < full
        return (Convention.AUDIO_ENDS_WITH_TOKENS,) if stopped else None

    def _decoder_length(self, rows: int, full: int, extent: Extent) -> Length:
        """Whether the tokens end rightly is for their own gate to say."""
        if rows == extent.prompt:
            return (Convention.PROMPT_ONLY,)
        if rows == extent.audio_rows - 1:
            return (Convention.LAST_POSITION_UNRUN,)
        least = full - 1 if extent.tokens_known else extent.prompt
        return () if least <= rows <= extent.audio_rows else None


def rules_for(hp: Hyperparameters) -> FamilyRules:
    return _Realtime(hp) if hp.family.streams else _Chunked(hp)
