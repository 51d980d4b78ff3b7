"""Numba intrinsics that unpack weights in vector registers, generated from `formats`.

LLVM does not vectorise the quantised layouts well from scalar loops, so the vectors are spelled out.
"""

from collections.abc import Iterator
from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from voxgate.cache import digest_files
from voxgate.ggml import TensorType
from voxgate.runtime import formats
from voxgate.runtime.formats import LANES, UNPACK

_FLOAT, _BYTE, _SHORT, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
# Numba's cache watches only the file of the compiled function, but it keys on argument types.
_CODE = digest_files([Path(__file__), Path(formats.__file__)])


def block_dtype(kind: TensorType) -> np.dtype:
    """A record whose field name tells the intrinsics which code to generate."""
    return np.dtype([(f"{kind.name}__{_CODE}", f"S{kind.nbytes((max(LANES, kind.block_weights),))}")])


class _Lanes:
    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _spread(self, lane: int, count: int) -> Any:
        return self.builder.shuffle_vector(self.value, self.value, ir.VectorType(_INT, count)([lane] * count))

    def __getitem__(self, key: tuple[slice, int, None]) -> "_Lanes":
        return _Lanes(self.builder, self._spread(key[1], LANES))

    def _apply(self, operation: str, other: "_Lanes | int") -> "_Lanes":
        kind = self.value.type
        if not isinstance(other, _Lanes):
            right = kind([kind.element(other)] * kind.count)
        else:
            right = other.value if other.value.type == kind else other._spread(0, kind.count)
        if kind.element == _FLOAT:
            return _Lanes(self.builder, getattr(self.builder, f"f{operation}")(self.value, right, flags=["contract"]))
        return _Lanes(self.builder, getattr(self.builder, operation)(self.value, right))

    __add__, __sub__, __mul__ = (
        partialmethod(_apply, "add"),
        partialmethod(_apply, "sub"),
        partialmethod(_apply, "mul"),
    )
    __and__, __or__ = partialmethod(_apply, "and_"), partialmethod(_apply, "or_")
    __lshift__, __rshift__ = partialmethod(_apply, "shl"), partialmethod(_apply, "lshr")

    def float(self) -> "_Lanes":
        return _Lanes(self.builder, self.builder.sitofp(self.value, ir.VectorType(_FLOAT, self.value.type.count)))


class _Block:
    def __init__(self, builder: Any, pointer: Any) -> None:
        self.builder, self.bytes = builder, builder.bitcast(pointer, _BYTE.as_pointer())

    def _load(self, offset: int, element: Any, count: int, conversion: str, to: Any) -> _Lanes:
        pointer = self.builder.gep(self.bytes, [_INT(offset)])
        loaded = self.builder.load(self.builder.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=1)
        return _Lanes(self.builder, getattr(self.builder, conversion)(loaded, ir.VectorType(to, count)))

    def unsigned(self, offset: int, count: int = LANES) -> _Lanes:
        return self._load(offset, _BYTE, count, "zext", _INT)

    def signed(self, offset: int) -> _Lanes:
        return self._load(offset, _BYTE, LANES, "sext", _INT)

    def bits(self, offset: int) -> _Lanes:
        return self._load(offset, ir.IntType(1), LANES, "zext", _INT)

    def half(self, offset: int, count: int = 1) -> _Lanes:
        return self._load(offset, ir.HalfType(), count, "fpext", _FLOAT)

    def weights(self, kind: str) -> list[Any]:
        if kind == "BF16":
            return [self.builder.bitcast((self._load(0, _SHORT, LANES, "zext", _INT) << 16).value, _VECTOR)]
        if kind in ("F16", "F32"):
            return [(self.half(0, LANES) if kind == "F16" else self._load(0, _FLOAT, LANES, "bitcast", _FLOAT)).value]
        return [lanes.value for lanes in UNPACK[kind](self)]


def _walk(context: Any, builder: Any, signature: Any, arguments: Any) -> Iterator[tuple[int, Any, Any]]:
    """Loop over the blocks of some rows: yield (which row, 16 of its weights, the matching 16 floats' address)."""
    blocks, floats = (context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 2))
    (field,) = signature.args[0].dtype.fields
    row_length = builder.extract_value(blocks.shape, 1)
    vectors = builder.bitcast(floats.data, _VECTOR.as_pointer())
    rows = cgutils.unpack_tuple(builder, arguments[1])
    with cgutils.for_range(builder, row_length) as loop:
        for which, row in enumerate(rows):
            block = _Block(builder, builder.gep(blocks.data, [builder.add(builder.mul(row, row_length), loop.index)]))
            weights = block.weights(field.partition("__")[0])
            first = builder.gep(vectors, [builder.mul(loop.index, loop.index.type(len(weights)))])
            for n, vector in enumerate(weights):
                yield which, vector, builder.gep(first, [_INT(n)])


@intrinsic
def widen_row(_: Any, blocks: Any, rows: Any, out: Any) -> Any:
    """out[:] = the weights of the one row in `rows`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for _, weights, address in _walk(context, builder, signature, arguments):
            builder.store(weights, address, align=4)

    return types.void(blocks, rows, out), generate


@intrinsic
def dot_rows(_: Any, blocks: Any, rows: Any, x: Any) -> Any:
    """The dot product of `x` with each of `rows`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = [cgutils.alloca_once_value(builder, _VECTOR([0.0] * LANES)) for _ in range(rows.count)]
        for which, weights, address in _walk(context, builder, signature, arguments):
            product = builder.fmul(weights, builder.load(address, align=4), flags=["contract"])
            builder.store(builder.fadd(builder.load(sums[which]), product, flags=["contract"]), sums[which])
        add_lanes = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR]), f"llvm.vector.reduce.fadd.v{LANES}f32"
        )
        totals = [builder.call(add_lanes, [_FLOAT(0), builder.load(total)], fastmath=["reassoc"]) for total in sums]
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(types.float32, rows.count)(blocks, rows, x), generate
