"""Imitations of how a right port rounds. Their distance from the reference sets every limit."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from voxgate.model.arithmetic import Rounding
from voxgate.model.gates import MEL
from voxgate.parity import policy
from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay import resampling
from voxgate.parity.replay.ggml_imitation import attention_summed_in_f16
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.places import Draw
from voxgate.parity.replay.rounding import Rounder, Scaling, Seed, dithered, factors, rounder_for
from voxgate.parity.result import Convention


def _direct_dft(seed: Seed, stft: Any, samples: Tensor, size: int, *args: Any, **kwargs: Any) -> Tensor:
    """A table of sines whose angles, of up to 1250 radians, are float32 products that nobody reduced."""
    frames = torch.fft.irfft(stft(samples.double(), size, *args, **kwargs), size, dim=-2).float()
    turns = torch.outer(torch.arange(size // 2 + 1), torch.arange(size)).double()
    scale = float(factors(seed, 1))
    angles = ((turns * scale).float() * (2 * math.pi / size / scale)).to(frames.device)
    return torch.complex(angles.cos() @ frames, -angles.sin() @ frames)


def _frontend(rounding: Rounding, conventions: Collection[Convention], seed: Seed) -> Patch:
    """Every port computes the mel in float32 or better."""

    def jittered(run: Rounder, samples: Tensor) -> Tensor:
        jitter = torch.randn(len(samples), generator=torch.Generator().manual_seed(seed or 0)).to(samples)
        return dithered(seed, rounder_for(rounding.storage), run(samples * (1 + 2**-23 * jitter)))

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
    rounding: Rounding, scaling: Scaling, conventions: Collection[Convention], seed: Seed, case: Case, stage: Stage
) -> list[Patch]:
    if stage.gate == MEL:
        resampler = [_barely_good_resampler(seed, case)] if Convention.OWN_RESAMPLER in conventions else []
        return [_frontend(rounding, conventions, seed), *resampler]
    # HF's float32 angles lose digits at late positions, and a port that keeps them is no less right.
    found = [Patch(rope={"exact": True}), Draw(rounding, seed, scaling, case, stage).patch()]
    first_row = first_summed_in_f16(case, conventions)
    if rounding.sums_attention_in_f16 and stage.stack and stage.stack.rope_theta and first_row is not None:
        found.append(attention_summed_in_f16(seed, slice(first_row, None), stage.stack.window))
    return found
