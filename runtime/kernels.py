"""Threaded CPU kernels over packed weights. Numba compiles each for a type on first use, and caches it."""

import numpy as np
from numba import njit, prange

from voxgate.runtime.simd import dot_rows, widen_row


@njit(parallel=True, cache=True, nogil=True)
def widen(blocks: np.ndarray, out: np.ndarray) -> None:
    for row in prange(len(blocks)):
        widen_row(blocks, (np.intp(row),), out[row])


@njit(parallel=True, cache=True, nogil=True)
def multiply(blocks: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out = x @ weights.T, for a few rows of x. Four sums at once hide the latency of a multiply-add."""
    last = len(blocks) - 1
    for group in prange(last // 4 + 1):
        first = 4 * np.intp(group)
        rows = (first, min(first + 1, last), min(first + 2, last), min(first + 3, last))
        for token in range(len(x)):
            sums = dot_rows(blocks, rows, x[token])
            for n in range(4):
                out[token, rows[n]] = sums[n]
