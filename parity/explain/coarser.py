"""Whether a gate fails only because the port rounds more coarsely than was declared, and how it rounds.

Any small fault fits under a wider limit. But only a port that rounds in some way will round the very same values in
the very same way. So each format is replayed in each place, on its true grid, and the one that leaves the least of the
port's error is kept if that error is like its own beyond chance. That is repeated until the gate holds.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model import arithmetic as a
from voxgate.model.arithmetic import PRESETS, Arithmetic, Format, Place, Rounding
from voxgate.model.gates import EMBEDDED, STEM, Side
from voxgate.parity import policy
from voxgate.parity.explain.search import MANY_BLOCKS, sampled_rows
from voxgate.parity.measure import compare, row_sizes
from voxgate.parity.reference import WHISPER_STEM
from voxgate.parity.replay import Hypothesis, Patch, Region, Replayer, Variation, strided
from voxgate.parity.replay.rounding import Rounder, Scaling, Seed, dithered, rounder_for

_ROUNDS = 3
_SIZE_RANGE = 6  # by which a rounding's error may be larger or smaller than the port's, to be worth a closer look
_BY_ROW = (a.INT8_ROW, *map(Format.in_blocks, (256, 128, 64, 32, 16)))
_ZERO_POINTS = [Scaling(), Scaling(steps=127.5), Scaling(has_zero_point=True)]
_CLOSER = 0.98  # of an earlier option's residual, to replace it
_SAME_VALUES = 1e-6  # of a row


@dataclass(frozen=True)
class _Option:
    hypothesis: Hypothesis
    replay: Callable[[Seed], Variation]

    @classmethod
    def of(cls, hypothesis: Hypothesis) -> "_Option":
        return cls(hypothesis, hypothesis.imitated)


def advice(arithmetic: Arithmetic) -> str:
    option = str(arithmetic)
    has_ten_bits = "=tf32" in option or "=f16" in option
    twins = "Here tf32 and f16 mean the same, since both keep 10 bits. " * has_ten_bits
    return f"{twins}The port rounds as {option} does. If that is meant, pass --arithmetic {option}."


def is_beyond_chance(likeness: float, on_other_grids: Callable[[], Tensor]) -> bool:
    if likeness < policy.LEAST_LIKENESS:
        return False
    by_chance = float(on_other_grids().square().mean().sqrt())
    return likeness > min(policy.SIGNIFICANT_LIKENESS * by_chance, policy.SAME_ROUNDING)


def _families(place: Place) -> list[Sequence[Format]]:
    """Formats whose errors are of about one size. Of two that fit equally well, the first is the usual one."""
    ten_bits = a.TF32 if place is Place.CONV else a.F16  # a GPU's convolutions default to TF32
    return [[ten_bits], [a.BF16], _BY_ROW, [a.INT8_TENSOR], [a.FP8]]


def _merged(known: Rounding, preset: Rounding) -> Rounding:
    """The preset, but for the places that are known to be coarser."""
    for place in Place:
        if known[place].bits < min(preset[place].bits, preset.results.bits):
            preset = preset.having(place, known[place])
    return preset


def _ada_scales_alone(rounded: Rounder, fused_gelu: bool) -> Patch:
    """That branch is all of a block that has no axis of time. In MLX, its GELU is rounded at each step."""

    def operate(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return rounded(original(rounded(x), *args, **kwargs)) if x.ndim == 2 else original(x, *args, **kwargs)

    def gelu(_: Any, x: Tensor, **__: Any) -> Tensor:
        return rounded(x * rounded(1 + rounded(torch.erf(rounded(x / math.sqrt(2)))))) / 2

    return Patch(calls={F.linear: operate, Tensor.add: operate, F.gelu: operate if fused_gelu else gelu})


class _Round:
    """Looks for one more setting than `known` has."""

    def __init__(self, replayer: Replayer, region: Region, known: Hypothesis) -> None:
        self.replayer, self.region, self.known = replayer, region, known
        self.segment = replayer.segment(region)
        self.sides = [side for side in reversed(Side) if any(stage.side is side for stage in self.segment.stages)]
        self._stride = len(replayer.found(region)) // (sampled_rows(region) or 1 << 30) | 1  # rounding is in every row

    @cached_property
    def _clean(self) -> Tensor:
        return self.replayer.replay(self.region, [self.known.exact], self._stride)[0]

    @cached_property
    def _error(self) -> Tensor:
        """The port's."""
        return self._relative(strided(self._stride, self.replayer.found(self.region)))

    def _relative(self, rows: Tensor) -> Tensor:
        return ((rows - self._clean) / row_sizes(self._clean).float()[:, None]).flatten()

    def _error_of(self, option: _Option, seed: Seed = None) -> Tensor:
        """A scale for a whole tensor depends on every row, so no sample of them will do for it."""
        arithmetic = option.hypothesis.arithmetic
        needs_all_rows = any(arithmetic[side][place] == a.INT8_TENSOR for side, place in product(Side, Place))
        (rows,) = self.replayer.replay(self.region, [option.replay(seed)], 1 if needs_all_rows else self._stride)
        return self._relative(strided(self._stride, rows) if needs_all_rows else rows)

    def _having(self, side: Side, rounding: Rounding) -> Hypothesis:
        return replace(self.known, arithmetic=self.known.arithmetic.having([side], rounding))

    def _has_its_size(self, option: _Option, seed: Seed = None) -> bool:
        ratio = float(self._error_of(option, seed).norm() / self._error.norm())
        return 1 / _SIZE_RANGE < ratio < _SIZE_RANGE

    def _places(self, side: Side) -> list[Place]:
        stages = [stage for stage in self.segment.stages if stage.side is side]
        has = {
            Place.CONV: any(stage.host in (STEM, WHISPER_STEM) for stage in stages),
            Place.KV: any(stage.stack for stage in stages),
        }
        return [place for place in (Place.CONV, Place.KV, Place.INPUTS, Place.RESULTS) if has.get(place, True)]

    def _families(self, place: Place) -> list[Sequence[Format]]:
        """Embeddings on an 8-bit grid come from a quantised table, unless the encoder's results are on it too."""
        encoders = self.known.arithmetic.enc.results
        is_lookup = self.region.gate.name == EMBEDDED
        return [one for one in _families(place) if not (is_lookup and one[0].is_scaled) or encoders in one]

    def _in_one_place(self, side: Side, place: Place) -> Iterator[_Option]:
        rounding = self.known.arithmetic[side]
        for family, is_piecewise in product(self._families(place), (True, False)):
            has_pieces = family == [a.INT8_TENSOR] or (place is Place.KV and family[0].is_scaled)
            is_finer = family[0].bits > min(rounding[place].bits, rounding.storage.bits)
            if is_finer or (is_piecewise and not has_pieces):
                continue
            scalings = _ZERO_POINTS if family[0].name.startswith("int8") else [self.known.scaling]
            scalings = [replace(scaling, is_piecewise=is_piecewise) for scaling in scalings]
            hypotheses = [self._having(side, rounding.having(place, format)) for format in family]
            options = [_Option.of(replace(one, scaling=scaling)) for one, scaling in product(hypotheses, scalings)]
            if self._has_its_size(options[0]):
                yield from options

    def _presets(self) -> Iterator[_Option]:
        arithmetic = self.known.arithmetic
        for side, name in product(self.sides, ("tf32", "ggml")):
            yield _Option.of(self._having(side, _merged(arithmetic[side], PRESETS[name])))
        if len(self.segment.blocks) <= 1:  # an exact replay of ARM's sums is too slow for more
            for side in (side for side in Side if side in self.sides or arithmetic[side].sums_attention_in_f16):
                arithmetic = arithmetic.having([side], _merged(arithmetic[side], PRESETS["ggml-arm"]))
            yield _Option.of(replace(self.known, arithmetic=arithmetic))

    def _in_the_ada_scales(self) -> Iterator[_Option]:
        """Ports often keep just these in 16 bits, and no place is narrower than `results` that covers them."""

        def replay(format: Format, fused_gelu: bool, seed: Seed) -> Variation:
            patch = _ada_scales_alone(partial(dithered, seed, rounder_for(format)), fused_gelu)
            return lambda case, stage: [patch] * (stage.stack is case.hp.decoder) + self.known.exact(case, stage)

        if self.replayer.case.rules.has_delay and any(block.side is Side.DECODER for block in self.segment.blocks):
            for format, fused_gelu in product((a.F16, a.BF16), (False, True)):
                rounding = self.known.arithmetic.dec.having(Place.RESULTS, format)
                yield _Option(self._having(Side.DECODER, rounding), partial(replay, format, fused_gelu))

    def _options(self) -> Iterator[_Option]:
        for side in self.sides:
            for place in self._places(side):
                yield from self._in_one_place(side, place)
        yield from (option for option in self._presets() if self._has_its_size(option, 0))
        yield from self._in_the_ada_scales()

    def _is_proved(self, option: _Option) -> bool:
        left = self._error - self._error_of(_Option.of(self.known))

        def cosines(seeds: Iterable[Seed]) -> Tensor:
            errors = (self._error_of(option, seed) for seed in seeds)
            return torch.stack([torch.cosine_similarity(left, error, 0, 1e-30) for error in errors])

        if (likeness := float(cosines([None]))) < policy.LEAST_LIKENESS:
            return False
        # Beside an outlier, small values become zero on any grid. Only the likeness beyond that counts.
        others = cosines(range(policy.NOISE_SAMPLES))
        shared = min(max(float(others.mean()), 0), policy.SAME_ROUNDING)
        beyond = is_beyond_chance((likeness - shared) / (1 - shared), lambda: (others - shared) / (1 - shared))
        return beyond or is_beyond_chance(likeness, lambda: others)

    def by_replay(self) -> Hypothesis | None:
        """Beyond a few blocks rounding is chaotic, and no replay is like the port."""
        if len(self.segment.blocks) > MANY_BLOCKS:
            return None
        best, least = None, math.inf
        for option in (option for option in self._options() if option.hypothesis.arithmetic != self.known.arithmetic):
            if (residual := float((self._error - self._error_of(option)).norm())) < _CLOSER * least:
                best, least = option, residual
        return best.hypothesis if best and self._is_proved(best) else None

    def _is_dumped_in(self, format: Format) -> bool:
        """Whether the port's own numbers lie on that grid. A step of decoding may have a scale of its own."""
        found = torch.cat([self.replayer.reader.rows(gate.name) for gate in self.region.gates])
        found = found[: len(self.replayer.case.prompt)] if self.region.gate.side is Side.DECODER else found
        moved = ((rounder_for(format, scaling)(found) - found).norm() for scaling in _ZERO_POINTS)
        return bool(min(moved) <= _SAME_VALUES * found.norm())

    def by_the_dump(self) -> Iterator[Hypothesis]:
        """On the gate's own side, and then on all that leads to it."""
        arithmetic = self.known.arithmetic
        formats = [format for family in self._families(Place.RESULTS) for format in family]
        coarser = [one for one in formats if one.bits <= arithmetic[self.region.gate.side].results.bits]
        for format, count in product(filter(self._is_dumped_in, coarser), range(len(self.sides))):
            widened = arithmetic
            for side in (side for side in self.sides[: count + 1] if format.bits < arithmetic[side].results.bits):
                widened = widened.having([side], _merged(arithmetic[side], Rounding(results=format)))
            if widened != arithmetic:
                yield replace(self.known, arithmetic=widened)


def coarser_rounding(replayer: Replayer, region: Region, declared: Hypothesis) -> Hypothesis | None:
    """The hypothesis with the arithmetic that the port shows, if the region holds under it."""

    def holds(hypothesis: Hypothesis) -> bool:
        return compare(replayer, region, hypothesis).holds

    known = declared
    for _ in range(_ROUNDS):
        search = _Round(replayer, region, known)
        dumped = (replace(one, scaling=declared.scaling) for one in search.by_the_dump())
        if shown := next(filter(holds, dumped), None):
            return shown
        if not (further := search.by_replay()):
            return None
        known = further
        if holds(plain := replace(known, scaling=declared.scaling)):
            return plain
    return None
