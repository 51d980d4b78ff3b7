"""Imitations of how a right port rounds. Their distance from the reference sets every limit."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.arithmetic import Arithmetic
from voxgate.model.gates import MEL
from voxgate.parity import policy
from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay import resampling
from voxgate.parity.replay.ggml_imitation import INPUT_ROUNDING, attention_summed_in_f16, product_in_f16_lanes
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.rounding import FORMATS, NumberFormat, Rounder, Seed, dithered, factors, to_f16, to_f32
from voxgate.parity.result import Convention


def _rounded_inputs(rounding: NumberFormat, seed: Seed) -> Patch:
    """Arithmetic in float32 on inputs that are rounded for each product."""

    def multiply(stored: str, original: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        rounded = partial(dithered, seed, INPUT_ROUNDING[stored] if rounding.like_ggml else to_f32)
        x = rounded(x) if original is F.linear else rounded(x.mT).mT
        if rounding.sums_in_f16_lanes and stored == "F16":
            return product_in_f16_lanes(seed, original, x, weight, *rest)
        return original(x, weight, *rest)

    def attend(original: Any, *qkv: Tensor, **kwargs: Any) -> Tensor:
        return original(*(dithered(seed, to_f16 if rounding.like_ggml else to_f32, part) for part in qkv), **kwargs)

    return Patch(calls={F.scaled_dot_product_attention: attend}, product=multiply)


def _rounded_results(rounder: Rounder, seed: Seed) -> Patch:
    """Weights and the result of every operation are held in 16 bits."""

    def operate(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = original(*args, **kwargs)
        return dithered(seed, rounder, result) if result.dtype == torch.float32 and result.ndim else result

    def multiply(_: str, original: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        return operate(original, dithered(seed, rounder, x), rounder(weight), *rest)

    layers = F.scaled_dot_product_attention, F.layer_norm, F.gelu, F.silu, F.embedding
    elementwise = Tensor.add, Tensor.mul, Tensor.masked_scatter
    return Patch(calls=dict.fromkeys((*layers, *elementwise), operate), product=multiply)


def _direct_dft(seed: Seed, stft: Any, samples: Tensor, size: int, *args: Any, **kwargs: Any) -> Tensor:
    """A table of sines whose angles, of up to 1250 radians, are float32 products that nobody reduced."""
    frames = torch.fft.irfft(stft(samples.double(), size, *args, **kwargs), size, dim=-2).float()
    turns = torch.outer(torch.arange(size // 2 + 1), torch.arange(size)).double()
    scale = float(factors(seed, 1))
    angles = ((turns * scale).float() * (2 * math.pi / size / scale)).to(frames.device)
    return torch.complex(angles.cos() @ frames, -angles.sin() @ frames)


def _frontend(rounding: NumberFormat, conventions: Collection[Convention], seed: Seed) -> Patch:
    """Every port computes the mel in float32 or better."""

    def jittered(run: Rounder, samples: Tensor) -> Tensor:
        jitter = torch.randn(len(samples), generator=torch.Generator().manual_seed(seed or 0)).to(samples)
        return dithered(seed, rounding.results or to_f32, run(samples * (1 + 2**-23 * jitter)))

    direct = {torch.stft: partial(_direct_dft, seed)} if Convention.DIRECT_DFT in conventions else {}
    return Patch(calls=direct, around=jittered)


def _barely_good_resampler(seed: Seed, case: Case) -> Patch:
    """It is a little too loud, up to two samples late, and lets some aliases through."""

    def resampled(run: Rounder, samples: Tensor) -> Tensor:
        aliases = resampling.interpolated(case) - case.padded
        return run(((1 + policy.RESAMPLER_ERROR) * samples + policy.RESAMPLER_ERROR * aliases).roll((seed or 0) % 3))

    return Patch(around=resampled)


def first_summed_in_f16(case: Case, conventions: Collection[Convention]) -> int | None:
    """The row from which on a ggml port attends for only a few rows at a time, if there is one."""
    if case.streamed or Convention.ALL_BATCHES in conventions:
        return 0
    if Convention.SHORT_BATCHES in conventions:
        return case.rules.first_in_short_batches(case.prompt)
    return None if case.rules.token_for_each_audio_row else len(case.prompt)  # a 2507 port's decoding steps


def imitation(
    arithmetic: Arithmetic, conventions: Collection[Convention], seed: Seed, case: Case, stage: Stage
) -> list[Patch]:
    rounding = FORMATS[arithmetic[stage.side]]
    if stage.gate == MEL:
        resampler = [_barely_good_resampler(seed, case)] if Convention.OWN_RESAMPLER in conventions else []
        return [_frontend(rounding, conventions, seed), *resampler]
    # HF's float32 angles lose digits at late positions, and a port that keeps them is no less right.
    exact_angles = Patch(rope={"exact": True})
    if rounding.results:
        return [exact_angles, _rounded_results(rounding.results, seed)]
    found = [exact_angles, _rounded_inputs(rounding, seed)]
    first_row = first_summed_in_f16(case, conventions)
    if rounding.like_ggml and stage.stack and stage.stack.rope_theta and first_row is not None:
        found.append(attention_summed_in_f16(seed, slice(first_row, None), stage.stack.window))
    return found
