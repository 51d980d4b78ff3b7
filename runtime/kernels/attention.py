"""Unmasked attention on the CPU, a panel of queries at a time. Its scores never leave the core's own cache."""

import math
from typing import Any

import numpy as np
from numba import njit, prange, types
from numba.extending import intrinsic

from voxgate.runtime.kernels.panels import PANEL, add_product, aligned_zeros

_KEYS_AT_ONCE = 128
_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))  # of 2**x, for |x| <= 0.5


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float32))

    return types.float32(types.int32), generate


@njit(fastmath={"contract"}, inline="always")
def _exp2(x: np.float32) -> np.float32:
    """For x <= 0, to the last bit or two. The C library's would keep its loop from being vectorised."""
    x = max(x, np.float32(-100))
    whole = np.rint(x)
    power = np.float32(0)
    for term in _SERIES:
        power = power * (x - whole) + term
    return power * _from_bits(np.int32((np.int32(whole) + 127) << 23))


@njit(fastmath={"contract"})
def _to_shares(scores: np.ndarray) -> np.ndarray:
    """Softmax down each column, in place and in base 2, but for the division. Returns the divisors."""
    largest, totals = scores[0].copy(), np.zeros(PANEL, np.float64)
    for key in range(len(scores)):
        for lane in range(PANEL):
            largest[lane] = max(largest[lane], scores[key, lane])
    for key in range(len(scores)):
        row = scores[key]
        for lane in range(len(row)):
            row[lane] = _exp2(row[lane] - largest[lane])
            totals[lane] += row[lane]
    return totals


def attend_unmasked(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """All are [heads, time, head size]."""
    heads, time, size = queries.shape
    for head in prange(heads):
        own_keys, by_channel = keys[head].copy(), values[head].T.copy()
        scores = aligned_zeros(time, PANEL)
        for first in range(0, time, PANEL):
            count = min(PANEL, time - first)
            panel, mixed = aligned_zeros(size, PANEL), aligned_zeros(size, PANEL)
            scores.ravel().fill(0)
            for lane in range(count):
                for channel in range(size):
                    panel[channel, lane] = queries[head, first + lane, channel] * (math.log2(math.e) / math.sqrt(size))
            add_product(own_keys, panel, scores)
            totals = _to_shares(scores)
            for start in range(0, time, _KEYS_AT_ONCE):
                add_product(by_channel[:, start:], scores[start : start + _KEYS_AT_ONCE], mixed)
            for lane in range(count):
                for channel in range(size):
                    out[head, first + lane, channel] = mixed[channel, lane] / totals[lane]
