"""Rounding to a port's number formats, each time on a slightly different grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.arithmetic import FP8, INT8_TENSOR, Format
from voxgate.parity import policy

Rounder = Callable[[Tensor], Tensor]
Seed = int | None  # None rounds on the format's true grid, as the port itself does
_ON_THE_GRID = 6  # so does this one imitation: only there is a small term lost whole when it joins a rounded sum
_LARGEST_FP8 = 448


@dataclass(frozen=True)
class Scaling:
    """How a port finds the scale of an 8-bit format. The default is the coarsest way, and sets every limit."""

    steps: float = 127  # from zero to the largest magnitude
    has_zero_point: bool = False  # if so, 255 steps span the values from the least to the greatest
    is_piecewise: bool = False  # each head has scales of its own, and so has each step of decoding


def _to_bits(mantissa: int, x: Tensor) -> Tensor:
    """Round without overflow: a port that overflows is wrong, and must not widen a limit."""
    dropped = 23 - mantissa
    return (x.view(torch.int32) + (1 << dropped - 1)).bitwise_and_(-1 << dropped).view(torch.float32)


def to_f32(x: Tensor) -> Tensor:
    return x


to_f16, to_bf16 = partial(_to_bits, 10), partial(_to_bits, 7)


def _rows_to_fp8(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / _LARGEST_FP8
    return (x / scale).to(torch.float8_e4m3fn).float().mul_(scale)


def _rows_to_int8(scaling: Scaling, x: Tensor) -> Tensor:
    least, greatest = x.amin(-1, keepdim=True).clamp_(max=0), x.amax(-1, keepdim=True).clamp_(min=0)
    step = (greatest - least) / 255 if scaling.has_zero_point else greatest.maximum(-least) / scaling.steps
    return (x / step.clamp_(min=1e-30)).round_().mul_(step)


def _in_blocks(rounder: Rounder, size: int, x: Tensor) -> Tensor:
    width = x.shape[-1]
    blocks = F.pad(x, (0, -width % size)).unflatten(-1, (-1, size))
    return rounder(blocks).flatten(-2)[..., :width]


def rounder_for(format: Format, scaling: Scaling | None = None) -> Rounder:
    """A row is the last axis."""
    if not format.is_scaled:
        return to_f32 if format.bits == 23 else partial(_to_bits, format.bits)
    by_row = _rows_to_fp8 if format == FP8 else partial(_rows_to_int8, scaling or Scaling())
    if format == INT8_TENSOR:
        return lambda x: by_row(x.flatten()).view(x.shape) if x.numel() else x
    return lambda x: _in_blocks(by_row, min(format.block, x.shape[-1]), x) if format.block else by_row(x)


@cache
def factors(seed: Seed, width: int) -> Tensor:
    if seed in (None, _ON_THE_GRID):
        return torch.ones(width)
    return 1 + policy.DITHER * (2 * torch.rand(width, generator=torch.Generator().manual_seed(seed)) - 1)


def dithered(seed: Seed, rounder: Rounder, x: Tensor) -> Tensor:
    """Equal rows still round alike, as they do in a port."""
    scale = factors(seed, x.shape[-1]).to(x.device)
    return rounder(x * scale).div_(scale)
