"""Evidence from a few rows, which clears most faults at a small part of the cost of all rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from voxgate.model.gates import MEL
from voxgate.parity import policy
from voxgate.parity.explain.signatures import GateSample, Replays, stride_for, variations
from voxgate.parity.measure import Measured
from voxgate.parity.reference import ALL_LOGITS
from voxgate.parity.replay import Executor, Form, Hypothesis, Patch, Region, Replayer, Variation, strided
from voxgate.support import cache

_ROWS = 48
_FIRST_TOKENS = Patch(attributes={"slices": lambda slices: slices[:4]})  # of the head


def applies_to(replayer: Replayer, region: Region) -> bool:
    is_cheap = region.gate.is_activation or not replayer.segment(region).blocks
    return replayer.shortcuts and is_cheap and not region.has_wrong_length


def _on_first_tokens(variation: Variation) -> Variation:
    return lambda case, stage: variation(case, stage) + [_FIRST_TOKENS] * (stage.gate == ALL_LOGITS)


def _cached_changes(
    measured: Measured, region: Region, hypothesis: Hypothesis, forms: Sequence[Form], stride: int
) -> list[Tensor]:
    """What each imitation and each form changes in the reference's own pass. That holds for any port close to it."""
    trace, segment = measured.replayer.trace, measured.replayer.segment(region)

    def build(folder: Path) -> None:
        executor = Executor(trace.case, {name: trace[name] for name in segment.origin}, variations(hypothesis, forms))
        clean, *others = executor.result(segment.stages, region.strided(stride))
        np.savez(folder / "changes.npz", *((rows - clean).cpu().numpy() for rows in others))

    case, code = trace.case, cache.digest_code(Path(__file__).parent, Path(__file__).parents[1] / "catalogue")
    rounding = hypothesis.arithmetic, sorted(hypothesis.conventions)
    asked = rounding, [form.label for form in forms], segment.origin, region.strided(stride)
    key = cache.digest(code, trace.key(region.gate.name), len(case.samples), case.delay, case.streamed, asked)
    with np.load(cache.entry("signatures", key, build) / "changes.npz") as changes:
        return [torch.from_numpy(rows).to(case.reference.device) for rows in changes.values()]


def sample(measured: Measured, region: Region, hypothesis: Hypothesis, forms: Sequence[Form]) -> GateSample:
    replayer = measured.replayer.under(hypothesis, region)
    found = replayer.found(region)
    # Some faults of the mel touch only the frames at its edges and seams.
    stride = max(stride_for(found), 1 if MEL in replayer.segment(region).names else len(found) // _ROWS | 1)
    if region.gate.is_activation and hypothesis == replayer.declared and replayer.trace_stands_in(region):
        (clean,) = replayer.replay(region, [hypothesis.exact], stride)
        outputs = [clean + change for change in _cached_changes(measured, region, hypothesis, forms, stride)]
    else:
        clean, *outputs = replayer.replay(region, list(map(_on_first_tokens, variations(hypothesis, forms))), stride)
    faulty = dict(zip(forms, outputs[policy.NOISE_SAMPLES :], strict=True))
    found = region.centred(strided(stride, found)[:, : clean.shape[1]])
    replays = Replays(found, clean, outputs[: policy.NOISE_SAMPLES], faulty)
    return GateSample(region.gate.name, replays)
