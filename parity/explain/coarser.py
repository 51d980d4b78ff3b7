"""Whether a gate fails only because the port rounds more coarsely than was declared."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.arithmetic import Arithmetic, Rounding
from voxgate.model.gates import Side
from voxgate.parity import policy
from voxgate.parity.explain.search import MANY_BLOCKS, sampled_rows
from voxgate.parity.measure import Comparison, row_sizes
from voxgate.parity.replay import Hypothesis, Patch, Region, Replayer, Variation, strided
from voxgate.parity.replay.rounding import FORMATS, Rounder, Seed, dithered

Replay = Callable[[Seed], Variation]


def _options(replayer: Replayer, region: Region, declared: Arithmetic) -> Iterator[Arithmetic]:
    segment = replayer.segment(region)
    sides = [side for side in reversed(Side) if any(stage.side is side for stage in segment.stages)]
    # An exact replay of ARM's sums is too slow for many blocks.
    few_blocks = len(segment.blocks) <= 1
    if not few_blocks and Rounding.GGML_ARM in (declared[side] for side in sides):
        return
    for changed in [[side] for side in sides] + [sides] * (len(sides) > 1):
        for rounding in (Rounding.GGML, Rounding.F16, Rounding.BF16):
            yield replace(declared, **dict.fromkeys(changed, rounding))
    if few_blocks:  # the processor is the same for both sides
        on_arm = [side for side in Side if side in sides or FORMATS[declared[side]].like_ggml]
        yield replace(declared, **dict.fromkeys(on_arm, Rounding.GGML_ARM))


def _kv_cache_alone(rounded: Rounder) -> Patch:
    def attend(original: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
        return original(q, rounded(k), rounded(v), **kwargs)

    return Patch(calls={F.scaled_dot_product_attention: attend})


def _ada_scales_alone(rounded: Rounder, fused_gelu: bool = False) -> Patch:
    """That branch is all of a block that has no axis of time. In MLX, its GELU is rounded at each step."""

    def operate(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return rounded(original(rounded(x), *args, **kwargs)) if x.ndim == 2 else original(x, *args, **kwargs)

    def gelu(_: Any, x: Tensor, **__: Any) -> Tensor:
        return rounded(x * rounded(1 + rounded(torch.erf(rounded(x / math.sqrt(2)))))) / 2

    return Patch(calls={F.linear: operate, Tensor.add: operate, F.gelu: operate if fused_gelu else gelu})


def _replays(declared: Hypothesis, coarser: Hypothesis, side: Side) -> Iterator[Replay]:
    """That rounding everywhere, and in just the parts that ports often keep in 16 bits."""
    yield coarser.imitated

    def in_part(part: Callable[[Rounder], Patch], half: Rounder, seed: Seed) -> Variation:
        patch = part(partial(dithered, seed, half))
        return lambda case, stage: [patch] * (bool(stage.stack) and stage.side is side) + declared.exact(case, stage)

    if half := FORMATS[coarser.arithmetic[side]].results:
        for part in (_kv_cache_alone, _ada_scales_alone, partial(_ada_scales_alone, fused_gelu=True)):
            yield partial(in_part, part, half)


def _is_dumped_so(replayer: Replayer, region: Region, declared: Hypothesis, coarser: Hypothesis) -> bool:
    """Whether the dump itself is in those 16 bits."""
    rounding, found = coarser.arithmetic[region.gate.side], replayer.found(region)
    half = FORMATS[rounding].results
    is_undeclared = rounding is not declared.arithmetic[region.gate.side]
    return half is not None and is_undeclared and torch.equal(half(found), found)


def _stride(replayer: Replayer, region: Region) -> int:
    """Rounding shows in every row."""
    return len(replayer.found(region)) // (sampled_rows(region) or 1 << 30) | 1


def _could_be(replayer: Replayer, region: Region, coarser: Hypothesis) -> bool:
    """Whether the region holds under it. ARM's sums are slow to replay, so its error must also be of their size."""
    stride = _stride(replayer, region)
    outputs = replayer.under(coarser, region).replay(region, coarser.variations, stride)
    at = Comparison.of(replayer, region, outputs, stride)
    is_on_arm = coarser.arithmetic[region.gate.side] is Rounding.GGML_ARM
    return at.holds and not (is_on_arm and at.error.rel_l2 < at.limits.noise / 4)


def is_beyond_chance(likeness: float, on_other_grids: Callable[[], Tensor]) -> bool:
    if likeness < policy.LEAST_LIKENESS:
        return False
    by_chance = float(on_other_grids().square().mean().sqrt())
    return likeness > min(policy.SIGNIFICANT_LIKENESS * by_chance, policy.SAME_ROUNDING)


def _likeness(replayer: Replayer, region: Region, declared: Hypothesis, coarser: Hypothesis) -> float:
    """How far the port's error is the very error of that rounding; 0 if no further than by chance.

    Any small fault fits under a wider limit. But only a port that rounds so will round the same values the same way.
    """
    side, stride = region.gate.side, _stride(replayer, region)
    found = strided(stride, replayer.found(region))
    clean, as_declared = replayer.replay(region, [declared.exact, declared.imitated(None)], stride)
    sizes = row_sizes(clean)[:, None]
    left = ((found - as_declared) / sizes).flatten()

    def cosines(replay: Replay, seeds: Iterable[Seed]) -> Tensor:
        outputs = replayer.replay(region, list(map(replay, seeds)), stride)
        errors = [((rows - clean) / sizes).flatten() for rows in outputs]
        return torch.stack([torch.cosine_similarity(left, error, 0, 1e-30) for error in errors])

    likeness = {replay: float(cosines(replay, [None])) for replay in _replays(declared, coarser, side)}
    best = max(likeness, key=likeness.__getitem__)
    if _is_dumped_so(replayer, region, declared, coarser):
        return 1 + likeness[best]
    is_proof = is_beyond_chance(likeness[best], lambda: cosines(best, range(policy.NOISE_SAMPLES)))
    return likeness[best] if is_proof else 0


def coarser_rounding(replayer: Replayer, region: Region, declared: Hypothesis) -> Hypothesis | None:
    """The hypothesis with the arithmetic that the port shows, if the region holds under it."""
    options = (replace(declared, arithmetic=option) for option in _options(replayer, region, declared.arithmetic))
    if len(replayer.segment(region).blocks) > MANY_BLOCKS:  # rounding is chaotic by then, so no replay is like the port
        options = (option for option in options if _is_dumped_so(replayer, region, declared, option))
    holding = [option for option in options if option != declared and _could_be(replayer, region, option)]
    likeness = {option: _likeness(replayer, region, declared, option) for option in holding}
    best = max(holding, key=likeness.__getitem__, default=None)
    return best if best and likeness[best] else None
