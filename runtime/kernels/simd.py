"""Numba intrinsics that unpack weights in vector registers, generated from `formats`.

LLVM does not vectorise the quantised layouts well from scalar loops, so the vectors are spelled out.
"""

import builtins
from collections.abc import Iterator, Sequence
from functools import partialmethod
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from voxgate.files.ggml import TYPES, TensorType
from voxgate.runtime.kernels.formats import LANES, UNPACK
from voxgate.runtime.kernels.panels import AVX512, CONVERTS_HALVES

_FLOAT, _BYTE, _SHORT, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)
_LONG = ir.IntType(64)
_VECTOR, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
_WIDTH = 16 if AVX512 else 8  # floats in a register
_REGISTER = ir.VectorType(_FLOAT, _WIDTH)


def block_dtype(kind: TensorType) -> np.dtype:
    """A record whose field name tells the intrinsics which code to generate."""
    return np.dtype([(kind.name, f"S{kind.nbytes((max(LANES, kind.block_weights),))}")])


def _type_of(record: Any) -> TensorType:
    return TYPES[next(iter(record.fields))]


class _Lanes:
    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _spread(self, lane: int, count: int) -> Any:
        return self.builder.shuffle_vector(self.value, self.value, ir.VectorType(_INT, count)([lane] * count))

    def __getitem__(self, key: tuple[slice, int, None]) -> "_Lanes":
        return _Lanes(self.builder, self._spread(key[1], LANES))

    def _apply(self, operation: str, other: "_Lanes | builtins.float") -> "_Lanes":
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

    def from_half_bits(self) -> "_Lanes":
        """The float16 numbers whose bits these are, by integer operations."""
        builder, ints = self.builder, self.value.type
        size = self & 0x7FFF

        def is_below(bound: int) -> Any:
            return builder.icmp_unsigned("<", size.value, ints([bound] * ints.count))

        subnormal = builder.bitcast((size.float() * 2**-24).value, ints)
        normal = (size << 13) + ((127 - 15) << 23)  # the exponent's bias changes
        not_finite = size << 13 | 0x7F800000
        bits = builder.select(is_below(0x7C00), normal.value, not_finite.value)
        bits = builder.select(is_below(0x0400), subnormal, bits)
        signed = _Lanes(builder, bits) | (self & 0x8000) << 16
        return _Lanes(builder, builder.bitcast(signed.value, ir.VectorType(_FLOAT, ints.count)))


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
        if CONVERTS_HALVES:
            return self._load(offset, ir.HalfType(), count, "fpext", _FLOAT)
        return self._load(offset, _SHORT, count, "zext", _INT).from_half_bits()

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
    kind = _type_of(record)
    with cgutils.for_range(builder, count) as loop:
        blocks = [_Block(builder, builder.gep(row, [loop.index])) for row in rows]
        for block in blocks:
            block.prefetch(record.size, ahead)
        first = builder.mul(loop.index, _LONG(kind.block_weights // LANES or 1))
        for n, weights in enumerate(zip(*(block.weights(kind.name) for block in blocks), strict=True)):
            yield weights, builder.add(first, _LONG(n))


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    pairs = zip(signature.args, arguments, strict=True)
    return [context.make_array(kind)(context, builder, value) for kind, value in pairs]


@intrinsic
def widen_row(_: Any, blocks: Any, out: Any) -> Any:
    """Also fetches as many blocks again, which the next tile of this row will need."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (blocks, out), record = _arrays(context, builder, signature, arguments), signature.args[0].dtype
        vectors, ahead = builder.bitcast(out.data, _VECTOR.as_pointer()), builder.mul(blocks.nitems, _LONG(record.size))
        for (weights,), at in _walk(builder, record, [blocks.data], blocks.nitems, ahead):
            builder.store(weights, builder.gep(vectors, [at]), align=4)

    return types.void(blocks, out), generate


def _registers(builder: Any, vector: Any) -> list[Any]:
    parts = ([*range(start, start + _WIDTH)] for start in range(0, LANES, _WIDTH))
    return [builder.shuffle_vector(vector, vector, ir.VectorType(_INT, _WIDTH)(part)) for part in parts]


def _sum_of_lanes(builder: Any, vector: Any) -> Any:
    signature = ir.FunctionType(_FLOAT, [_FLOAT, _REGISTER])
    add = cgutils.get_or_insert_function(builder.module, signature, f"llvm.vector.reduce.fadd.v{_WIDTH}f32")
    return builder.call(add, [_FLOAT(0), vector], fastmath=["reassoc"])


def _first_rows(builder: Any, array: Any, count: int) -> tuple[list[Any], list[Any]]:
    """Their numbers and their addresses. If the array has fewer, its last stands for the rest."""
    present, length = cgutils.unpack_tuple(builder, array.shape)
    last = builder.sub(present, _LONG(1))
    numbers = [builder.select(builder.icmp_signed("<", _LONG(n), last), _LONG(n), last) for n in range(count)]
    return numbers, [builder.gep(array.data, [builder.mul(number, length)]) for number in numbers]


def rows_at_once(kind: TensorType, tokens: int) -> int:
    """As many rows of weights as leave registers to unpack them in, beside their sums with these inputs."""
    if AVX512 or tokens == 1:
        return 4
    return 2 if kind.quantised else 3


def dots(tokens: int) -> Any:
    """An intrinsic that puts the products of the first `rows_at_once` with the first `tokens` inputs into `out`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (blocks, x, out), record = _arrays(context, builder, signature, arguments), signature.args[0].dtype
        height, count = rows_at_once(_type_of(record), tokens), builder.extract_value(blocks.shape, 1)
        row_numbers, rows = _first_rows(builder, blocks, height)
        input_numbers, inputs = _first_rows(builder, x, tokens)
        sums = [[cgutils.alloca_once_value(builder, _REGISTER([0.0] * _WIDTH)) for _ in rows] for _ in inputs]
        for weights, at in _walk(builder, record, rows, count, builder.mul(count, _LONG(height * record.size))):
            values = [builder.gep(builder.bitcast(start, _VECTOR.as_pointer()), [at]) for start in inputs]
            value_parts = [_registers(builder, builder.load(pointer, align=4)) for pointer in values]
            weight_parts = [_registers(builder, vector) for vector in weights]
            for part, token, row in product(range(LANES // _WIDTH), range(tokens), range(height)):
                term = builder.fmul(weight_parts[row][part], value_parts[token][part], flags=["contract"])
                builder.store(builder.fadd(builder.load(sums[token][row]), term, flags=["contract"]), sums[token][row])
        for token, row in product(range(tokens), range(height)):
            cell = [input_numbers[token], row_numbers[row]]
            target = cgutils.get_item_pointer(context, builder, signature.args[2], out, cell)
            builder.store(_sum_of_lanes(builder, builder.load(sums[token][row])), target)

    @intrinsic
    def products(_: Any, blocks: Any, x: Any, out: Any) -> Any:
        return types.void(blocks, x, out), generate

    return products
