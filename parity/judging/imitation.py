"""Imitations of how a right port rounds. Their distance from the reference sets every limit."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.gates import MEL
from voxgate.parity.reference import patches
from voxgate.parity.reference.model import Case
from voxgate.parity.reference.stage import Patch, Stage

Rounder = Callable[[Tensor], Tensor]
_SUMMED_ROWS = 32


def _to_bits(mantissa: int, x: Tensor) -> Tensor:
    """Round without overflow: a port that overflows is wrong, and must not widen a limit."""
    dropped = 23 - mantissa
    return (x.view(torch.int32) + (1 << dropped - 1)).bitwise_and_(-1 << dropped).view(torch.float32)


def _to_int8(block: int, x: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
    return (blocks / step).round_().mul_(step).flatten(-2)


def _to_f32(x: Tensor) -> Tensor:
    return x


_F16, _BF16 = partial(_to_bits, 10), partial(_to_bits, 7)
# What ggml rounds a layer's input to, by the type of its weights.
_GGML_INPUT: dict[str | None, Rounder] = {
    "F16": _F16,
    "BF16": _BF16,
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"), partial(_to_int8, 32)),
    **dict.fromkeys(("Q4_K", "Q5_K", "Q6_K"), partial(_to_int8, 256)),
}


@cache
def _factors(seed: int, width: int) -> Tensor:
    return 1 + 0.03 * (2 * torch.rand(width, generator=torch.Generator().manual_seed(seed)) - 1)


def _dithered(seed: int, rounder: Rounder, x: Tensor) -> Tensor:
    """Round on a slightly different grid for each seed. Equal rows still round alike, as they do in a port."""
    factors = _factors(seed, x.shape[-1]).to(x.device)
    return rounder(x * factors).div_(factors)


def _rounded_inputs(by_type: dict[str | None, Rounder], attention: Rounder, seed: int) -> Patch:
    """Arithmetic in float32 on inputs that are rounded for each product."""

    def for_weight(x: Tensor, weight: Tensor) -> Tensor:
        return _dithered(seed, by_type.get(getattr(weight, "stored_as", None), _to_f32), x)

    def attend(original: Any, *qkv: Tensor, **kwargs: Any) -> Tensor:
        return original(*(_dithered(seed, attention, part) for part in qkv), **kwargs)

    return Patch(
        calls={
            F.linear: lambda linear, x, weight, *rest: linear(for_weight(x, weight), weight, *rest),
            F.conv1d: lambda conv, x, weight, *rest: conv(for_weight(x.mT, weight).mT, weight, *rest),
            F.scaled_dot_product_attention: attend,
        }
    )


def _summed_in_f16(seed: int, first_row: int, window: int | None) -> Patch:
    """When ggml attends for a few rows, it adds up the values in F16, one key after another.

    Over a long prompt that outweighs all its other rounding. It is done here for a sample of the rows from
    `first_row` on, and each other row takes the error of the next sampled one.
    """

    def attend(original: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
        mixed, count = original(q, k, v, **kwargs), q.shape[2]
        if first_row >= count:
            return mixed
        at = torch.arange(count, device=q.device)
        sampled = at[first_row:].flip(0)[:: math.ceil((count - first_row) / _SUMMED_ROWS)].flip(0)
        keys, values = (part[0].repeat_interleave(q.shape[1] // part.shape[1], 0) for part in (k, v))
        visible = (at <= sampled[:, None]) & (at > sampled[:, None] - (window or count))
        shares = (q[0, :, sampled] @ keys.mT * kwargs["scale"]).masked_fill_(~visible, -math.inf).softmax(-1)
        scale = 16 * _factors(seed, v.shape[-1]).to(v.device)  # clear of F16's smallest numbers
        total = torch.zeros_like(mixed[0, :, sampled], dtype=torch.float16)
        for share, value in zip(shares.permute(2, 0, 1)[..., None], (values * scale).transpose(0, 1), strict=True):
            total.addcmul_(share, value[:, None])
        drift = total / scale - shares @ values
        mixed[0, :, first_row:] += drift[:, torch.bucketize(at[first_row:], sampled)]
        return mixed

    return Patch(calls={F.scaled_dot_product_attention: attend})


def _rounded_results(rounder: Rounder, seed: int) -> Patch:
    """Weights and the result of every operation are held in 16 bits."""

    def operate(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = original(*args, **kwargs)
        return _dithered(seed, rounder, result) if result.dtype == torch.float32 and result.ndim else result

    def multiply(original: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        return operate(original, _dithered(seed, rounder, x), rounder(weight), *rest)

    others = (
        F.scaled_dot_product_attention,
        F.layer_norm,
        F.gelu,
        F.silu,
        F.embedding,
        Tensor.add,
        Tensor.mul,
        Tensor.masked_scatter,
    )
    return Patch(calls={**dict.fromkeys(others, operate), F.linear: multiply, F.conv1d: multiply})


def imitation(arithmetic: str, seed: int, case: Case, stage: Stage) -> list[Patch]:
    half = {"f16": _F16, "bf16": _BF16}.get(arithmetic)
    if stage.gate == MEL:  # every port computes it in float32 or better

        def frontend(run: Rounder, samples: Tensor) -> Tensor:
            jitter = torch.randn(len(samples), generator=torch.Generator().manual_seed(seed)).to(samples)
            return _dithered(seed, half or _to_f32, run(samples * (1 + 2**-23 * jitter)))

        return [Patch(around=frontend)]
    # HF's float32 angles lose digits at late positions, and a port that keeps them is no less right.
    exact_angles = patches.rope()(case, stage)
    if half:
        return [exact_angles, _rounded_results(half, seed)]
    if arithmetic == "f32":
        return [exact_angles, _rounded_inputs({}, _to_f32, seed)]
    ggml = [exact_angles, _rounded_inputs(_GGML_INPUT, _F16, seed)]
    if stage.stack and stage.stack.rope_theta and (case.streamed or not case.hp.family.streams):
        ggml.append(_summed_in_f16(seed, 0 if case.streamed else len(case.prompt), stage.stack.window))
    return ggml


def imitations_needed(arithmetic: str) -> int:
    """Coarse rounding meets outliers by chance, so the worst of several counts. In float32 the floor usually does."""
    return 1 if arithmetic == "f32" else 3
