"""Threaded CPU kernels over packed weights. Numba compiles each for a type on first use, and caches it."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType

import numpy as np
from numba import config, njit, prange

from voxgate.files.ggml import TensorType
from voxgate.runtime.kernels import attention, panels
from voxgate.runtime.kernels.panels import ROWS, add_product, aligned_zeros
from voxgate.runtime.kernels.simd import block_dtype, dots, rows_at_once, widen_row
from voxgate.runtime.kernels.transposing import transpose
from voxgate.support.cache import digest, digest_files
from voxgate.support.threads import NUMBA_POOL

_TOKENS = 4  # that share each unpacking of a weight
_dots_with_one, _dots_with_few = dots(1), dots(_TOKENS)
_FEW_ROWS = 16 if panels.AVX512 else 8  # up to here, unpacking the weights again beats a panel
_MOST_TILE_ROWS, _TILE_COLUMNS = 32 * ROWS, 256  # of widened weights, which stay in a core's own cache
_CODE = digest_files(sorted(Path(__file__).parent.glob("*.py")))


@cache
def _compiled(kernel: Callable[..., None], type_name: str = "F32") -> Callable[..., None]:
    """Under a name of its own for each type, processor and version of the code.

    Numba numbers the variants of one name, so processes that compile at once would run each other's code.
    """
    own = FunctionType(kernel.__code__, kernel.__globals__)
    own.__qualname__ = f"{kernel.__name__}_{digest(type_name, panels.CPU_FEATURES, _CODE)}"
    return njit(parallel=True, cache=True, nogil=True)(own)


def _multiply_few(blocks: np.ndarray, x: np.ndarray, out: np.ndarray, height: int) -> None:
    for group in prange((len(blocks) + height - 1) // height):
        first = group * height
        if len(x) == 1:
            _dots_with_one(blocks[first:], x, out[:, first:])
        else:
            for start in range(0, len(x), _TOKENS):
                _dots_with_few(blocks[first:], x[start:], out[start:, first:])


def _pack(x: np.ndarray, packed: np.ndarray) -> None:
    count, _, lanes = packed.shape
    for n in prange(count):
        rows = x[n * lanes : (n + 1) * lanes]
        if len(rows) < lanes:  # whatever lay in the spare lanes could be slow to multiply
            packed[n].ravel().fill(0)
        transpose(rows, packed[n])


def _multiply_many(blocks: np.ndarray, packed: np.ndarray, out: np.ndarray, height: int) -> None:
    count, columns, lanes = packed.shape
    block = columns // blocks.shape[1]
    for group in prange((len(blocks) + height - 1) // height):
        first = group * height
        rows = blocks[first : first + height]
        tile = aligned_zeros(len(rows), _TILE_COLUMNS)
        sums = aligned_zeros(count * len(rows), lanes).reshape(count, len(rows), lanes)
        for start in range(0, columns, _TILE_COLUMNS):
            stop = start + _TILE_COLUMNS
            for row in range(len(rows)):
                widen_row(rows[row, start // block : stop // block], tile[row])
            for n in range(count):
                add_product(tile, packed[n, start:stop], sums[n])
        for n in range(count):
            target = out[n * lanes : (n + 1) * lanes, first:]
            transpose(sums[n, :, : len(target)], target)


def _tile_rows(rows: int) -> int:
    """Such that every thread gets as many tiles."""
    threads = config.NUMBA_NUM_THREADS
    tiles = threads * math.ceil(rows / (threads * _MOST_TILE_ROWS))
    return ROWS * math.ceil(rows / (tiles * ROWS))


class Multiplier:
    """x @ weights.T, for contiguous rows whose length divides by LANES."""

    def __init__(self, packed: np.ndarray, kind: TensorType) -> None:
        self._blocks = packed.view(block_dtype(kind))
        self._few, self._many = (_compiled(kernel, kind.name) for kernel in (_multiply_few, _multiply_many))
        self._rows_with_one, self._rows_with_few = (rows_at_once(kind, tokens) for tokens in (1, _TOKENS))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        blocks, count = self._blocks, len(x)
        out = np.empty((count, len(blocks)), np.float32)
        with NUMBA_POOL:
            if count <= _FEW_ROWS:
                self._few(blocks, x, out, self._rows_with_one if count == 1 else self._rows_with_few)
            else:
                packed = panels.empty_panels(*x.shape)
                _compiled(_pack)(x, packed)
                self._many(blocks, packed, out, _tile_rows(len(blocks)))
        return out


def attend_unmasked(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each position of each head sees all of them. All are [heads, time, head size], with adjacent channels."""
    assert all(part.strides[2] == part.itemsize for part in (queries, values))
    heads, time, size = queries.shape
    out = np.empty((time, heads, size), np.float32).swapaxes(0, 1)  # as the next layer reads it
    with NUMBA_POOL:
        _compiled(attention.attend_unmasked)(queries, keys, values, out)
    return out
