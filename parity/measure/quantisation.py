"""Which tokens the file's types change. That is shown and never judged, since it is no fault of the port."""

from dataclasses import replace

from voxgate.model.gates import HIDDEN
from voxgate.parity.measure.choices import token_choices
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.replay import Trace
from voxgate.parity.result import ChangedToken, ClipResult


def with_changed_tokens(clip: ClipResult, measured: Measured) -> ClipResult:
    replayer, generated = measured.replayer, measured.decoding.generated
    if not replayer.checkpoint_trace:
        return clip
    steps = min(len(replayer.tokens) + 1, len(generated or replayer.tokens))

    def best(trace: Trace) -> list[int]:
        return [choice.best for choice in token_choices(trace.case, replayer.declared, [trace[HIDDEN]], [0] * steps)]

    spell = replayer.case.reference.prompter.tokenizer.id_to_piece
    pairs = enumerate(zip(best(replayer.checkpoint_trace), best(replayer.trace), strict=True))
    changed = tuple(ChangedToken(step, spell(right), spell(other)) for step, (right, other) in pairs if right != other)
    return replace(clip, steps=steps, changed_tokens=changed)
