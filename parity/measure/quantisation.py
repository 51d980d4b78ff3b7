"""Which tokens the file's types change. That is shown and never judged, since it is no fault of the port."""

from dataclasses import replace

from voxgate.model.gates import HIDDEN, TOKENS
from voxgate.parity.measure.choices import weigh
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.replay.trace import Trace
from voxgate.parity.result import ChangedToken, ClipResult


def with_changed_tokens(clip: ClipResult, measured: Measured) -> ClipResult:
    traces, declared, generated = measured.recomputer.traces, measured.recomputer.declared, measured.decoding.generated
    if not traces.exact or TOKENS not in (result.name for result in clip.gates):
        return clip
    steps = min(len(measured.scene.tokens) + 1, len(generated or measured.scene.tokens))

    def best(trace: Trace) -> list[int]:
        return [choice.best for choice in weigh(trace.case, declared, [trace[HIDDEN]], [0] * steps)]

    spell = traces.stored.case.reference.prompter.tokenizer.id_to_piece
    pairs = enumerate(zip(best(traces.exact), best(traces.stored), strict=True))
    changed = tuple(ChangedToken(step, spell(right), spell(other)) for step, (right, other) in pairs if right != other)
    return replace(clip, steps=steps, changed_tokens=changed)
