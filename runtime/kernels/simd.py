"""Numba intrinsics that unpack weights in vector registers, generated from `formats`.

LLVM does not vectorise the quantised layouts well from scalar loops, so the vectors are spelled out.
"""

from collections.abc import Iterator
from functools import partialmethod, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from voxgate.files.ggml import TYPES, TensorType
from voxgate.runtime.kernels.formats import LANES, UNPACK

_PREFETCH_BYTES = 4096
_FLOAT, _BYTE, _SHORT, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def block_dtype(kind: TensorType) -> np.dtype:
    """A record whose field name tells the intrinsics which code to generate."""
    return np.dtype([(kind.name, f"S{kind.nbytes((max(LANES, kind.block_weights),))}")])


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

    def weights(self, kind: str) -> Iterator[Any]:
        if kind == "BF16":
            yield self.builder.bitcast((self._load(0, _SHORT, LANES, "zext", _INT) << 16).value, _VECTOR)
        elif kind in ("F16", "F32"):
            yield (self.half(0, LANES) if kind == "F16" else self._load(0, _FLOAT, LANES, "bitcast", _FLOAT)).value
        else:
            yield from (lanes.value for lanes in UNPACK[kind](self))

    def prefetch(self, size: int) -> None:
        """The processor's own prefetcher stops at every page of a mapped file."""
        signature = ir.FunctionType(ir.VoidType(), [self.bytes.type, _INT, _INT, _INT])
        prefetch = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        for offset in range(_PREFETCH_BYTES, _PREFETCH_BYTES + size, 64):
            self.builder.call(prefetch, [self.builder.gep(self.bytes, [_INT(offset)]), _INT(0), _INT(3), _INT(1)])


def _walk(context: Any, builder: Any, signature: Any, arguments: Any) -> Iterator[tuple[Any, Any]]:
    """Emit a loop over a row's blocks, and yield each vector of weights with the address of the matching floats."""
    blocks, floats = (context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 1))
    record = signature.args[0].dtype
    kind = TYPES[next(iter(record.fields))]
    vectors = builder.bitcast(floats.data, _VECTOR.as_pointer())
    with cgutils.for_range(builder, blocks.nitems) as loop:
        block = _Block(builder, builder.gep(blocks.data, [loop.index]))
        block.prefetch(record.size)
        first = builder.gep(vectors, [builder.mul(loop.index, loop.index.type(kind.block_weights // LANES or 1))])
        for n, weights in enumerate(block.weights(kind.name)):
            yield weights, builder.gep(first, [_INT(n)])


@intrinsic
def widen_row(_: Any, blocks: Any, out: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for weights, address in _walk(context, builder, signature, arguments):
            builder.store(weights, address, align=4)

    return types.void(blocks, out), generate


@intrinsic
def dot_row(_: Any, blocks: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Four sums take turns, which hides the latency of a multiply-add.
        sums = [cgutils.alloca_once_value(builder, _VECTOR([0.0] * LANES)) for _ in range(4)]
        for weights, address in _walk(context, builder, signature, arguments):
            oldest, *others = map(builder.load, sums)
            product = builder.fmul(weights, builder.load(address, align=4), flags=["contract"])
            for total, slot in zip([*others, builder.fadd(oldest, product, flags=["contract"])], sums, strict=True):
                builder.store(total, slot)
        add_lanes = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR]), f"llvm.vector.reduce.fadd.v{LANES}f32"
        )
        return builder.call(add_lanes, [_FLOAT(0), reduce(builder.fadd, map(builder.load, sums))], fastmath=["reassoc"])

    return types.float32(blocks, x), generate
