"""Rounding to a port's number formats, each time on a slightly different grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from voxgate.model.arithmetic import Rounding
from voxgate.parity import policy

Rounder = Callable[[Tensor], Tensor]
Seed = int | None  # None rounds on the format's true grid, as the port itself does
_ON_THE_GRID = 6  # so does this one imitation: only there is a small term lost whole when it joins a rounded sum


def _to_bits(mantissa: int, x: Tensor) -> Tensor:
    """Round without overflow: a port that overflows is wrong, and must not widen a limit."""
    dropped = 23 - mantissa
    return (x.view(torch.int32) + (1 << dropped - 1)).bitwise_and_(-1 << dropped).view(torch.float32)


def to_int8(block: int, x: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
    return (blocks / step).round_().mul_(step).flatten(-2)


def to_f32(x: Tensor) -> Tensor:
    return x


to_f16, to_bf16 = partial(_to_bits, 10), partial(_to_bits, 7)


@dataclass(frozen=True)
class NumberFormat:
    """What a port with some arithmetic rounds."""

    results: Rounder | None = None  # the weights, and the result of every operation
    like_ggml: bool = False  # each product's input by the type of its weights; q, k and v to F16
    sums_in_f16_lanes: bool = False  # the products of F16 weights
    last_bit: float = 2**-23  # of the log-probabilities among which it may look for the largest


FORMATS = {  # there is no default, so an arithmetic that is not listed raises
    Rounding.F32: NumberFormat(),
    Rounding.GGML: NumberFormat(like_ggml=True),
    Rounding.GGML_ARM: NumberFormat(like_ggml=True, sums_in_f16_lanes=True),
    Rounding.F16: NumberFormat(results=to_f16, last_bit=2**-10),
    Rounding.BF16: NumberFormat(results=to_bf16, last_bit=2**-7),
}


@cache
def factors(seed: Seed, width: int) -> Tensor:
    if seed in (None, _ON_THE_GRID):
        return torch.ones(width)
    return 1 + policy.DITHER * (2 * torch.rand(width, generator=torch.Generator().manual_seed(seed)) - 1)


def dithered(seed: Seed, rounder: Rounder, x: Tensor) -> Tensor:
    """Equal rows still round alike, as they do in a port."""
    scale = factors(seed, x.shape[-1]).to(x.device)
    return rounder(x * scale).div_(scale)
