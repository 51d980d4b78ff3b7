"""Evidence from a few rows, which clears most faults at a small part of the cost of all rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from voxgate.model.gates import MEL
from voxgate.parity.explain.signatures import NOISE_SAMPLES, Replays, Sample, stride_for, variations
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.reference.model import ALL_LOGITS
from voxgate.parity.replay.executor import Executor, Variation
from voxgate.parity.replay.forms import Form
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.replayer import Scene, Subject, every
from voxgate.support import cache

_ROWS = 48
_FIRST_TOKENS = Patch(attributes={"slices": lambda slices: slices[:4]})  # of the head


def can_be_sketched(scene: Scene, subject: Subject) -> bool:
    return not subject.misfit and (subject.gate.is_activation or not scene.segment(subject).blocks)


def _on_first_tokens(variation: Variation) -> Variation:
    return lambda case, stage: variation(case, stage) + [_FIRST_TOKENS] * (stage.gate == ALL_LOGITS)


def _cached_changes(
    measured: Measured, subject: Subject, assumed: Assumptions, forms: Sequence[Form], stride: int
) -> list[Tensor]:
    """What each imitation and each form changes in the reference's own pass. That holds for any port close to it."""
    trace, segment = measured.recomputer.traces.stored, measured.scene.segment(subject)

    def build(folder: Path) -> None:
        executor = Executor(trace.case, {name: trace[name] for name in segment.origin}, variations(assumed, forms))
        clean, *others = executor.result(segment.stages, subject.every(stride))
        np.savez(folder / "changes.npz", *((rows - clean).cpu().numpy() for rows in others))

    case, code = trace.case, cache.digest_code(Path(__file__).parent)
    rounding = assumed.arithmetic, sorted(assumed.conventions)
    asked = rounding, [form.label for form in forms], segment.origin, subject.every(stride)
    key = cache.digest(code, trace.key(subject.gate.name), len(case.samples), case.delay, case.streamed, asked)
    with np.load(cache.entry("signatures", key, build) / "changes.npz") as changes:
        return [torch.from_numpy(rows).to(case.reference.device) for rows in changes.values()]


def sketch(measured: Measured, subject: Subject, assumed: Assumptions, forms: Sequence[Form]) -> Sample:
    scene, recomputer = measured.scene.under(assumed, subject), measured.recomputer
    found = scene.found(subject)
    # Some faults of the mel touch only the frames at its edges and seams.
    stride = max(stride_for(found), 1 if MEL in scene.segment(subject).names else len(found) // _ROWS | 1)
    if subject.gate.is_activation and assumed == recomputer.declared and recomputer.trace_stands_in(scene, subject):
        (clean,) = scene.replay(subject, [assumed.exact], stride)
        outputs = [clean + change for change in _cached_changes(measured, subject, assumed, forms, stride)]
    else:
        clean, *outputs = scene.replay(subject, list(map(_on_first_tokens, variations(assumed, forms))), stride)
    faulty = dict(zip(forms, outputs[NOISE_SAMPLES:], strict=True))
    replays = Replays(every(stride, found)[:, : clean.shape[1]], clean, outputs[:NOISE_SAMPLES], faulty)
    return Sample(subject.gate.name, replays)
