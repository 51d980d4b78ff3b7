"""Compare a gate on the port's own input, with only as much of the reference and its imitations as that takes.

Every row is compared either way. With shortcuts, a gate that agrees with the reference's own pass is not isolated, and
no further imitation is run once a gate holds, since each can only widen its limits. A gate that passed is not judged
again while nothing that it depends on changes.
"""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from voxgate.model.arithmetic import FLOAT32
from voxgate.model.gates import EMBEDDED
from voxgate.parity import policy
from voxgate.parity.measure.comparison import Comparison, evidence_of, settled
from voxgate.parity.measure.deviation import Baseline
from voxgate.parity.measure.distances import distance
from voxgate.parity.reference import Stage
from voxgate.parity.replay import Region, Replayer, Trace
from voxgate.parity.replay.replayer import Group
from voxgate.parity.replay.trace import digest_rows
from voxgate.parity.result import Distance, Evidence
from voxgate.support import cache


def agrees(drift: Distance | None) -> bool:
    """Whether a gate is so close to the reference's own pass that there is no error left to isolate."""
    if drift is None:
        return False
    return policy.WELL_UNDER * max(drift.rel_l2 / policy.TENSOR_FLOOR, drift.worst_row / policy.ROW_FLOOR) <= 1


def influence(trace: Trace, block: Stage, last: Stage, since: int) -> float:
    """What a block adds to a typical row of a later block's output."""
    update = (trace[block.gate] - trace[block.inputs[0]]).norm(dim=1)[since:]
    stream: Tensor = trace[last.gate].norm(dim=1)[since:]
    return float((update / stream).nanmedian().nan_to_num(0))


def _suffices(replayer: Replayer, region: Region, at: Comparison) -> bool:
    """Whether further imitations would change nothing. Wider limits may leave open whether a block ran."""
    if not at.holds:
        return False
    if region.gate.name == EMBEDDED:  # its floor is zero, unless an imitation rounds it
        return not at.error.max_abs or bool(at.limits.row_noises.any())
    segment = replayer.segment(region)
    in_float32 = all(replayer.declared.arithmetic[stage.side] == FLOAT32 for stage in segment.stages)
    if in_float32 or not segment.whole_blocks:
        return True
    block, *others = segment.whole_blocks
    if others or block is not segment.stages[-1]:
        return False
    return influence(replayer.trace, block, block, region.since) > policy.CLEAR_INFLUENCE * at.limits.row


def _isolated(replayer: Replayer, region: Region, reference_output: Tensor) -> Comparison:
    def outputs(group: Group) -> list[Tensor]:
        return [region.centred(rows[region.rows]) for rows in replayer.carried(group, region.stage)]

    first, *others = replayer.groups
    from_the_audio = replayer.trace_stands_in(region) and not replayer.port_inputs(region)
    at = Comparison.of(replayer, region, [reference_output] if from_the_audio else outputs(first))
    for group in others:
        if not _suffices(replayer, region, at):
            at = at.widened(outputs(group))
    return settled(replayer, region, replayer.declared, at)


def _with_the_trace(
    replayer: Replayer, region: Region, found: Tensor, reference_output: Tensor, drift: Distance
) -> Comparison | None:
    at = Comparison(found, Baseline(reference_output), (len(found), len(reference_output)), drift, isolated=False)
    return at if replayer.trace_stands_in(region) and _suffices(replayer, region, at) else None


def _remembered(key: str, measure: Callable[[], Evidence]) -> Evidence:
    fresh = []

    def write(folder: Path) -> None:
        fresh.append(measure())
        (folder / "result.json").write_text(json.dumps(asdict(fresh[0]) if fresh[0].within_limits else None))

    stored = json.loads((cache.entry("passes", key, write) / "result.json").read_text())
    if fresh or not stored:
        return fresh[0] if fresh else measure()
    figures = {name: stored[name] for name in ("name", "limit", "row_limit", "limit_origin", "share_of_limits", "rows")}
    return Evidence(**figures, error=Distance(**stored["error"]), within_limits=True)


def measure_activation(
    replayer: Replayer, region: Region, found: Tensor, reference_output: Tensor, drift: Distance | None
) -> Evidence:
    """`reference_output` is the gate in the reference's own pass, and `drift` the port's distance from that."""
    declared, wanted = replayer.declared, reference_output[region.rows]

    def isolate() -> Evidence:
        return evidence_of(replayer, region, region.gate, _isolated(replayer, region, wanted), declared)

    if region.has_wrong_length or not (replayer.shortcuts and replayer.is_in_step):
        return isolate()
    if drift and agrees(drift) and (at := _with_the_trace(replayer, region, found, wanted, drift)):
        return evidence_of(replayer, region, region.gate, at, declared)
    rounding = declared.arithmetic[region.gate.side], declared.arithmetic.enc, sorted(declared.conventions)
    port = replayer.history, region.stage.given, region.rows, digest_rows(found), len(declared.variations)
    key = cache.digest(replayer.trace.key(region.gate.name), rounding, replayer.case.streamed, port)
    return _remembered(key, isolate)


def compare_logits(replayer: Replayer, region: Region, reference_output: Tensor) -> Comparison:
    found, wanted = replayer.found(region), region.centred(reference_output)
    all_agree = all(agrees(distance(*pair)) for pair in zip(found.split(1), wanted.split(1), strict=True))
    at = all_agree and _with_the_trace(replayer, region, found, wanted, distance(found, wanted))
    return at or _isolated(replayer, region, wanted)
