"""Transpose float32 matrices in vector registers, a square at a time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

_SIDE = 4
_ROW, _CHOICE = ir.VectorType(ir.FloatType(), _SIDE), ir.VectorType(ir.IntType(32), _SIDE)
_INTERLEAVED = _CHOICE([0, 4, 1, 5]), _CHOICE([2, 6, 3, 7])  # the first halves of two rows, and the second


@intrinsic
def _transpose_square(_: Any, source: Any, target: Any, top: Any, left: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row_pointers(argument: int, row: Any, column: Any) -> list[Any]:
            kind = signature.args[argument]
            array = context.make_array(kind)(context, builder, arguments[argument])
            cells = ([builder.add(row, row.type(n)), column] for n in range(_SIDE))
            starts = (cgutils.get_item_pointer(context, builder, kind, array, cell) for cell in cells)
            return [builder.bitcast(start, _ROW.as_pointer()) for start in starts]

        top, left = arguments[2:]
        rows = [builder.load(pointer, align=4) for pointer in row_pointers(0, top, left)]
        for _ in range(2):
            pairs = zip(rows[:2], rows[2:], strict=True)
            rows = [builder.shuffle_vector(*pair, halves) for pair in pairs for halves in _INTERLEAVED]
        for row, pointer in zip(rows, row_pointers(1, left, top), strict=True):
            builder.store(row, pointer, align=4)

    return types.void(source, target, types.intp, types.intp), generate


@njit
def transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Into the top left corner of `target`. In both, the values of a row must be adjacent."""
    height, width = source.shape
    whole_height, whole_width = height - height % _SIDE, width - width % _SIDE
    for left in range(0, whole_width, _SIDE):
        for top in range(0, whole_height, _SIDE):
            _transpose_square(source, target, top, left)
    for row in range(height):
        for column in range(whole_width if row < whole_height else 0, width):
            target[column, row] = source[row, column]
