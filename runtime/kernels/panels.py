"""Dense CPU products over panels: runs of PANEL inputs, transposed so that each input has a vector lane."""

import math
import platform
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
AVX512 = "+avx512f" in CPU_FEATURES
# Without F16C, LLVM converts a float16 by calling a helper that numba does not link, and aborts.
CONVERTS_HALVES = "+f16c" in CPU_FEATURES or platform.machine() != "x86_64"
# The sums of ROWS rows with one panel fill the vector registers, and no more.
ROWS, PANEL = 6, 64 if AVX512 else 16
_NARROW_ROWS, NARROW = 12, 16  # for inputs that would leave a whole panel mostly empty
_LINE = 16  # floats in a cache line


def _multiplier(height: int, width: int, adds: bool) -> Any:
    """An intrinsic for the product of `height` rows with a panel of this width. It adds to their sums, or sets them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrix, panel, sums = (context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 2, 3))
        vector, lanes = (ir.VectorType(element, width) for element in (ir.FloatType(), ir.IntType(32)))
        inputs, results = (builder.bitcast(array.data, vector.as_pointer()) for array in (panel, sums))
        index, count = arguments[1].type, builder.extract_value(matrix.shape, 0)
        rows = [builder.add(arguments[1], index(n)) for n in range(height)]
        # A row past the end reads the first one again, and its sums are dropped.
        present = [builder.icmp_signed("<", row, count) for row in rows]
        read = [builder.select(there, row, rows[0]) for there, row in zip(present, rows, strict=True)]
        totals = [cgutils.alloca_once_value(builder, vector([0.0] * width)) for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(panel.shape, 0)) as loop:
            x = builder.load(builder.gep(inputs, [loop.index]), align=4)
            for row, total in zip(read, totals, strict=True):
                at = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, [row, loop.index])
                one = builder.insert_element(x, builder.load(at), index(0))
                product = builder.fmul(x, builder.shuffle_vector(one, one, lanes([0] * width)), flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row, there, total in zip(rows, present, totals, strict=True):
            with builder.if_then(there, likely=True):
                result, found = builder.gep(results, [row]), builder.load(total)
                builder.store(builder.fadd(builder.load(result, align=4), found) if adds else found, result, align=4)

    @intrinsic
    def multiply_rows(_: Any, matrix: Any, first: Any, panel: Any, sums: Any) -> Any:
        return types.void(matrix, types.intp, panel, sums), generate

    return multiply_rows


_add_wide, _put_wide = (_multiplier(ROWS, PANEL, adds) for adds in (True, False))
_add_narrow = _multiplier(_NARROW_ROWS, NARROW, adds=True)


@njit
def add_product(matrix: np.ndarray, panel: np.ndarray, sums: np.ndarray) -> None:
    """sums += matrix[:, : len(panel)] @ panel. `panel` and `sums` are contiguous, and PANEL or NARROW wide."""
    if panel.shape[1] == PANEL:
        for first in range(0, len(matrix), ROWS):
            _add_wide(matrix, first, panel, sums)
    else:
        for first in range(0, len(matrix), _NARROW_ROWS):
            _add_narrow(matrix, first, panel, sums)


@njit
def put_product(matrix: np.ndarray, panel: np.ndarray, sums: np.ndarray) -> None:
    """As `add_product` on sums of zero, and PANEL wide."""
    for first in range(0, len(matrix), ROWS):
        _put_wide(matrix, first, panel, sums)


@njit
def aligned_zeros(rows: int, columns: int) -> np.ndarray:
    floats = np.zeros(rows * columns + _LINE, np.float32)
    skipped = -np.int64(floats.ctypes.data) // 4 % _LINE
    return floats[skipped : skipped + rows * columns].reshape(rows, columns)


def empty_panels(time: int, width: int) -> np.ndarray:
    lanes = NARROW if time <= PANEL - NARROW else PANEL
    return torch.empty(math.ceil(time / lanes), width, lanes).numpy()  # aligned, as NumPy's arrays are not
