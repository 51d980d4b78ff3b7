"""Threaded CPU kernels over packed weights. Numba compiles each for a type on first use, and caches it."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType

import numpy as np
from numba import njit, prange

from voxgate.runtime.kernels import formats, panels, simd
from voxgate.runtime.kernels.formats import LANES
from voxgate.runtime.kernels.panels import PANEL, ROWS, add_product, aligned_zeros
from voxgate.runtime.kernels.simd import dot_row, widen_row
from voxgate.support.cache import digest, digest_files

_FEW_ROWS = PANEL // 4  # up to here, unpacking the weights again for each row beats a panel that is mostly empty
_TILE_ROWS, _TILE_COLUMNS = 16 * ROWS, 256  # of widened weights, which stay in a core's own cache
_ONE_CALLER = threading.Lock()  # with two, numba's default thread pool on macOS aborts the process
_CODE = digest_files(map(Path, (__file__, formats.__file__, panels.__file__, simd.__file__)))


@cache
def _compiled(kernel: Callable[..., None], dtype: np.dtype) -> Callable[..., None]:
    """Under a name of its own for each type, processor and version of the code.

    Numba numbers the variants of one name, so processes that compile at once would run each other's code.
    """
    own = FunctionType(kernel.__code__, kernel.__globals__)
    own.__qualname__ = f"{kernel.__name__}_{digest(dtype, panels.CPU_FEATURES, _CODE)}"
    return njit(parallel=True, cache=True, nogil=True)(own)


def _multiply_few(blocks: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    for row in prange(len(blocks)):
        for token in range(len(x)):
            out[token, row] = dot_row(blocks[row], x[token])


def _pack(x: np.ndarray, packed: np.ndarray) -> None:
    for n in prange(len(packed)):
        inputs = x[n * PANEL : (n + 1) * PANEL]
        for start in range(0, x.shape[1], LANES):
            target = packed[n, start : start + LANES]
            for lane in range(PANEL):
                line = inputs[min(lane, len(inputs) - 1), start:]
                for column in range(LANES):
                    target[column, lane] = line[column]


def _multiply_many(blocks: np.ndarray, packed: np.ndarray, out: np.ndarray) -> None:
    count, columns, _ = packed.shape
    block = columns // blocks.shape[1]
    for group in prange((len(blocks) + _TILE_ROWS - 1) // _TILE_ROWS):
        first = group * _TILE_ROWS
        rows = blocks[first : first + _TILE_ROWS]
        tile = aligned_zeros(len(rows), _TILE_COLUMNS)
        sums = aligned_zeros(count * len(rows), PANEL).reshape(count, len(rows), PANEL)
        for start in range(0, columns, _TILE_COLUMNS):
            stop = start + _TILE_COLUMNS
            for row in range(len(rows)):
                widen_row(rows[row, start // block : stop // block], tile[row])
            for n in range(count):
                add_product(tile, packed[n, start:stop], sums[n])
        for token in range(len(out)):
            target, found, lane = out[token, first:], sums[token // PANEL], token % PANEL
            for row in range(len(rows)):
                target[row] = found[row, lane]


def multiply(blocks: np.ndarray, x: np.ndarray) -> np.ndarray:
    """x @ weights.T, for contiguous rows whose length divides by LANES."""
    out = np.empty((len(x), len(blocks)), np.float32)
    with _ONE_CALLER:
        if len(x) <= _FEW_ROWS:
            _compiled(_multiply_few, blocks.dtype)(blocks, x, out)
        else:
            packed = panels.empty_panels(*x.shape)
            _compiled(_pack, x.dtype)(x, packed)
            _compiled(_multiply_many, blocks.dtype)(blocks, packed, out)
    return out
