"""How far each known fault moves a stand-in, in bf16 limits: python -m benchmarks.stand_ins"""

import statistics

import torch

from benchmarks.common import benchmark
from tests.helpers import LONG, SHORT
from tests.kv_cache import CACHE_FAULTS, at_each_step
from voxgate import api
from voxgate.audio import load_audio
from voxgate.model.arithmetic import Arithmetic
from voxgate.model.gates import DEFAULT_STEPS, PROJECTED
from voxgate.parity.catalogue.listed import listed
from voxgate.parity.measure.deviation import Baseline
from voxgate.parity.measure.limits import Limits
from voxgate.parity.measure.search import greedy
from voxgate.parity.reference import IDS, Reference
from voxgate.parity.replay import Executor, Hypothesis, Trace
from voxgate.parity.replay.executor import plan
from voxgate.parity.replay.region import centred
from voxgate.parity.replay.storage import FileStorage
from voxgate.request import Request

BF16 = Hypothesis(Arithmetic.parse("bf16"))


def traced(name, clip):
    checkpoint = api.open_checkpoint(name)
    reference = Reference(checkpoint.files, checkpoint.hp, storage=FileStorage(checkpoint, None, None))
    case = reference.case(load_audio(clip), Request())
    trace = Trace(case)
    count = case.rules.expected_tokens(case.prompt, case.audio_tokens) or max(DEFAULT_STEPS)
    trace.decode(greedy(case, trace[PROJECTED], count), DEFAULT_STEPS)
    return trace


def shares(trace, stages, faults, prepared=lambda rows: rows):
    """Each fault's error after these stages, over the limit that imitated bf16 sets there."""
    origins = {name for stage in stages for name in stage.inputs} - {stage.gate for stage in stages}
    executor = Executor(trace.case, {name: trace[name] for name in origins}, [*BF16.variations, *faults])
    clean, *outputs = map(prepared, executor.result(stages))
    deviations = list(map(Baseline(clean).deviation, outputs))
    limits = Limits.derive(deviations[: -len(faults)], is_chaotic=len(stages) > 1)
    return [max(bound.share for bound in limits.bounds(one)) for one in deviations[-len(faults) :]]


def at_the_first_gate(trace):
    """By id, for the least visible form of each listed fault that changes the model."""
    case, found = trace.case, {}
    stages, by_stage = [*case.stages, case.head(DEFAULT_STEPS)], {}
    for form in listed(case):
        if stage := next((stage for stage in stages if form.reaches(case, stage)), None):
            by_stage.setdefault(stage, []).append(form)
    for stage, forms in by_stage.items():
        for form, share in zip(forms, shares(trace, [stage], forms), strict=True):
            found[form.fault.id] = min(share, found.get(form.fault.id, share))
    return {id: share for id, share in found.items() if share}


def at_the_logits(trace):
    """Each fault of the KV cache, from the audio embeddings on."""
    case = trace.case
    stages = [*plan(case.stages, {case.stages[-1].gate}, {PROJECTED, IDS}), case.head(DEFAULT_STEPS)]
    faults = [at_each_step(fault) for fault in CACHE_FAULTS.values()]
    return dict(zip(CACHE_FAULTS, shares(trace, stages, faults, centred), strict=True))


if __name__ == "__main__":
    names = [f"{kind}-{family}" for family in ("2507", "2602") for kind in ("tiny", "sharp")]
    with benchmark(__doc__, *names) as (_, parts, _), torch.no_grad():
        for name in parts:
            found = at_the_first_gate(traced(name, LONG))
            hidden = {id: round(share, 2) for id, share in found.items() if share <= 1}
            median = statistics.median(found.values())
            print(f"{name}: {len(found) - len(hidden)} of {len(found)} over the limit, median {median:.0f}. Under it:")
            print(f"  {hidden}")
            print("  cache:", {fault: round(share, 1) for fault, share in at_the_logits(traced(name, SHORT)).items()})
