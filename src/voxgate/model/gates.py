"""The gates: the named tensors at which a port is compared with the reference, and how each follows from others."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from fnmatch import fnmatchcase

from voxgate.errors import VoxgateError
from voxgate.model.hparams import FRAMES_PER_TOKEN, HOP, TOKEN_SAMPLES, Hyperparameters, Stack

PROMPT, MEL, STEM, ENCODED, PROJECTED = "prompt.ids", "enc.mel.in", "enc.embedder.out", "enc.out", "proj.out"
EMBEDDED, FUSED, HIDDEN = "dec.token_emb", "dec.audio_injected", "dec.out_before_head"
LOGITS, STREAM_LOGITS, TOKENS, TEXT = "dec.logits_raw", "stream.logits_raw", "tokens", "text"
DEFAULT_STEPS = (*range(9), 15, 23, 31)  # some faults of a KV cache show only late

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


class Part(StrEnum):
    """A place inside the stem or a block, in execution order. Its gate is optional."""

    CONV_0 = "conv.0.out"
    CONV_1 = "conv.1.out"
    ATTN_IN = "attn.in"
    Q = "attn.q"
    K = "attn.k"
    V = "attn.v"
    Q_ROT = "attn.q_rot"
    K_ROT = "attn.k_rot"
    MIXED = "attn.mixed"
    ATTN_OUT = "attn.out"
    FFN_IN = "ffn.in"
    FFN_HIDDEN = "ffn.hidden"
    FFN_OUT = "ffn.out"


IN_ROPE_ORDER = (Part.Q, Part.K, Part.Q_ROT, Part.K_ROT)
BEFORE_ATTENTION = (Part.ATTN_IN, Part.V, *IN_ROPE_ORDER)
_ROWS_PER_TOKEN = {Axis.MEL_FRAME: TOKEN_SAMPLES // HOP, Axis.ENCODER_FRAME: FRAMES_PER_TOKEN}


@dataclass(frozen=True)
class Gate:
    name: str
    inputs: tuple[str, ...]
    side: Side
    axis: Axis
    width: int = 1
    stack: Stack | None = None  # if it is a transformer block's output
    block: int | None = None  # if it is that, or lies inside one
    step: int | None = None  # if it holds logits: the generated token that they predict
    part: Part | None = None  # these two, if it is an inner gate
    host: str | None = None  # the next gate that is not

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


def steps_of(names: Iterable[str]) -> set[int]:
    return {step for name in names if (step := step_of(name)) is not None}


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


def _widths(stack: Stack) -> dict[Part, int]:
    queries, keys = stack.heads * stack.head_dim, stack.kv_heads * stack.head_dim
    widths = {Part.ATTN_IN: stack.width, Part.Q: queries, Part.K: keys, Part.V: keys}
    if stack.rope_theta:
        widths |= {Part.Q_ROT: queries, Part.K_ROT: keys}
    widths |= {Part.MIXED: queries, Part.ATTN_OUT: stack.width}
    return widths | {Part.FFN_IN: stack.width, Part.FFN_HIDDEN: stack.ffn, Part.FFN_OUT: stack.width}


def inside(host: Gate) -> Iterator[Gate]:
    """The inner gates between this one and its input."""
    like = replace(host, stack=None, host=host.name)
    if MEL in host.inputs:
        for part, axis in ((Part.CONV_0, Axis.MEL_FRAME), (Part.CONV_1, Axis.ENCODER_FRAME)):
            yield replace(like, name=f"{host.side}.{part}", part=part, axis=axis, block=None)
    for part, width in _widths(host.stack).items() if host.stack else ():
        yield replace(like, name=host.name.removesuffix("out") + part, part=part, width=width)


def inner_gates(hp: Hyperparameters, patterns: Collection[str] = ("*",)) -> list[str]:
    """The names of those that match a pattern. Each pattern must have some."""
    gates = [gate for host in Graph(hp) for gate in inside(host)] if patterns else []
    for pattern in patterns:
        if not any(gate.matches(pattern) for gate in gates):
            raise VoxgateError(f"--inner {pattern} matches no inner gate, such as enc.block.0 or 'dec.*.attn.q'.")
    return [gate.name for gate in gates if any(map(gate.matches, patterns))]


def _opened(host: Gate, inner: Collection[str]) -> Iterator[Gate]:
    """Each follows from the host's input, and from those before it."""
    inputs = host.inputs
    for gate in inside(host) if inner else ():
        if gate.name in inner:
            yield replace(gate, inputs=inputs)
            inputs += (gate.name,)
    yield replace(host, inputs=inputs)


class Graph:
    """A model's gates in execution order, with the logits of these decoding steps, and any inner gates so named."""

    def __init__(
        self,
        hp: Hyperparameters,
        stream: bool = False,
        steps: Iterable[int] = DEFAULT_STEPS,
        inner: Collection[str] = (),
    ) -> None:
        prompt = Gate(PROMPT, (), Side.DECODER, Axis.SYMBOL)
        outer = (prompt, *_audio_side(hp), *_text_side(hp, stream, sorted(steps)))
        self._gates = {gate.name: gate for host in outer for gate in _opened(host, inner)}
        self.names = list(self._gates)

    def __iter__(self) -> Iterator[Gate]:
        return iter(self._gates.values())

    def __contains__(self, name: str) -> bool:
        return name in self._gates

    def __getitem__(self, name: str) -> Gate:
        return self._gates[name]

    def matching(self, pattern: str) -> list[str]:
        return [gate.name for gate in self if gate.matches(pattern)]

    def with_ancestors(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        for gate in reversed(self._gates.values()):
            if gate.name in found:
                found.update(gate.inputs)
        return found

    def ancestors(self, name: str) -> set[str]:
        return self.with_ancestors(self[name].inputs)
