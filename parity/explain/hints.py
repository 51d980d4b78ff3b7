"""Where to look, when no known fault explains a gate. A hint is given only on evidence."""

import torch
from torch import Tensor

from voxgate.model.gates import EMBEDDED, MEL, Gate, inside
from voxgate.parity.measure import Measured, blame, distance
from voxgate.parity.measure.decoding import nearest_ids
from voxgate.parity.replay import Region, Replayer
from voxgate.parity.replay.executor import unchanged
from voxgate.parity.result import Convention


def _changes(mel: Tensor) -> Tensor:
    """Of loudness from frame to frame, but for the jumps to and from the padding, which any two clips share."""
    changes = mel.mean(1).diff().double().cpu()
    typical = changes[changes != 0].abs().median().nan_to_num(1)
    changes = changes.clamp(-3 * typical, 3 * typical)
    return changes / changes.norm().clamp(min=1e-30)


def _is_other_audio(found: Tensor, clean: Tensor) -> bool:
    """Whether it is smooth as a mel is, yet follows this clip's loudness at no offset in time."""
    if len(found) < 50 or not found.diff(dim=0).std() < 0.7 * found.std(0).mean():
        return False
    size = len(found) + len(clean)
    ours, theirs = (torch.fft.rfft(_changes(mel), size) for mel in (clean, found))
    return float(torch.fft.irfft(ours * theirs.conj(), size).max()) < 0.45


def _has_other_weights(replayer: Replayer, found: Tensor, clean: Tensor) -> bool:
    """A lookup has no arithmetic, so the right rows with slightly other values come from another table."""
    is_close = distance(found, clean).rel_l2 < 0.3
    return is_close and nearest_ids(replayer.case, found) == replayer.ids[: len(found)].tolist()


def to_declare(convention: Convention) -> str:
    return (
        f"It would fit under the wider limit of the convention {convention.id}, but its error does not show that one. "
        f"If the port has it, pass --allow {convention.id}."
    )


def for_unexplained(measured: Measured, region: Region, gate: Gate) -> str:
    replayer, evidence = measured.replayer, measured.gates[gate.name]
    if gate.step is not None:
        first_dumped = any(replayer.graph[name].step == 0 for name in measured.gates)
        first_holds = first_dumped and not blame.wrong_logits(measured, last_step=0)
        return "The first step holds, so look at the KV cache and its positions." if first_holds else ""
    if evidence.is_absurd:
        return "Its values are far too large: look for a read past a buffer, or memory that was never written."
    if gate.name not in (MEL, EMBEDDED) and len(replayer.segment(region).blocks) > 1:
        return "Dump the blocks before it to place the fault."
    found, (clean,) = replayer.found(region), replayer.replay(region, [unchanged])
    transposed = found.reshape(found.shape[::-1]).T
    if found.shape == clean.shape and distance(transposed, clean).rel_l2 <= (evidence.limit or 0):
        return "It is transposed: its values are right, but they lie in the order [width, time]."
    if gate.name == MEL and _is_other_audio(found, clean):
        return "Its loudness does not follow this clip's: was the dump made from other audio?"
    if gate.name == EMBEDDED and found.shape == clean.shape and _has_other_weights(replayer, found, clean):
        return "The ids are right, so the port has other weights. If they are quantised, pass --gguf or --weights."
    if inner := [part.name for part in inside(gate) if not region.stage.given and not gate.part]:
        return f"To place it at one operation, dump any of {', '.join(inner)}."
    return ""
