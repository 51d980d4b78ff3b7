"""How ggml rounds: the inputs of each product, and some of its sums."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.files.ggml import TYPES, WEIGHT_TYPES
from voxgate.model.arithmetic import FORMATS, Format
from voxgate.parity import policy
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.rounding import Seed, factors

# What ggml rounds a layer's input to, by the type of its weights.
INPUT_FORMATS = {
    name: Format.in_blocks(256 if kind.block_weights == 256 else 32) if kind.quantised else FORMATS[name.lower()]
    for name, kind in TYPES.items()
    if name in WEIGHT_TYPES
}
SUMMED_ROWS = 32
_LANES = 8


def _lanes_exactly(x: Tensor, weight: Tensor) -> Tensor:
    inputs, weights = (F.pad(part, (0, -part.shape[-1] % _LANES)).split(_LANES, -1) for part in (x, weight))
    total = x.new_zeros(*x.shape[:-1], len(weight), _LANES)
    for some_inputs, some_weights in zip(inputs, weights, strict=True):
        total = total.addcmul_(some_inputs[..., None, :], some_weights).half().float()
    return total.sum(-1)


def _lanes_in_the_mean(seed: int, x: Tensor, weight: Tensor) -> Tensor:
    """An error of the same size, at the cost of two products: each step rounds a partial sum that grows."""
    product, squares = x @ weight.T, x.square() @ weight.square().T
    mean_square_sum = squares / 2 + product.square() / (3 * _LANES)
    spread = policy.F16_ERROR * (mean_square_sum * x.shape[-1] / _LANES).sqrt()
    grid = spread.mul_(math.sqrt(12)).clamp_(min=1e-30)
    offset = (factors(seed, len(weight)).to(x.device) - 1) * 100
    return ((product / grid + offset).round_() - offset).mul_(grid)


def product_in_f16_lanes(seed: Seed, original: Any, x: Tensor, weight: Tensor, bias: Any = None, *rest: Any) -> Tensor:
    """On ARM, ggml sums the products of F16 weights in F16, in eight lanes."""
    multiply = _lanes_exactly if seed is None else partial(_lanes_in_the_mean, seed)
    offset = 0 if bias is None else bias
    if original is F.linear:
        return multiply(x, weight) + offset
    (stride,), (padding,) = rest[:2]
    windows = F.pad(x, (padding, padding)).unfold(-1, weight.shape[-1], stride).transpose(1, 2).flatten(2)
    return (multiply(windows, weight.flatten(1)) + offset).mT


def _summed_in_f16(scores: Tensor, values: Tensor) -> Tensor:
    """Softmax and sum in one sweep over the keys. The sum is scaled down whenever a score is the highest so far."""
    peaks = scores.cummax(-1).values
    weights = (scores - peaks).exp().nan_to_num(0)
    decays = (-peaks.diff(prepend=peaks[..., :1])).exp().nan_to_num(1)
    total = values.new_zeros(*scores.shape[:-1], values.shape[-1], dtype=torch.float16)
    for decay, weight, value in zip(decays.split(1, -1), weights.split(1, -1), values.split(1, -2), strict=True):
        total.mul_(decay).addcmul_(weight, value)
    return total / (scores - peaks[..., -1:]).exp().sum(-1, keepdim=True)


def attention_summed_in_f16(seed: Seed, rows: slice, window: int | None) -> Patch:
    """When ggml attends for a few rows, it adds up the values in F16, one key after another.

    Over a long prompt that outweighs all its other rounding. It is done here for a sample of the `rows`, and each
    other one takes the error of the next sampled one.
    """

    def attend(original: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
        mixed, count = original(q, k, v, **kwargs), q.shape[2]
        at = torch.arange(count, device=q.device)
        if not len(at[rows]):
            return mixed
        sampled = at[rows].flip(0)[:: math.ceil(len(at[rows]) / SUMMED_ROWS)].flip(0)
        keys, values = (part[0].repeat_interleave(q.shape[1] // part.shape[1], 0) for part in (k, v))
        visible = (at <= sampled[:, None]) & (at > sampled[:, None] - (window or count))
        scores = (q[0, :, sampled] @ keys.mT * kwargs["scale"]).masked_fill_(~visible, -math.inf)
        scale = factors(seed, v.shape[-1]).to(v.device)
        drift = _summed_in_f16(scores, values * scale) / scale - scores.softmax(-1) @ values
        mixed[0, :, rows] += drift[:, torch.bucketize(at[rows], sampled)]
        return mixed

    return Patch(calls={F.scaled_dot_product_attention: attend})
