"""From a comparison to a gate's result."""

import math
from dataclasses import replace

from voxgate.model.gates import EMBEDDED, Axis, Gate
from voxgate.parity.measure import distances
from voxgate.parity.measure.distances import MARGIN, TENSOR_FLOOR, Limits
from voxgate.parity.reference.model import IDS, SAMPLES
from voxgate.parity.reference.weights import EMBEDDING
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Comparison, Scene, Subject
from voxgate.parity.result import GateResult, Status


def _is_exact_lookup(scene: Scene, gate: Gate, limits: Limits) -> bool:
    storage = scene.case.reference.loader.storage
    return gate.name == EMBEDDED and not limits.noise and not (storage and storage.is_quantised(EMBEDDING))


def _limit_origin(scene: Scene, subject: Subject, at: Comparison, assumed: Assumptions) -> str:
    limits = at.limits
    if not limits.tensor:
        return "exact: a lookup"
    if not at.isolated:
        return "the float32 floor; met all the way from the audio"
    origin = scene.under(assumed, subject).segment(subject).origin
    starts = ["the audio" if name == SAMPLES else name for name in origin if name != IDS]
    imitated = f"{MARGIN} times the error of imitated {assumed.arithmetic} rounding ({limits.noise:.1e})"
    basis = "the float32 floor" if limits.tensor == TENSOR_FLOOR else imitated
    return f"{basis}; recomputed from {' and '.join(starts) or 'the ids'}"


def _of_wrong_length(gate: Gate, at: Comparison) -> tuple[int, str]:
    (rows, full), unit = at.lengths, "frame" if gate.axis is Axis.MEL_FRAME else "row"
    counted = f"Has {rows} of {full} {unit}s" if rows < full else f"Has {rows} {unit}s, not {full}"
    if wrong := distances.wrong_rows(at.found, at.clean, max(at.limits.row, distances.ROW_FLOOR)):
        return wrong[0], f"{counted}, wrong from {unit} {wrong[0]}."
    return len(at.found), f"{counted}, and {'all' if rows < full else 'the first'} {len(at.found)} agree."


def grade(scene: Scene, subject: Subject, gate: Gate, at: Comparison, assumed: Assumptions) -> GateResult:
    if not math.isfinite(at.error.rel_l2) and not at.clean.isfinite().all():
        return GateResult(gate.name, Status.FAIL, "The reference overflows on its input.")
    if _is_exact_lookup(scene, gate, at.limits):
        at = replace(at, limits=Limits(0, 0, 0, 0))
    limits, error, origin = at.limits, at.error, _limit_origin(scene, subject, at, assumed)
    result = GateResult(gate.name, Status.PASS, "", error, limits.tensor, limits.row, origin, rows=len(at.found))
    if at.holds:
        return result
    first_row: int | None
    if at.lengths[0] != at.lengths[1]:
        first_row, message = _of_wrong_length(gate, at)
    else:
        first_row, where = distances.whereabouts(at.found, at.clean, limits)
        message = f"{limits.breach(error)} {where}"
    heat_map = distances.heat_map(at.found, at.clean)
    return replace(result, status=Status.FAIL, message=message, first_row=first_row, heat_map=heat_map)


def grade_all(scene: Scene, subject: Subject, at: Comparison, assumed: Assumptions) -> list[GateResult]:
    """A result for each of the subject's gates."""
    if subject.gate.is_activation:
        return [grade(scene, subject, subject.gate, at, assumed)]
    return [grade(scene, subject, gate, at.row(n), assumed) for n, gate in enumerate(subject.gates)]
