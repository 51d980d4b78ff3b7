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
from voxgate.parity.explain.search import MANY_BLOCKS, sampled_rows
from voxgate.parity.explain.signatures import NOISE_SAMPLES
from voxgate.parity.measure.distances import row_sizes
from voxgate.parity.replay.executor import Variation
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.imitation import HALVES
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.replayer import Comparison, Scene, Subject, every
from voxgate.parity.replay.rounding import Rounder, Seed, dithered

_SIGNIFICANT = 5  # times the spread by chance
_LEAST_LIKENESS, _SAME = 0.3, 0.9
Replay = Callable[[Seed], Variation]


def _options(scene: Scene, subject: Subject, declared: Arithmetic) -> Iterator[Arithmetic]:
    segment = scene.segment(subject)
    sides = [side for side in reversed(Side) if any(stage.side is side for stage in segment.stages)]
    # An exact replay of ARM's sums is too slow for many blocks.
    few_blocks = len(segment.blocks) <= 1
    if not few_blocks and Rounding.GGML_ARM in (declared[side] for side in sides):
        return
    for changed in [[side] for side in sides] + [sides] * (len(sides) > 1):
        for rounding in (Rounding.GGML, Rounding.F16, Rounding.BF16):
            yield replace(declared, **dict.fromkeys(changed, rounding))
    if few_blocks:  # the processor is the same for both sides
        on_arm = [side for side in Side if side in sides or declared[side].is_ggml]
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


def _replays(declared: Assumptions, coarser: Assumptions, side: Side) -> Iterator[Replay]:
    """That rounding everywhere, and in just the parts that ports often keep in 16 bits."""
    yield coarser.imitated

    def in_part(part: Callable[[Rounder], Patch], half: Rounder, seed: Seed) -> Variation:
        patch = part(partial(dithered, seed, half))
        return lambda case, stage: [patch] * (bool(stage.stack) and stage.side is side) + declared.exact(case, stage)

    if half := HALVES.get(coarser.arithmetic[side]):
        for part in (_kv_cache_alone, _ada_scales_alone, partial(_ada_scales_alone, fused_gelu=True)):
            yield partial(in_part, part, half)


def _is_dumped_so(scene: Scene, subject: Subject, declared: Assumptions, coarser: Assumptions) -> bool:
    """Whether the dump itself is in those 16 bits."""
    rounding, found = coarser.arithmetic[subject.gate.side], scene.found(subject)
    is_news = rounding in HALVES and rounding is not declared.arithmetic[subject.gate.side]
    return is_news and torch.equal(HALVES[rounding](found), found)


def _stride(scene: Scene, subject: Subject) -> int:
    """Rounding shows in every row."""
    return len(scene.found(subject)) // (sampled_rows(subject) or 1 << 30) | 1


def _could_be(scene: Scene, subject: Subject, coarser: Assumptions) -> bool:
    """Whether the subject holds under it. ARM's sums are slow to replay, so its error must also be of their size."""
    stride = _stride(scene, subject)
    outputs = scene.under(coarser, subject).replay(subject, coarser.variations, stride)
    at = Comparison.of(subject, every(stride, scene.found(subject)), outputs)
    is_on_arm = coarser.arithmetic[subject.gate.side] is Rounding.GGML_ARM
    return at.holds and not (is_on_arm and at.error.rel_l2 < at.limits.noise / 4)


def _likeness(scene: Scene, subject: Subject, declared: Assumptions, coarser: Assumptions) -> float:
    """How far the port's error is the very error of that rounding; 0 if no further than by chance.

    Any small fault fits under a wider limit. But only a port that rounds so will round the same values the same way.
    """
    side, stride = subject.gate.side, _stride(scene, subject)
    found = every(stride, scene.found(subject))
    clean, as_declared = scene.replay(subject, [declared.exact, declared.imitated(None)], stride)
    sizes = row_sizes(clean)[:, None]
    left = ((found - as_declared) / sizes).flatten()

    def cosines(replay: Replay, seeds: Iterable[Seed]) -> Tensor:
        outputs = scene.replay(subject, list(map(replay, seeds)), stride)
        errors = [((rows - clean) / sizes).flatten() for rows in outputs]
        return torch.stack([torch.cosine_similarity(left, error, 0, 1e-30) for error in errors])

    likeness = {replay: float(cosines(replay, [None])) for replay in _replays(declared, coarser, side)}
    best = max(likeness, key=likeness.__getitem__)
    if _is_dumped_so(scene, subject, declared, coarser):
        return 1 + likeness[best]
    if likeness[best] < _LEAST_LIKENESS:
        return 0
    by_chance = float(cosines(best, range(NOISE_SAMPLES)).square().mean().sqrt())
    return likeness[best] if likeness[best] > min(_SIGNIFICANT * by_chance, _SAME) else 0


def coarser_rounding(scene: Scene, subject: Subject, declared: Assumptions) -> Assumptions | None:
    """The assumptions with the arithmetic that the port shows, if the subject holds under it."""
    options = (replace(declared, arithmetic=option) for option in _options(scene, subject, declared.arithmetic))
    if len(scene.segment(subject).blocks) > MANY_BLOCKS:  # rounding is chaotic by then, so no replay is like the port
        options = (option for option in options if _is_dumped_so(scene, subject, declared, option))
    holding = [option for option in options if option != declared and _could_be(scene, subject, option)]
    likeness = {option: _likeness(scene, subject, declared, option) for option in holding}
    best = max(holding, key=likeness.__getitem__, default=None)
    return best if best and likeness[best] else None
