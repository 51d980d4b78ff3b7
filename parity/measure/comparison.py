"""A region's rows beside the reference's, and the evidence that this gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from voxgate.model.gates import EMBEDDED, Axis, Gate
from voxgate.parity import policy
from voxgate.parity.measure import distances
from voxgate.parity.measure.distances import Limits, distance
from voxgate.parity.reference import EMBEDDING, IDS, SAMPLES
from voxgate.parity.replay import Hypothesis, Region, Replayer
from voxgate.parity.result import Distance, Evidence


@dataclass(frozen=True)
class Comparison:
    """Of as many rows as both have."""

    found: Tensor
    clean: Tensor
    lengths: tuple[int, int]  # the port's and the reference's
    limits: Limits
    error: Distance
    isolated: bool = True  # if not, `clean` is from the reference's own pass

    @classmethod
    def of(cls, region: Region, found: Tensor, outputs: Sequence[Tensor]) -> "Comparison":
        """`outputs` are the region's rows in the exact variation, then in each imitation."""
        count = min(len(found), len(outputs[0]))
        clean, *imitations = (rows[:count] for rows in outputs)
        limits = Limits.derive(clean, imitations, each_row_alone=region.gate.axis is Axis.STEP)
        return cls(found[:count], clean, (len(found), len(outputs[0])), limits, distance(found[:count], clean))

    def row(self, n: int) -> "Comparison":
        found, clean = self.found[n : n + 1], self.clean[n : n + 1]
        return Comparison(found, clean, (1, 1), self.limits, distance(found, clean), self.isolated)

    @property
    def holds(self) -> bool:
        return self.lengths[0] == self.lengths[1] and self.limits.allow(self.error)


def compare(replayer: Replayer, region: Region, hypothesis: Hypothesis) -> Comparison:
    outputs = replayer.under(hypothesis, region).replay(region, hypothesis.variations)
    return Comparison.of(region, replayer.found(region), outputs)


def _is_exact_lookup(replayer: Replayer, gate: Gate, limits: Limits) -> bool:
    storage = replayer.case.reference.loader.storage
    return gate.name == EMBEDDED and not limits.noise and not (storage and storage.is_quantised(EMBEDDING))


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
        first_row, where = distances.whereabouts(at.found, at.clean, at.limits)
        return first_row, f"{at.limits.breach(at.error)} {where}"
    counted = f"It has {rows} of {full} {unit}s" if rows < full else f"It has {rows} {unit}s, not {full}"
    if wrong := distances.wrong_rows(at.found, at.clean, max(at.limits.row, policy.ROW_FLOOR)):
        return wrong[0], f"{counted}, wrong from {unit} {wrong[0]}."
    return len(at.found), f"{counted}, and {'all' if rows < full else 'the first'} {len(at.found)} agree."


def evidence_of(replayer: Replayer, region: Region, gate: Gate, at: Comparison, hypothesis: Hypothesis) -> Evidence:
    if not math.isfinite(at.error.rel_l2) and not at.clean.isfinite().all():
        return Evidence(gate.name, "The reference overflows on its input.")
    if _is_exact_lookup(replayer, gate, at.limits):
        at = replace(at, limits=Limits(0, 0))
    origin = _limit_origin(replayer, region, at, hypothesis)
    measured = Evidence(gate.name, "", at.error, at.limits.tensor, at.limits.row, origin, rows=len(at.found))
    if at.holds:
        return replace(measured, within_limits=True)
    first_row, message = _what_is_wrong(gate, at)
    return replace(measured, message=message, first_row=first_row, heat_map=distances.heat_map(at.found, at.clean))
