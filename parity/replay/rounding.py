"""Rounding to a port's number formats, each time on a slightly different grid."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

Rounder = Callable[[Tensor], Tensor]
Seed = int | None  # None rounds on the format's true grid, as the port itself does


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


@cache
def factors(seed: Seed, width: int) -> Tensor:
    if seed is None:
        return torch.ones(width)
    return 1 + 0.03 * (2 * torch.rand(width, generator=torch.Generator().manual_seed(seed)) - 1)


def dithered(seed: Seed, rounder: Rounder, x: Tensor) -> Tensor:
    """Equal rows still round alike, as they do in a port."""
    scale = factors(seed, x.shape[-1]).to(x.device)
    return rounder(x * scale).div_(scale)
