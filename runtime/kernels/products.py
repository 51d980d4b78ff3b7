"""Threaded CPU kernels over packed weights. Numba compiles each for a type on first use, and caches it."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType

import numpy as np
from numba import njit, prange

from voxgate.runtime.kernels import attention, formats, panels, simd
from voxgate.runtime.kernels.formats import LANES
from voxgate.runtime.kernels.panels import ROWS, add_product, aligned_zeros
from voxgate.runtime.kernels.simd import dots, widen_row
from voxgate.support.cache import digest, digest_files

# Rows of weights and of inputs whose sums fill the vector registers.
_TALL, _HEIGHT, _TOKENS = 4, 4 if panels.AVX512 else 1, 4
_dots_with_one, _dots_with_few = dots(_TALL, 1), dots(_HEIGHT, _TOKENS)
_FEW_ROWS = 16 if panels.AVX512 else 8  # up to here, unpacking the weights again beats a panel
_TILE_ROWS, _TILE_COLUMNS = 16 * ROWS, 256  # of widened weights, which stay in a core's own cache
_ONE_CALLER = threading.Lock()  # with two, numba's default thread pool on macOS aborts the process
_CODE = digest_files(map(Path, (__file__, attention.__file__, formats.__file__, panels.__file__, simd.__file__)))


@cache
def _compiled(kernel: Callable[..., None], dtype: np.dtype) -> Callable[..., None]:
    """Under a name of its own for each type, processor and version of the code.

    Numba numbers the variants of one name, so processes that compile at once would run each other's code.
    """
    own = FunctionType(kernel.__code__, kernel.__globals__)
    own.__qualname__ = f"{kernel.__name__}_{digest(dtype, panels.CPU_FEATURES, _CODE)}"
    return njit(parallel=True, cache=True, nogil=True)(own)


def _multiply_one(blocks: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    for group in prange((len(blocks) + _TALL - 1) // _TALL):
        first = group * _TALL
        found = _dots_with_one(blocks[first:], x)
        for row in range(min(_TALL, len(blocks) - first)):
            out[0, first + row] = found[row]


def _multiply_few(blocks: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    for group in prange((len(blocks) + _HEIGHT - 1) // _HEIGHT):
        first = group * _HEIGHT
        for start in range(0, len(x), _TOKENS):
            found = _dots_with_few(blocks[first:], x[start:])
            for token in range(_TOKENS):
                for row in range(min(_HEIGHT, len(blocks) - first)):
                    out[start + token, first + row] = found[token * _HEIGHT + row]


def _pack(x: np.ndarray, packed: np.ndarray) -> None:
    count, columns, lanes = packed.shape
    for part in prange(count * columns // LANES):
        n, start = part // (columns // LANES), part % (columns // LANES) * LANES
        target = packed[n, start : start + LANES]
        for lane in range(lanes):
            line = x[min(n * lanes + lane, len(x) - 1), start:]
            for column in range(LANES):
                target[column, lane] = line[column]


def _multiply_many(blocks: np.ndarray, packed: np.ndarray, out: np.ndarray) -> None:
    count, columns, lanes = packed.shape
    block = columns // blocks.shape[1]
    for group in prange((len(blocks) + _TILE_ROWS - 1) // _TILE_ROWS):
        first = group * _TILE_ROWS
        rows = blocks[first : first + _TILE_ROWS]
        tile = aligned_zeros(len(rows), _TILE_COLUMNS)
        sums = aligned_zeros(count * len(rows), lanes).reshape(count, len(rows), lanes)
        for start in range(0, columns, _TILE_COLUMNS):
            stop = start + _TILE_COLUMNS
            for row in range(len(rows)):
                widen_row(rows[row, start // block : stop // block], tile[row])
            for n in range(count):
                add_product(tile, packed[n, start:stop], sums[n])
        for token in range(len(out)):
            target, found, lane = out[token, first:], sums[token // lanes], token % lanes
            for row in range(len(rows)):
                target[row] = found[row, lane]


def multiply(blocks: np.ndarray, x: np.ndarray) -> np.ndarray:
    """x @ weights.T, for contiguous rows whose length divides by LANES."""
    count = len(x)
    if 1 < count <= _FEW_ROWS and count % _TOKENS:
        x = np.concatenate([x, np.zeros((-count % _TOKENS, x.shape[1]), np.float32)])
    out = np.empty((len(x), len(blocks)), np.float32)
    with _ONE_CALLER:
        if count <= _FEW_ROWS:
            _compiled(_multiply_one if count == 1 else _multiply_few, blocks.dtype)(blocks, x, out)
        else:
            packed = panels.empty_panels(*x.shape)
            _compiled(_pack, x.dtype)(x, packed)
            _compiled(_multiply_many, blocks.dtype)(blocks, packed, out)
    return out[:count]


def attend_unmasked(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each position of each head sees all of them. All are [heads, time, head size]."""
    heads, time, size = queries.shape
    out = np.empty((time, heads, size), np.float32).swapaxes(0, 1)  # as the next layer reads it
    with _ONE_CALLER:
        _compiled(attention.attend_unmasked, out.dtype)(queries, keys, values, out)
    return out
