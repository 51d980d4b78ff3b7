"""The gates: the named tensors at which a port is compared with the reference."""

import re
from collections.abc import Iterable

from voxgate.model.hparams import Hyperparameters

PROMPT, MEL, TOKENS, TEXT = "prompt.ids", "enc.mel.in", "tokens", "text"
LOGITS, STREAM_LOGITS = "dec.logits_raw", "stream.logits_raw"
DEFAULT_STEPS = range(9)

_LOGITS_NAME = re.compile(r"(?:dec|stream)\.logits_raw(?:\.gen([1-9][0-9]{0,5}))?")


def logits_gate(step: int, stream: bool = False) -> str:
    """The gate of the logits that predict generated token `step`."""
    return (STREAM_LOGITS if stream else LOGITS) + (f".gen{step}" if step else "")


def step_of(gate: str) -> int | None:
    found = _LOGITS_NAME.fullmatch(gate)
    return int(found[1] or 0) if found else None


def activation_gates(hp: Hyperparameters) -> list[str]:
    return [
        MEL,
        *(["enc.embedder.out"] if hp.family.streams else []),
        *(f"enc.block.{n}.out" for n in range(hp.encoder.layers)),
        "enc.out",
        "proj.out",
        "dec.token_emb",
        "dec.audio_injected",
        *(f"dec.block.{n}.out" for n in range(hp.decoder.layers)),
        "dec.out_before_head",
    ]


def gate_names(hp: Hyperparameters, stream: bool = False, steps: Iterable[int] = DEFAULT_STEPS) -> list[str]:
    """Every gate, in execution order."""
    modes = (False, True) if stream else (False,)
    logits = [logits_gate(step, streamed) for streamed in modes for step in sorted(steps)]
    return [PROMPT, *activation_gates(hp), *logits, TOKENS, TEXT]
