"""A model's hyperparameters."""

from dataclasses import dataclass

from voxgate.errors import VoxgateError
from voxgate.model.family import Family

SAMPLE_RATE, N_FFT, HOP = 16000, 400, 160
FRAMES_PER_TOKEN = 4  # encoder frames stacked into one audio token
TOKEN_SAMPLES, TOKEN_MS = 1280, 80
TOKEN_MEL_FRAMES = TOKEN_SAMPLES // HOP
CHUNK_SAMPLES, CHUNK_FRAMES = 480_000, 1500
LEFT_PAD_TOKENS, RIGHT_PAD_TOKENS = 32, 11
ADA_WIDTH, TIME_THETA = 32, 10000.0
DELAYS = (*range(1, 16), 30)
MAX_LAYERS, MAX_WIDTH = 256, 1 << 17


@dataclass(frozen=True)
class Stack:
    """The sizes of a stack of transformer blocks. None means that it has no such thing."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    positions: int
    eps: float
    rope_theta: float | None
    window: int | None


@dataclass(frozen=True)
class Hyperparameters:
    family: Family
    encoder: Stack
    decoder: Stack
    mels: int
    vocab: int
    delay: int | None  # in tokens
    mel_max: float | None

    def __post_init__(self) -> None:
        for name, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            limits = {
                f"more than {MAX_LAYERS} layers": stack.layers > MAX_LAYERS,
                f"a width past {MAX_WIDTH}": max(stack.width, stack.ffn, stack.heads * stack.head_dim) > MAX_WIDTH,
                "heads that do not divide among its KV heads": stack.heads % stack.kv_heads,
                "an odd head_dim, which RoPE cannot rotate": stack.rope_theta and stack.head_dim % 2,
            }
            for fault, present in limits.items():
                if present:
                    raise VoxgateError(f"The {name} has {fault}. Check the model's settings.")
        if self.mels > N_FFT:
            raise VoxgateError(f"{self.mels} mel bins are more than a {N_FFT}-point FFT can fill.")

    @property
    def stacked_width(self) -> int:
        return self.encoder.width * FRAMES_PER_TOKEN
