"""Numba intrinsics that unpack weights in vector registers, generated from `formats`.

LLVM does not vectorise the quantised layouts well from scalar loops, so the vectors are spelled out.
"""

from collections.abc import Iterator, Sequence
from functools import partialmethod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from voxgate.files.ggml import TYPES, TensorType
from voxgate.runtime.kernels.formats import LANES, UNPACK

_FLOAT, _BYTE, _SHORT, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)
_LONG = ir.IntType(64)
_VECTOR, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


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

    def look_up(self, table: Sequence[int], indices: _Lanes) -> _Lanes:
        """Sixteen signed bytes lie in four words: two bits of an index choose the word, and two the byte."""
        words = [_INTS([int(word)] * LANES) for word in np.array(table, np.int8).view("<i4")]
        for bit in (4, 8):
            is_set = self.builder.icmp_unsigned("!=", (indices & bit).value, _INTS([0] * LANES))
            words = [self.builder.select(is_set, odd, even) for even, odd in zip(words[::2], words[1::2], strict=True)]
        on_top = _Lanes(self.builder, words[0]) << (indices & 3) * -8 + 24
        return _Lanes(self.builder, self.builder.ashr(on_top.value, _INTS([24] * LANES))).float()

    def weights(self, kind: str) -> Iterator[Any]:
        if kind == "BF16":
            yield self.builder.bitcast((self._load(0, _SHORT, LANES, "zext", _INT) << 16).value, _VECTOR)
        elif kind in ("F16", "F32"):
            yield (self.half(0, LANES) if kind == "F16" else self._load(0, _FLOAT, LANES, "bitcast", _FLOAT)).value
        else:
            yield from (lanes.value for lanes in UNPACK[kind](self))

    def prefetch(self, size: int, ahead: Any) -> None:
        """The processor's own prefetcher stops at every page of a mapped file."""
        signature = ir.FunctionType(ir.VoidType(), [self.bytes.type, _INT, _INT, _INT])
        prefetch = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        later = self.builder.gep(self.bytes, [ahead])
        for offset in range(0, size, 64):
            self.builder.call(prefetch, [self.builder.gep(later, [_INT(offset)]), _INT(0), _INT(2), _INT(1)])


def _walk(builder: Any, record: Any, rows: list[Any], count: Any, ahead: Any) -> Iterator[tuple[Any, Any]]:
    """Emit a loop over `count` blocks of each row. Yield the next vector of weights of each, and its index."""
    kind = TYPES[next(iter(record.fields))]
    with cgutils.for_range(builder, count) as loop:
        blocks = [_Block(builder, builder.gep(row, [loop.index])) for row in rows]
        for block in blocks:
            block.prefetch(record.size, ahead)
        first = builder.mul(loop.index, _LONG(kind.block_weights // LANES or 1))
        for n, weights in enumerate(zip(*(block.weights(kind.name) for block in blocks), strict=True)):
            yield weights, builder.add(first, _LONG(n))


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The first two arguments."""
    return [context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 1)]


@intrinsic
def widen_row(_: Any, blocks: Any, out: Any) -> Any:
    """Also fetches as many blocks again, which the next tile of this row will need."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (blocks, out), record = _arrays(context, builder, signature, arguments), signature.args[0].dtype
        vectors, ahead = builder.bitcast(out.data, _VECTOR.as_pointer()), builder.mul(blocks.nitems, _LONG(record.size))
        for (weights,), at in _walk(builder, record, [blocks.data], blocks.nitems, ahead):
            builder.store(weights, builder.gep(vectors, [at]), align=4)

    return types.void(blocks, out), generate


def _sum_of_lanes(builder: Any, vector: Any) -> Any:
    signature = ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR])
    add = cgutils.get_or_insert_function(builder.module, signature, f"llvm.vector.reduce.fadd.v{LANES}f32")
    return builder.call(add, [_FLOAT(0), vector], fastmath=["reassoc"])


def dots(height: int, tokens: int) -> Any:
    """An intrinsic for the products of the first `height` rows of weights with the first `tokens` inputs.

    It returns them by input, then by row. If there are fewer rows, the last is read again.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (blocks, x), record = _arrays(context, builder, signature, arguments), signature.args[0].dtype
        present, count = cgutils.unpack_tuple(builder, blocks.shape)
        last = builder.sub(present, _LONG(1))
        numbers = [builder.select(builder.icmp_signed("<", _LONG(n), last), _LONG(n), last) for n in range(height)]
        rows = [builder.gep(blocks.data, [builder.mul(number, count)]) for number in numbers]
        columns = builder.extract_value(x.shape, 1)
        starts = (builder.gep(x.data, [builder.mul(columns, _LONG(token))]) for token in range(tokens))
        inputs = [builder.bitcast(start, _VECTOR.as_pointer()) for start in starts]
        sums = [[cgutils.alloca_once_value(builder, _VECTOR([0.0] * LANES)) for _ in rows] for _ in inputs]
        for weights, at in _walk(builder, record, rows, count, builder.mul(count, _LONG(height * record.size))):
            for vectors, totals in zip(inputs, sums, strict=True):
                values = builder.load(builder.gep(vectors, [at]), align=4)
                for row, total in zip(weights, totals, strict=True):
                    product = builder.fmul(row, values, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        found = [_sum_of_lanes(builder, builder.load(total)) for totals in sums for total in totals]
        return context.make_tuple(builder, signature.return_type, found)

    @intrinsic
    def products(_: Any, blocks: Any, x: Any) -> Any:
        return types.UniTuple(types.float32, height * tokens)(blocks, x), generate

    return products
