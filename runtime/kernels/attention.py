"""Unmasked attention on the CPU, a panel of queries at a time. Its scores never leave the core's own cache."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from voxgate.runtime.kernels.panels import PANEL, add_product, aligned_zeros, put_product
from voxgate.runtime.kernels.transposing import transpose

_KEYS_AT_ONCE = 128
_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(7, -1, -1)]  # of 2**x, for |x| <= 0.5
_ROUNDER = 1.5 * 2**23  # a sum with it has no fraction, and holds the other term in its last bits
_FLOATS, _INTS = (ir.VectorType(element, PANEL) for element in (ir.FloatType(), ir.IntType(32)))


def _all(value: float) -> Any:
    return _FLOATS([value] * PANEL)


def _larger(builder: Any, one: Any, other: Any) -> Any:
    """`other` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", one, other), one, other)


def _exp2(builder: Any, x: Any) -> Any:
    """For x <= 0, to the last bit or two."""
    x = _larger(builder, _all(-100), x)
    rounded = builder.fadd(x, _all(_ROUNDER))
    fraction = builder.fsub(x, builder.fsub(rounded, _all(_ROUNDER)))
    power = _all(_SERIES[0])
    for term in _SERIES[1:]:
        power = builder.fadd(builder.fmul(power, fraction, flags=["contract"]), _all(term), flags=["contract"])
    exponent = builder.shl(builder.bitcast(rounded, _INTS), _INTS([23] * PANEL))
    return builder.bitcast(builder.add(builder.bitcast(power, _INTS), exponent), _FLOATS)


@intrinsic
def _to_shares(_: Any, scores: Any) -> Any:
    """Softmax down each column, in place and in base 2, but for the division."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        scores = context.make_array(signature.args[0])(context, builder, arguments[0])
        rows, count = builder.bitcast(scores.data, _FLOATS.as_pointer()), builder.extract_value(scores.shape, 0)
        largest = cgutils.alloca_once_value(builder, _all(-math.inf))
        with cgutils.for_range(builder, count) as key:
            row = builder.load(builder.gep(rows, [key.index]), align=4)
            builder.store(_larger(builder, builder.load(largest), row), largest)
        with cgutils.for_range(builder, count) as key:
            at = builder.gep(rows, [key.index])
            behind = builder.fsub(builder.load(at, align=4), builder.load(largest))
            builder.store(_exp2(builder, behind), at, align=4)

    return types.void(scores), generate


@njit
def _scaled(rows: np.ndarray, scale: np.float32) -> np.ndarray:
    """A contiguous copy."""
    return rows.copy() * scale


def attend_unmasked(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """All are [heads, time, head size]."""
    heads, time, size = queries.shape
    scale = np.float32(math.log2(math.e) / math.sqrt(size))
    for head in prange(heads):
        own_keys = _scaled(keys[head], scale)
        by_channel = np.ones((size + 1, time), np.float32)  # the last one adds up the shares
        transpose(values[head], by_channel)
        scores = aligned_zeros(time, PANEL)
        for first in range(0, time, PANEL):
            target = out[head, first : first + PANEL]
            panel, mixed = aligned_zeros(size, PANEL), aligned_zeros(size + 1, PANEL)
            transpose(queries[head, first : first + PANEL], panel)
            put_product(own_keys, panel, scores)
            _to_shares(scores)
            for start in range(0, time, _KEYS_AT_ONCE):
                add_product(by_channel[:, start:], scores[start : start + _KEYS_AT_ONCE], mixed)
            for channel in range(size):
                for lane in range(PANEL):
                    mixed[channel, lane] /= mixed[size, lane]
            transpose(mixed[:size, : len(target)], target)
