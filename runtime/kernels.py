"""Threaded CPU kernels over packed weights. Numba compiles each for a type on first use, and caches it."""

import numpy as np
from numba import njit, prange

from voxgate.runtime.simd import dot_row, widen_row


@njit(parallel=True, cache=True, nogil=True)
def widen(blocks: np.ndarray, out: np.ndarray) -> None:
    for row in prange(len(blocks)):
        widen_row(blocks[row], out[row])


@njit(parallel=True, cache=True, nogil=True)
def multiply(blocks: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out = x @ weights.T, for a few rows of x."""
    for row in prange(len(blocks)):
        for token in range(len(x)):
            out[token, row] = dot_row(blocks[row], x[token])
