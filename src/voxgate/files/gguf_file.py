"""Reads the GGUF container. The `gguf` package needs 10 s for a file with Voxtral's vocabulary, and this 0.1 s."""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.errors import VoxgateError
from voxgate.files import ggml
from voxgate.files.gguf_package import constants
from voxgate.support.settings import reject_lfs_pointer

ValueType = constants.GGUFValueType
Keys = constants.Keys
ALIGNMENT = constants.GGUF_DEFAULT_ALIGNMENT
MAX_HEADER_BYTES = 64 << 20  # the published vocabulary takes 8 MB
MAX_ENTRIES = 1 << 14  # of keys, and of tensors

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as `struct` spells them
_TYPES = {kind.code: kind for kind in ggml.TYPES.values()}


@dataclass(frozen=True)
class TensorInfo:
    type: ggml.TensorType
    shape: tuple[int, ...]  # in NumPy's order
    offset: int  # from the start of the data

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.shape)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


class Strings:
    """An array of strings, decoded only if it is read."""

    def __init__(self, data: bytes, count: int, byte_order: str) -> None:
        self._data, self._count, self._byte_order = data, count, byte_order

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"({self._count} strings)"

    def __iter__(self) -> Iterator[str]:
        cursor = _Cursor(self._data, self._byte_order)
        return (cursor.string() for _ in range(self._count))


class _Cursor:
    """Reads a header. Reading past its end raises `struct.error`."""

    def __init__(self, data: bytes | mmap.mmap, byte_order: str) -> None:
        self.data, self.at, self.byte_order = data, 0, byte_order
        self._length = struct.Struct(f"{byte_order}Q")

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise struct.error
        self.at += size
        return self.data[self.at - size : self.at]

    def unpack(self, fields: str) -> tuple[Any, ...]:
        layout = self.byte_order + fields
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def string(self) -> str:
        return self.take(*self._length.unpack(self.take(8))).decode(errors="replace")

    def value(self, code: int) -> Any:
        if code == ValueType.STRING:
            return self.string()
        return self._array(*self.unpack("IQ")) if code == ValueType.ARRAY else self.unpack(_SCALARS[code])[0]

    def _array(self, code: int, count: int) -> Any:
        if code == ValueType.ARRAY:
            return [self.value(code) for _ in range(count)]
        if code != ValueType.STRING:
            dtype = np.dtype(self.byte_order + _SCALARS[code])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        end, length_at = self.at, self._length.unpack_from
        for _ in range(count):
            end += 8 + length_at(self.data, end)[0]
        return Strings(self.take(end - self.at), count, self.byte_order)


def stored_keys(header: bytes) -> dict[str, bytes]:
    """The bytes of each key's type and value, from a little-endian header that is known to parse."""
    cursor, keys = _Cursor(header, "<"), {}
    (count,) = cursor.unpack("16xQ")
    for _ in range(count):
        key, start = cursor.string(), cursor.at
        cursor.value(*cursor.unpack("I"))
        keys[key] = header[start : cursor.at]
    return keys


def _tensor_type(code: int) -> ggml.TensorType:
    """One that is newer than the `gguf` package has no known size."""
    return _TYPES.get(code) or ggml.TensorType(f"type {code}", code, 1, 0)


class GgufFile:
    """The keys and tensor table of a GGUF file, checked against its length."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size
        if not path.is_file():  # to open a named pipe would wait for good
            raise VoxgateError(f"{path} is not a plain file. Give the path of a GGUF file.")
        self.keys: dict[str, Any] = {}
        self.key_types: dict[str, int] = {}
        self.tensors: dict[str, TensorInfo] = {}
        with path.open("rb") as file:
            self._check_magic(start := file.read(64))
            self.is_big_endian = start[4:6] == bytes(2)  # its version is a small number
            with mmap.mmap(file.fileno(), min(self.size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as header:
                try:
                    self.data_start = self._parse(_Cursor(header, ">" if self.is_big_endian else "<"))
                except (struct.error, KeyError, OverflowError, RecursionError):
                    limit = f"{MAX_HEADER_BYTES >> 20} MB"
                    raise self._damaged(f"its header is cut short, garbled or past the limit of {limit}") from None
        needed = self.data_start + max((info.offset + info.nbytes for info in self.tensors.values()), default=0)
        if self.tensors and self.size < needed:
            raise VoxgateError(f"{path} is truncated: it has {self.size} bytes of {needed}. Fetch or convert it again.")

    def _damaged(self, how: str) -> VoxgateError:
        return VoxgateError(f"{self.path} is a truncated or damaged GGUF file: {how}. Fetch or convert it again.")

    def _check_magic(self, start: bytes) -> None:
        reject_lfs_pointer(self.path, start)
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise VoxgateError(
                f"{self.path} is a web page, not a GGUF file. Fetch the file itself, by its download link."
            )
        if not start.startswith(b"GGUF"):
            raise VoxgateError(f"{self.path} is not a GGUF file. `voxgate convert` makes one from a checkpoint.")

    def _parse(self, cursor: _Cursor) -> int:
        version, tensor_count, key_count = cursor.unpack("4xIQQ")
        if version not in (2, 3) or max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims version {version}, {key_count} keys and {tensor_count} tensors")
        for _ in range(key_count):
            key = cursor.string()
            (self.key_types[key],) = cursor.unpack("I")
            self.keys[key] = cursor.value(self.key_types[key])
        alignment = self.keys.get(Keys.General.ALIGNMENT, ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise self._damaged("general.alignment is no positive number")
        for _ in range(tensor_count):
            name, (rank,) = cursor.string(), cursor.unpack("I")
            if rank > 4:
                raise self._damaged(f"tensor {name[:80]} has {rank} axes")
            *axes, code, offset = cursor.unpack(f"{rank}QIQ")
            kind = _tensor_type(code)
            if math.prod(axes[:1]) % kind.block_weights or offset % alignment:
                raise self._damaged(f"tensor {name[:80]} has an impossible shape or offset")
            self.tensors[name] = TensorInfo(kind, tuple(axes[::-1]), offset)
        if len(self.keys) != key_count or len(self.tensors) != tensor_count:
            raise self._damaged("a key or a tensor is listed twice")
        return aligned(cursor.at, alignment)

    def header(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(min(self.data_start, MAX_HEADER_BYTES))

    def packed(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The stored bytes of some rows. They are read, not mapped, so they leave memory with the array."""
        info = self.tensors[name]
        rows, row_bytes = range(info.shape[0])[start:stop], info.nbytes // info.shape[0]
        offset = self.data_start + info.offset + rows.start * row_bytes
        return np.fromfile(self.path, np.uint8, len(rows) * row_bytes, offset=offset)

    @cached_property
    def _mapped_data(self) -> np.ndarray:
        # Read-only: Linux refuses a copy-on-write map of a file that is larger than memory.
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.data_start))

    def mapped(self, name: str) -> np.ndarray:
        info = self.tensors[name]
        return self._mapped_data[info.offset : info.offset + info.nbytes]

    def values(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        info = self.tensors[name]
        return ggml.decode(self.packed(name, start, stop), info.type).reshape(-1, *info.shape[1:])


def row_slices(shape: Sequence[int], weights: int = 1 << 21) -> list[tuple[int, int]]:
    """Cut a tensor's rows into runs of about that many weights."""
    step = max(1, weights // math.prod(shape[1:]))
    return [(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
