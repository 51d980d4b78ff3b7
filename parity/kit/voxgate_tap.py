"""Dumps a port's gates for voxgate, from NumPy, PyTorch or MLX. It needs only NumPy. MIT licence.

tap = Tap(folder)                         # clears what a tap wrote there before
tap.output("enc.out", encoder.norm)       # each call of that module adds its rows
tap.rows("enc.mel.in", mel)               # or add them yourself, as [..., time, width]
tap.logits(logits)                        # once for each generated token
tap.ids("tokens", tokens)
tap.text(text)
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

_WRITTEN = ".voxgate-tap"  # lists the files that a run wrote, one on each line
_LATE_STEPS = (15, 23, 31)


def as_array(tensor: Any) -> np.ndarray:
    """In float32. NumPy has no bfloat16, so the tensor's own library does the cast."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().float().cpu().numpy()
    elif type(tensor).__module__.startswith("mlx"):
        tensor = tensor.astype(sys.modules["mlx.core"].float32)
    return np.array(tensor, "<f4")


def watch(module: Any, observe: Callable[..., object]) -> None:
    """Call `observe(output, *inputs)` after each call of a module. An input may have been passed by name."""

    # MLX has no hooks, and Python looks `__call__` up on the class, so the module gets a class of its own.
    class Watched(type(module)):  # type: ignore[misc]
        @wraps(type(module).__call__)  # some ports read the signature
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            output = super().__call__(*args, **kwargs)
            observe(output[0] if isinstance(output, tuple) else output, *args, *kwargs.values())
            return output

    module.__class__ = Watched


class Tap:
    def __init__(self, folder: str | os.PathLike[str], streamed: bool = False, last_step: int = 8) -> None:
        """`streamed` is for a port that decodes as the audio arrives. The logits of each step up to `last_step` are
        kept, and those of a few later steps, at which some faults of a KV cache first show.
        """
        self.folder, self.streamed, self.last_step = Path(folder), streamed, last_step
        self._shapes: dict[str, list[int]] = {}
        self._begun: set[str] = set()
        self._next_step = 0
        self.folder.mkdir(parents=True, exist_ok=True)
        written = self.folder / _WRITTEN
        for name in filter(None, written.read_bytes().splitlines()) if written.exists() else ():
            (self.folder / Path(os.fsdecode(name)).name).unlink(missing_ok=True)
        written.write_text("")

    def _begin(self, name: str) -> None:
        """List a file for the next run to clear. One that is there already is somebody else's."""
        if not name.isprintable() or "/" in name or "\\" in name:
            raise ValueError(f"{name!r} cannot be the name of a gate's file.")
        if os.path.lexists(self.folder / name):
            raise FileExistsError(f"{self.folder / name} exists, and no tap wrote it. Dump into an empty folder.")
        with (self.folder / _WRITTEN).open("ab") as written:
            written.write(os.fsencode(name) + b"\n")
        self._begun.add(name)

    def _write(self, name: str, content: bytes, append: bool = True) -> None:
        if name not in self._begun:
            self._begin(name)
        with (self.folder / name).open("ab" if append else "wb") as file:
            file.write(content)

    def rows(self, gate: str, tensor: Any) -> None:
        """Add rows to a gate. Leading axes are joined. Give the mel as [frames, mels] too."""
        values = as_array(tensor)
        width = values.shape[-1]
        shape = self._shapes.setdefault(gate, [0, width])
        if width != shape[1]:
            raise ValueError(f"{gate} had rows of {shape[1]} values, and now has rows of {width}.")
        shape[0] += values.size // width
        self._write(f"{gate}.json", json.dumps({"shape": shape}).encode(), append=False)
        self._write(f"{gate}.f32", values.tobytes())

    def output(self, gate: str, module: Any) -> None:
        """Add what the module returns, at each call from now on."""
        watch(module, lambda output, *_: self.rows(gate, output))

    def input(self, gate: str, module: Any) -> None:
        """Likewise its first input."""
        watch(module, lambda _, first, *__: self.rows(gate, first))

    def ids(self, gate: str, ids: Any) -> None:
        """For "prompt.ids" and "tokens"."""
        self.rows(gate, as_array(ids).reshape(-1, 1))

    def logits(self, logits: Any, step: int | None = None) -> None:
        """Their last row chooses generated token number `step`; by default the one after the last call's."""
        step = self._next_step if step is None else step
        self._next_step = step + 1
        if 0 <= step <= self.last_step or step in _LATE_STEPS:
            values = as_array(logits)
            gate = ("stream" if self.streamed else "dec") + ".logits_raw" + (f".gen{step}" if step else "")
            self.rows(gate, values.reshape(-1, values.shape[-1])[-1])

    def text(self, text: str) -> None:
        """Add to the transcript."""
        self._write("text.txt", text.encode())
