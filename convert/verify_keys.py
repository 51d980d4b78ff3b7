"""Where a file's keys and tokens differ from those that its checkpoint gives, or from those that were written."""

import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.metadata import model_keys
from voxgate.files import stamps
from voxgate.files.findings import Finding
from voxgate.files.gguf_file import Strings
from voxgate.files.gguf_header import value_type
from voxgate.files.model_files import ModelFiles
from voxgate.model.gates import MEL, PROJECTED, PROMPT, TOKENS, Side, block_gate

# By the first of these that is part of a key's name.
_FIRST_GATES = {
    "eos_token": TOKENS,
    **dict.fromkeys(("tokenizer.", "token_id", "delay"), PROMPT),
    "stt.frontend.": MEL,
    ".project": PROJECTED,
    **dict.fromkeys((".encoder.", "clip."), block_gate(Side.ENCODER, 0)),
    "": block_gate(Side.DECODER, 0),
}


def _difference(found: Any, wanted: Any) -> str | None:
    """As words that follow the key's name."""
    if not isinstance(found, Strings | np.ndarray | list):
        shown = [f"{value:.7g}" if type(value) is float else reprlib.repr(value) for value in (found, wanted)]
        return None if found == wanted else " is {}, but the checkpoint has {}".format(*shown)
    if len(found) != len(wanted):
        return f" has {len(found)} entries, but the checkpoint gives {len(wanted)}"
    wrong = ((n, a, b) for n, (a, b) in enumerate(zip(found, wanted, strict=True)) if a != b)
    return next((": entry {} is {!r}, but the checkpoint gives {!r}".format(*entry) for entry in wrong), None)


def key_findings(model: ModelFiles, checkpoint: Checkpoint) -> Iterator[Finding]:
    for holder, file in model.files.items():
        stated = model.layout.stated_keys(file)
        for key, wanted in model_keys(checkpoint, model.layout, holder).items():
            gate = next(gate for part, gate in _FIRST_GATES.items() if part in key)
            if key not in stated:
                yield Finding(gate, f"key {key} is missing")
            elif key in file.keys and file.key_types[key] != value_type(wanted):
                yield Finding(gate, f"key {key} has GGUF type {file.key_types[key]}, not {value_type(wanted):d}")
            elif difference := _difference(stated[key], wanted):
                yield Finding(gate, f"key {key}{'' if key in file.keys else ' is missing, so it'}{difference}")
    yield from (Finding(MEL, setting) for setting in model.layout.unstated(checkpoint.hp))


def changed_keys(model: ModelFiles) -> Iterator[Finding]:
    """All that can be told without the checkpoint."""
    for file in filter(stamps.keys_were_changed, model.files.values()):
        yield Finding(
            MEL,
            f"the keys of {file.path.name} do not match their digest: one changed after the file was written. "
            "With --source, verify compares each key with the checkpoint",
        )
