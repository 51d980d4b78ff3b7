"""When less work gives the same verdict. Every row of every gate is compared either way."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from voxgate.model.arithmetic import Arithmetic, Rounding
from voxgate.parity.measure.distances import ROW_FLOOR, TENSOR_FLOOR, Limits
from voxgate.parity.reference.stage import Stage
from voxgate.parity.replay.replayer import Segment
from voxgate.parity.replay.trace import Trace
from voxgate.parity.result import Distance, GateResult, Status
from voxgate.support import cache

_WELL_UNDER = 4  # leaves room for a stage that triples the error of its input
_CLEAR = 16  # times the row limit: a block that adds so much shows under any of the imitations' limits


def agrees(drift: Distance) -> bool:
    """Whether a gate is so close to the reference's own pass that there is no error left to isolate."""
    return drift.rel_l2 <= TENSOR_FLOOR / _WELL_UNDER and drift.worst_row <= ROW_FLOOR / _WELL_UNDER


def influence(trace: Trace, block: Stage, last: Stage, since: int) -> float:
    """What a block adds to a typical row of a later block's output."""
    update = (trace[block.gate] - trace[block.inputs[0]]).norm(dim=1)[since:]
    stream: Tensor = trace[last.gate].norm(dim=1)[since:]
    return float((update / stream).nanmedian().nan_to_num(0))


def narrower_limits_do(trace: Trace, segment: Segment, since: int, arithmetic: Arithmetic, limits: Limits) -> bool:
    """A gate that holds under these limits holds under the full ones. But those may leave open whether a block ran."""
    if all(arithmetic[stage.side] is Rounding.F32 for stage in segment.stages) or not segment.whole_blocks:
        return True
    block, *others = segment.whole_blocks
    return not others and block is segment.stages[-1] and influence(trace, block, block, since) > _CLEAR * limits.row


def remembered_pass(key: str, judge: Callable[[], GateResult]) -> GateResult:
    """A gate that passed is not judged again while nothing that it depends on changes."""
    fresh = []

    def write(folder: Path) -> None:
        fresh.append(judge())
        (folder / "result.json").write_text(json.dumps(asdict(fresh[0]) if fresh[0].status is Status.PASS else None))

    stored = json.loads((cache.entry("passes", key, write) / "result.json").read_text())
    if fresh or not stored:
        return fresh[0] if fresh else judge()
    return GateResult(**stored | {"status": Status.PASS, "error": Distance(**stored["error"]), "causes": ()})
