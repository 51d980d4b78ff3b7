"""The ways in which a stored tensor could hold one of the checkpoint's."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np

from voxgate.convert.matching.stored import Stored
from voxgate.model.catalog import Entry

_FUSED = (("attn.q", "attn.k", "attn.v"), ("ffn.gate", "ffn.up"))


@dataclass(frozen=True)
class Need:
    """What decides where a tensor could be. Many tensors share one."""

    shape: tuple[int, ...]
    rope_head: int
    beside: tuple[int, ...]  # the numbers of rows of the layers with which it may be fused

    @classmethod
    def of(cls, entry: Entry, rows_of: dict[str, int]) -> "Need":
        """`rows_of` is by the name of each layer."""
        layer = entry.name.rpartition(".")[0]
        group = next((group for group in _FUSED if layer.endswith(group)), ())
        siblings = (re.sub(r"\w+\.\w+$", part, layer) for part in group)
        return cls(entry.shape, entry.rope_head, tuple(rows_of[name] for name in siblings if name != layer))

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    def offsets(self, rows: int) -> set[int]:
        """At which it could start among so many rows."""
        groups = (group for count in range(len(self.beside) + 1) for group in combinations(self.beside, count))
        fitting = (group for group in groups if sum(group) + self.shape[0] == rows)
        return {sum(before) for group in fitting for n in range(len(group) + 1) for before in combinations(group, n)}


@dataclass(frozen=True)
class Reading:
    tensor: Stored
    shape: tuple[int, ...]  # of the checkpoint's tensor
    axes: tuple[int, ...]  # the stored axis for each of its own
    offset: int = 0  # of its first row
    paired_head: int = 0  # the head size, if its rows are in the order for RoPE on adjacent pairs

    @property
    def is_transposed(self) -> bool:
        return self.axes != tuple(sorted(self.axes))

    @property
    def span(self) -> tuple[str, int]:
        """No two tensors of a model are stored in one."""
        return self.tensor.name, self.offset

    def _stored_rows(self, rows: slice, columns: slice) -> np.ndarray:
        tensor = self.tensor
        if len(self.axes) > 2:  # a convolution, which is small
            whole = tensor.window(slice(0, tensor.rows), slice(0, tensor.columns))
            whole = whole.reshape([self.shape[self.axes.index(axis)] for axis in range(3)]).transpose(self.axes)
            return whole[rows].reshape(rows.stop - rows.start, -1)[:, columns]
        return tensor.window(columns, rows).T if self.is_transposed else tensor.window(rows, columns)

    def window(self, rows: slice, columns: slice) -> np.ndarray:
        """In the checkpoint's order."""
        if not (head := self.paired_head):
            return self._stored_rows(slice(self.offset + rows.start, self.offset + rows.stop), columns)
        heads, places = np.divmod(np.arange(rows.start, rows.stop), head)
        half, pair = np.divmod(places, head // 2)
        wanted = self.offset + heads * head + 2 * pair + half
        return self._stored_rows(slice(int(wanted.min()), int(wanted.max()) + 1), columns)[wanted - wanted.min()]


def _of_a_convolution(need: Need, tensor: Stored) -> Iterator[Reading]:
    """Its axes may be in any order, and two of them may be joined."""
    for axes in permutations(range(3)):
        first, second, third = stored = tuple(need.shape[axes.index(axis)] for axis in range(3))
        if tensor.shape in (stored, (first, second * third), (first * second, third)):
            yield Reading(tensor, need.shape, axes)


def _of_a_layer(need: Need, tensor: Stored) -> Iterator[Reading]:
    if len(tensor.shape) != len(need.shape):
        return
    for axes in permutations(range(len(need.shape))):
        rows, *rest = (tensor.shape[axis] for axis in axes)
        for offset in sorted(need.offsets(rows)) if tuple(rest) == need.shape[1:] else ():
            yield from (Reading(tensor, need.shape, axes, offset, head) for head in sorted({0, need.rope_head}))


def readings(need: Need, tensors: Sequence[Stored]) -> list[Reading]:
    read = _of_a_convolution if len(need.shape) > 2 else _of_a_layer
    return [reading for tensor in tensors for reading in read(need, tensor)]
