"""A port's dump, read in the shapes that the gates expect."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.model.gates import IN_ROPE_ORDER, MEL, Axis, Gate, Graph, Side
from voxgate.parity.reference.weights import pairs_to_halves


class Unreadable(Exception):
    """A dumped gate that cannot be compared, which fails it."""

    def __init__(self, message: str, first_row: int | None = None) -> None:
        super().__init__(message)
        self.first_row = first_row


@dataclass(frozen=True)
class Reader:
    dump: Dump
    graph: Graph
    vocab: int
    device: str
    paired: Mapping[Side, int] = field(default_factory=dict)  # the head size, where q and k are in RoPE's other order

    def _array(self, name: str) -> np.ndarray:
        try:
            return self.dump.read(name)
        except (VoxgateError, OSError) as error:
            raise Unreadable(f"It cannot be read: {str(error).rstrip('.')}.") from None

    def ids(self, name: str) -> list[int]:
        ids = self._array(name).ravel()
        if not ((ids >= 0) & (ids < self.vocab) & (ids == ids.round())).all():
            raise Unreadable(f"It holds values that are no token ids: they must be whole numbers below {self.vocab}.")
        return ids.astype(int).tolist()

    def time_runs_across(self, name: str) -> bool:
        """Whether a gate is stored as [width, time], as the mel usually is."""
        return _time_runs_across(self.graph[name], self._array(name))

    def rows(self, name: str) -> Tensor:
        """[time, width], the mel too, with as many rows as the port wrote."""
        gate, array = self.graph[name], self._array(name)
        shape, rows = list(array.shape), np.atleast_2d(array)
        if _time_runs_across(gate, array):
            rows = rows.swapaxes(-1, -2)
        if rows.shape[-1] != gate.width or not rows.size or (gate.axis is Axis.STEP and rows.size != gate.width):
            raise Unreadable(_misshapen(gate, shape))
        rows = rows.reshape(-1, gate.width)  # a batch of one, or of chunks
        if len(bad := np.flatnonzero(~np.isfinite(rows).all(1))):
            raise Unreadable(
                f"It holds NaN or infinity in {len(bad)} of {len(rows)} rows, from row {bad[0]}. "
                "Look for an overflow of 16-bit floats, or memory that was never written.",
                int(bad[0]),
            )
        found = torch.from_numpy(np.ascontiguousarray(rows)).to(self.device)
        if gate.part in IN_ROPE_ORDER and gate.side in self.paired:
            return pairs_to_halves(found.T, self.paired[gate.side]).T.contiguous()
        return found

    def rows_if_sound(self, name: str) -> Tensor | None:
        with suppress(Unreadable):  # its own gate says why
            return self.rows(name) if name in self.dump else None
        return None

    def ids_if_sound(self, name: str) -> list[int] | None:
        with suppress(Unreadable):
            return self.ids(name) if name in self.dump else None
        return None

    def logits_by_step(self) -> dict[int, Tensor]:
        dumped = ((gate.step, self.rows_if_sound(gate.name)) for gate in self.graph if gate.step is not None)
        return {step: rows[0] for step, rows in dumped if rows is not None}


def _time_runs_across(gate: Gate, array: np.ndarray) -> bool:
    return gate.name == MEL and array.shape[-2:-1] == (gate.width,)


def _misshapen(gate: Gate, shape: list[int]) -> str:
    if gate.axis is Axis.STEP:
        return f"It has the shape {shape}, not [{gate.width}]."
    if gate.name == MEL:
        return f"It has the shape {shape}, not [{gate.width}, frames]."
    if shape[-2:-1] == [gate.width]:
        return f"It is transposed: its shape is {shape}, not {shape[::-1]}. Use NumPy's order, not ggml's."
    return f"It has the shape {shape}, not [time, {gate.width}]."
