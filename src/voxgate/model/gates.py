"""The gates: the named tensors at which a port is compared with the reference, and how each follows from others."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from fnmatch import fnmatchcase

from voxgate.model.hparams import FRAMES_PER_TOKEN, HOP, TOKEN_SAMPLES, Hyperparameters, Stack

PROMPT, MEL, STEM, ENCODED, PROJECTED = "prompt.ids", "enc.mel.in", "enc.embedder.out", "enc.out", "proj.out"
EMBEDDED, FUSED, HIDDEN = "dec.token_emb", "dec.audio_injected", "dec.out_before_head"
LOGITS, STREAM_LOGITS, TOKENS, TEXT = "dec.logits_raw", "stream.logits_raw", "tokens", "text"
DEFAULT_STEPS = range(9)

_LOGITS_NAME = re.compile(r"(?:dec|stream)\.logits_raw(?:\.gen([1-9][0-9]{0,5}))?")


class Side(StrEnum):
    ENCODER = "enc"  # the audio side, up to the projector
    DECODER = "dec"


class Axis(Enum):
    """What a gate has one row for."""

    MEL_FRAME = auto()
    ENCODER_FRAME = auto()
    AUDIO_TOKEN = auto()
    POSITION = auto()
    STEP = auto()  # of decoding; such a gate has a single row
    SYMBOL = auto()  # an id or a character


_ROWS_PER_TOKEN = {Axis.MEL_FRAME: TOKEN_SAMPLES // HOP, Axis.ENCODER_FRAME: FRAMES_PER_TOKEN}


@dataclass(frozen=True)
class Gate:
    name: str
    inputs: tuple[str, ...]
    side: Side
    axis: Axis
    width: int = 1
    stack: Stack | None = None  # these two, if it is a transformer block's output
    block: int | None = None
    step: int | None = None  # if it holds logits: the generated token that they predict

    @property
    def rows_per_token(self) -> int:
        return _ROWS_PER_TOKEN.get(self.axis, 1)

    @property
    def is_activation(self) -> bool:
        return self.axis not in (Axis.STEP, Axis.SYMBOL)

    def matches(self, pattern: str) -> bool:
        """A glob, or the start of a name up to a dot."""
        return fnmatchcase(self.name, pattern) or fnmatchcase(self.name, f"{pattern}.*")


def block_gate(side: Side, block: int) -> str:
    return f"{side}.block.{block}.out"


def logits_gate(step: int, stream: bool = False) -> str:
    """The gate of the logits that predict generated token `step`."""
    return (STREAM_LOGITS if stream else LOGITS) + (f".gen{step}" if step else "")


def step_of(name: str) -> int | None:
    """The inverse of `logits_gate`, for the names of files."""
    found = _LOGITS_NAME.fullmatch(name)
    return int(found[1] or 0) if found else None


def _blocks(side: Side, axis: Axis, stack: Stack, first_input: str) -> Iterator[Gate]:
    for block in range(stack.layers):
        previous = block_gate(side, block - 1) if block else first_input
        yield Gate(block_gate(side, block), (previous,), side, axis, stack.width, stack, block)


def _audio_side(hp: Hyperparameters) -> Iterator[Gate]:
    side, stack = Side.ENCODER, hp.encoder
    yield Gate(MEL, (), side, Axis.MEL_FRAME, hp.mels)
    if not hp.family.whisper_encoder:
        yield Gate(STEM, (MEL,), side, Axis.ENCODER_FRAME, stack.width)
    yield from _blocks(side, Axis.ENCODER_FRAME, stack, MEL if hp.family.whisper_encoder else STEM)
    yield Gate(ENCODED, (block_gate(side, stack.layers - 1),), side, Axis.ENCODER_FRAME, stack.width)
    yield Gate(PROJECTED, (ENCODED,), side, Axis.AUDIO_TOKEN, hp.decoder.width)


def _text_side(hp: Hyperparameters, stream: bool, steps: list[int]) -> Iterator[Gate]:
    side, stack = Side.DECODER, hp.decoder
    yield Gate(EMBEDDED, (PROMPT,), side, Axis.POSITION, stack.width)
    yield Gate(FUSED, (EMBEDDED, PROJECTED), side, Axis.POSITION, stack.width)
    yield from _blocks(side, Axis.POSITION, stack, FUSED)
    yield Gate(HIDDEN, (block_gate(side, stack.layers - 1),), side, Axis.POSITION, stack.width)
    logits = {logits_gate(step, streamed): step for streamed in sorted({False, stream}) for step in steps}
    for name, step in logits.items():
        yield Gate(name, (HIDDEN,), side, Axis.STEP, hp.vocab, step=step)
    yield Gate(TOKENS, (HIDDEN, *logits), side, Axis.SYMBOL)
    yield Gate(TEXT, (TOKENS,), side, Axis.SYMBOL)


class Graph:
    """A model's gates in execution order, with the logits of these decoding steps."""

    def __init__(self, hp: Hyperparameters, stream: bool = False, steps: Iterable[int] = DEFAULT_STEPS) -> None:
        prompt = Gate(PROMPT, (), Side.DECODER, Axis.SYMBOL)
        self._gates = {gate.name: gate for gate in (prompt, *_audio_side(hp), *_text_side(hp, stream, sorted(steps)))}
        self.names = list(self._gates)

    def __iter__(self) -> Iterator[Gate]:
        return iter(self._gates.values())

    def __contains__(self, name: str) -> bool:
        return name in self._gates

    def __getitem__(self, name: str) -> Gate:
        return self._gates[name]

    def matching(self, pattern: str) -> list[str]:
        return [gate.name for gate in self if gate.matches(pattern)]

    def ancestors(self, name: str) -> set[str]:
        found = set(self[name].inputs)
        for gate in reversed(self._gates.values()):
            if gate.name in found:
                found.update(gate.inputs)
        return found
