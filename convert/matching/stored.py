"""The tensors in a port's own files: GGUF, plain safetensors, or safetensors that MLX quantised."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import TypeVar

import numpy as np

from voxgate.convert.checkpoint.tensors import FETCH_AGAIN, read_header
from voxgate.convert.verify_values import IMATRIX_KEY
from voxgate.errors import VoxgateError
from voxgate.files import ggml
from voxgate.files.gguf_file import GgufFile
from voxgate.support.settings import Settings

T = TypeVar("T")
Window = Callable[[slice, slice], np.ndarray]  # some rows and columns of a matrix
_MLX_BITS, _MLX_GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)
_OTHER_WEIGHTS = ("I8", "U8", "I32", "F4", "F6", "F8", "F64")
_F32 = ggml.TYPES["F32"]


@dataclass(frozen=True, eq=False)
class Stored:
    """As a matrix, in which the first axis gives the rows."""

    name: str
    shape: tuple[int, ...]  # without axes of size 1
    type: ggml.TensorType  # F32 if ggml has no name for it
    window: Window
    is_weighted: bool = False  # whether it was quantised with an importance matrix

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True)
class _Blocks:
    """A matrix in a file. It is mapped for each read, so memory stays flat."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    type: ggml.TensorType

    def packed(self, rows: slice, blocks: slice) -> np.ndarray:
        size = self.type.nbytes(self.shape[1:] or (1,)) // self.type.block_bytes
        data = np.memmap(self.path, np.uint8, "r", self.offset, (self.shape[0], size, self.type.block_bytes))
        return np.asarray(data)[rows, blocks]

    def window(self, rows: slice, columns: slice) -> np.ndarray:
        """Floats keep their type."""
        size, first = self.type.block_weights, columns.start // self.type.block_weights
        packed = self.packed(rows, slice(first, -(-columns.stop // size)))
        if not self.type.quantised:
            return packed.view(ggml.float_dtype(self.type.name))[..., 0]
        values = ggml.decode(np.ascontiguousarray(packed), self.type).reshape(len(packed), -1)
        return values[:, columns.start - first * size : columns.stop - first * size]


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in shape if axis != 1) or (1,)


def _of_gguf(path: Path) -> Iterator[Stored]:
    file = GgufFile(path)
    if file.is_big_endian:
        raise VoxgateError(f"{path} is big-endian, and voxgate reads only the header of such a file.")
    for name, info in file.tensors.items():
        shape = _squeezed(info.shape)
        if info.type.name in ggml.WEIGHT_TYPES and 0 not in shape and (shape[1:] or not info.type.quantised):
            blocks = _Blocks(path, file.data_start + info.offset, shape, info.type)
            yield Stored(name, shape, info.type, blocks.window, IMATRIX_KEY in file.keys)


def _blocks_of(path: Path, start: int, info: Settings) -> _Blocks | None:
    """None for a tensor that cannot hold weights."""
    dtype, shape, span = info.typed("dtype", str), info.typed("shape", list), info.typed("data_offsets", list)
    kind = ggml.TensorType("U32", 0, 1, 4) if dtype == "U32" else ggml.TYPES[dtype] if dtype in ggml.FLOATS else None
    if not (kind and all(type(axis) is int and axis > 0 for axis in shape)):
        return None
    fits = [type(end) for end in span] == [int, int] and span[1] - span[0] == kind.nbytes(tuple(shape))
    if not (fits and span[0] >= 0 and start + span[1] <= path.stat().st_size):
        raise VoxgateError(f"{path} is truncated or damaged: a tensor does not fit its place. {FETCH_AGAIN}")
    return _Blocks(path, start + span[0], _squeezed(shape), kind)


def _dequantised(parts: Sequence[_Blocks], bits: int, group: int, rows: slice, columns: slice) -> np.ndarray:
    """MLX packs each row's levels from the lowest bit up. A weight is its level times a scale, plus a bias."""
    packed, *factors = parts
    first, last, words = columns.start // group, -(-columns.stop // group), group * bits // 32
    data = np.ascontiguousarray(packed.packed(rows, slice(first * words, last * words)))
    per_run = 8 // math.gcd(bits, 8)  # levels that fill whole bytes
    runs = data.reshape(-1, per_run * bits // 8)
    joined = sum(runs[:, n].astype(np.uint64) << np.uint64(8 * n) for n in range(1, runs.shape[1])) + runs[:, 0]
    levels = np.stack([(joined >> bits * n & (1 << bits) - 1).astype(np.float32) for n in range(per_run)], -1)
    scales, biases = (part.window(rows, slice(first, last)).astype(np.float32)[..., None] for part in factors)
    values = (levels.reshape(len(data), -1, group) * scales + biases).reshape(len(data), -1)
    return values[:, columns.start - first * group : columns.stop - first * group]


def _of_mlx(name: str, parts: Sequence[_Blocks]) -> Iterator[Stored]:
    """The shapes leave the number of bits open, so each that fits is offered. Only the right one will match."""
    packed, scales, biases = parts
    words, groups = (math.prod(part.shape[1:]) for part in (packed, scales))
    for bits, group in product(_MLX_BITS, _MLX_GROUPS):
        if 32 * words == bits * group * groups and scales.shape == biases.shape and scales.shape[0] == packed.shape[0]:
            yield Stored(name, (packed.shape[0], group * groups), _F32, partial(_dequantised, parts, bits, group))


def _cannot_dequantise(path: Path, name: str) -> VoxgateError:
    return VoxgateError(
        f"{path} holds {name[:80]} in a type that voxgate cannot dequantise. Save the port's weights in float32."
    )


def _safetensors_blocks(path: Path) -> dict[str, _Blocks]:
    header, length = read_header(path)
    names = [name for name in header.values if name != "__metadata__"]
    for name in names:
        info = header.section(name)
        if info.typed("dtype", str).startswith(_OTHER_WEIGHTS) and len(_squeezed(info.typed("shape", list))) > 1:
            raise _cannot_dequantise(path, name)
    return {name: blocks for name in names if (blocks := _blocks_of(path, 8 + length, header.section(name)))}


def _of_safetensors(tensors: Mapping[str, _Blocks]) -> Iterator[Stored]:
    floats = {name: blocks for name, blocks in tensors.items() if blocks.type.name in ggml.FLOATS}
    for name in [name for name in tensors if name not in floats]:
        layer = name.removesuffix("weight")
        if f"{layer}scales" in floats and f"{layer}biases" in floats:
            yield from _of_mlx(name, [tensors[name], floats.pop(f"{layer}scales"), floats.pop(f"{layer}biases")])
        else:
            raise _cannot_dequantise(tensors[name].path, name)
    yield from (Stored(name, blocks.shape, blocks.type, blocks.window) for name, blocks in floats.items())


def weight_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder."""
    if not path.is_dir():
        return [path]
    found = [[one for one in sorted(path.glob(kind)) if one.name[0] != "."] for kind in ("*.safetensors", "*.gguf")]
    if all(found) or not any(found):
        held = "both safetensors and GGUF files" if all(found) else "no safetensors or GGUF file"
        raise VoxgateError(f"{path} holds {held}. Name the file that the port reads, or a folder with only its files.")
    return found[0] or found[1]


def _joined(files: Sequence[Path], read: Callable[[Path], dict[str, T]]) -> dict[str, T]:
    joined: dict[str, T] = {}
    for path in files:
        tensors = read(path)
        if repeated := tensors.keys() & joined.keys():
            raise VoxgateError(f"{path} repeats {min(repeated)[:80]}. Name only the file that the port reads.")
        joined |= tensors
    return joined


def stored_tensors(files: Sequence[Path]) -> list[Stored]:
    if files[0].suffix == ".safetensors":
        return list(_of_safetensors(_joined(files, _safetensors_blocks)))
    return list(_joined(files, lambda path: {tensor.name: tensor for tensor in _of_gguf(path)}).values())
