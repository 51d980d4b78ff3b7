"""A region's rows beside the reference's, and the evidence that this gives.

A few imitations settle most gates. But noise can be in effect one random number, and then a right port is a few times
in a hundred over three times the worst of three draws. So a gate that does not hold gets further imitations, until it
holds or chance is ruled out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from voxgate.model.gates import EMBEDDED, Axis, Gate
from voxgate.parity import policy
from voxgate.parity.measure import distances
from voxgate.parity.measure.deviation import Baseline, Deviation
from voxgate.parity.measure.limits import Bound, Limits, is_steady
from voxgate.parity.reference import EMBEDDING, IDS, SAMPLES
from voxgate.parity.replay import Hypothesis, Region, Replayer, strided
from voxgate.parity.result import Distance, Evidence


@dataclass(frozen=True)
class Comparison:
    """Of as many rows as both have."""

    found: Tensor
    baseline: Baseline
    lengths: tuple[int, int]  # the port's and the reference's
    distance: Distance  # with no row discounted
    limits: Limits = field(default_factory=lambda: Limits.derive([]))
    imitations: tuple[Deviation, ...] = ()
    is_chaotic: bool = False
    each_row_alone: bool = False  # as the logits of several steps are judged
    isolated: bool = True  # if not, `clean` is from the reference's own pass

    @classmethod
    def of(cls, replayer: Replayer, region: Region, outputs: Sequence[Tensor], stride: int = 1) -> "Comparison":
        """`outputs` are the region's rows in the exact variation, then in each imitation."""
        (clean, *imitated), found, start = outputs, strided(stride, replayer.found(region)), replayer.start(region)
        lengths, count = (len(found), len(clean)), min(len(found), len(clean))
        baseline = Baseline(clean[:count], None if start is None else strided(stride, start)[:count])
        at = cls(found[:count], baseline, lengths, distances.distance(found[:count], baseline.clean))
        is_chaotic = len(replayer.segment(region).blocks) > 1
        return replace(at, is_chaotic=is_chaotic, each_row_alone=region.gate.axis is Axis.STEP).widened(imitated)

    def widened(self, imitated: Sequence[Tensor]) -> "Comparison":
        """With these further imitations. One that overflows must not allow everything."""
        usable = (rows[: len(self.found)] if rows.isfinite().all() else self.clean for rows in imitated)
        imitations = (*self.imitations, *map(self.baseline.deviation, usable))
        return replace(self, imitations=imitations, limits=Limits.derive(imitations, self.is_chaotic))

    def beside(self, clean: Tensor) -> "Comparison":
        """The port's rows beside other ones, under the same limits."""
        return replace(self, baseline=Baseline(clean), distance=distances.distance(self.found, clean))

    def row(self, n: int) -> "Comparison":
        found, clean = self.found[n : n + 1], self.clean[n : n + 1]
        imitations = tuple(one.row(n) for one in self.imitations)
        limits, distance = Limits.derive(imitations, least_noise=self.limits.noise), distances.distance(found, clean)
        alone = replace(self, found=found, baseline=Baseline(clean), lengths=(1, 1), each_row_alone=False)
        return replace(alone, distance=distance, limits=limits, imitations=imitations)

    @property
    def clean(self) -> Tensor:
        return self.baseline.clean

    @cached_property
    def deviation(self) -> Deviation:
        return self.baseline.deviation(self.found)

    @cached_property
    def bounds(self) -> list[Bound]:
        """Without imitations no row is discounted and no trend has a limit, so the distance says all."""
        if self.imitations:
            return self.limits.bounds(self.deviation)
        return self.limits.on_sizes(self.distance.rel_l2, self.distance.worst_row)

    @property
    def error(self) -> Distance:
        tensor, row, *_ = self.bounds
        return replace(self.distance, rel_l2=tensor.error, worst_row=row.error)

    @cached_property
    def share_of_limits(self) -> float:
        """Of the statistic that is nearest to its limit, or furthest over it."""
        if self.each_row_alone:
            return max(self.row(n).share_of_limits for n in range(len(self.found)))
        return max(bound.share for bound in self.bounds)

    @property
    def holds(self) -> bool:
        return self.lengths[0] == self.lengths[1] and self.share_of_limits <= 1

    @property
    def wrong_rows(self) -> list[int]:
        """Those that are over the limit for a row, or else those that stand out from the noise."""
        over = self.limits.for_a_row(self.deviation) > self.limits.row
        over = over if over.any() else self.limits.for_the_tensor(self.deviation) > self.limits.tensor
        return over.nonzero().flatten().tolist()

    @property
    def may_be_chance(self) -> bool:
        """Whether it is over its limits, but further imitations could show that rounding goes so far."""
        if self.holds or self.lengths[0] != self.lengths[1]:
            return False
        if self.each_row_alone:
            return any(self.row(n).may_be_chance for n in range(len(self.found)))
        is_one_chaotic_row = self.is_chaotic and len(self.found) == 1  # whose noise may be far larger once in a while
        if self.bounds[0].share > 1 and is_steady(self.imitations) and not is_one_chaotic_row:
            return False
        return policy.MARGIN * self.share_of_limits < policy.ODDS ** (1 / len(self.imitations))


def settled(replayer: Replayer, region: Region, hypothesis: Hypothesis, at: Comparison) -> Comparison:
    """With as many further imitations as it takes to tell a fault from an unlucky draw."""
    while at.may_be_chance and (further := hypothesis.imitations[len(at.imitations) :]):
        at = at.widened(replayer.replay(region, further[: policy.IMITATIONS]))
    return at


def compare(replayer: Replayer, region: Region, hypothesis: Hypothesis) -> Comparison:
    replayer = replayer.under(hypothesis, region)
    at = Comparison.of(replayer, region, replayer.replay(region, hypothesis.variations))
    return settled(replayer, region, hypothesis, at)


def _is_exact_lookup(replayer: Replayer, gate: Gate, limits: Limits) -> bool:
    storage = replayer.case.reference.loader.storage
    return gate.name == EMBEDDED and not limits.row_noises.any() and not (storage and storage.is_quantised(EMBEDDING))


def _limit_origin(replayer: Replayer, region: Region, at: Comparison, hypothesis: Hypothesis) -> str:
    if not at.limits.tensor:
        return "exact: a lookup"
    if not at.isolated:
        return "the float32 floor; met all the way from the audio"
    origin = replayer.under(hypothesis, region).segment(region).origin
    starts = ["the audio" if name == SAMPLES else name for name in origin if name != IDS]
    imitated = f"{policy.MARGIN} times the error of imitated {hypothesis.arithmetic} rounding ({at.limits.noise:.1e})"
    basis = "the float32 floor" if at.limits.tensor == policy.TENSOR_FLOOR else imitated
    return f"{basis}; recomputed from {' and '.join(starts) or 'the ids'}"


def _what_is_wrong(gate: Gate, at: Comparison) -> tuple[int | None, str]:
    """The first wrong row, and a description."""
    (rows, full), unit = at.lengths, "frame" if gate.axis is Axis.MEL_FRAME else "row"
    if rows == full:
        first_row, where = distances.whereabouts(at.found, at.clean, at.wrong_rows)
        return first_row, f"{next(bound for bound in at.bounds if bound.share > 1)} {where}"
    counted = f"It has {rows} of {full} {unit}s" if rows < full else f"It has {rows} {unit}s, not {full}"
    if wrong := distances.wrong_rows(at.found, at.clean, max(at.limits.above_noise, policy.ROW_FLOOR)):
        return wrong[0], f"{counted}, wrong from {unit} {wrong[0]}."
    return len(at.found), f"{counted}, and {'all' if rows < full else 'the first'} {len(at.found)} agree."


def evidence_of(replayer: Replayer, region: Region, gate: Gate, at: Comparison, hypothesis: Hypothesis) -> Evidence:
    if not math.isfinite(at.error.rel_l2) and not at.clean.isfinite().all():
        return Evidence(gate.name, "The reference overflows on its input.")
    if _is_exact_lookup(replayer, gate, at.limits):
        at = replace(at, limits=Limits(0, 0))
    origin = _limit_origin(replayer, region, at, hypothesis)
    measured = Evidence(gate.name, "", at.error, at.limits.tensor, at.limits.row, origin)
    measured = replace(measured, share_of_limits=at.share_of_limits, rows=len(at.found))
    if at.holds:
        return replace(measured, within_limits=True)
    first_row, message = _what_is_wrong(gate, at)
    return replace(measured, message=message, first_row=first_row, heat_map=distances.heat_map(at.found, at.clean))
