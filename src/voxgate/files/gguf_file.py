"""The GGUF container. The `gguf` package needs 10 s to open a file with Voxtral's vocabulary; this needs 0.1 s."""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.errors import VoxgateError
from voxgate.files import ggml
from voxgate.support.settings import reject_lfs_pointer

ALIGNMENT = 32
MAX_HEADER_BYTES = 64 << 20  # the published vocabulary takes 8 MB
MAX_ENTRIES = 1 << 14  # of keys, and of tensors

_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 4, 5, 6, 7, 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_CODES = {int: _UINT32, float: _FLOAT32, bool: _BOOL, str: _STRING}
_LENGTH = struct.Struct("<Q")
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


def type_code(value: object) -> int:
    """The GGUF type under which a key with this value is written."""
    return _CODES.get(type(value), _ARRAY)


def _pack_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return _LENGTH.pack(len(data)) + data


def pack_value(value: Any) -> bytes:
    code = type_code(value)
    if code == _STRING:
        return _pack_string(value)
    if code != _ARRAY:
        return struct.pack("<" + _SCALARS[code], value)
    if isinstance(value, np.ndarray):
        return struct.pack("<IQ", _INT32, len(value)) + value.astype("<i4").tobytes()
    return struct.pack("<IQ", _STRING, len(value)) + b"".join(map(_pack_string, value))


def pack_header(keys: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> bytes:
    """All that comes before the tensor data."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    for key, value in keys.items():
        parts += [_pack_string(key), struct.pack("<I", type_code(value)), pack_value(value)]
    for name, info in tensors.items():
        axes = info.shape[::-1]
        parts += [_pack_string(name), struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, info.type.code, info.offset)]
    header = b"".join(parts)
    return header.ljust(aligned(len(header)), b"\0")


class Strings:
    """An array of strings, decoded only if it is read."""

    def __init__(self, data: bytes, count: int) -> None:
        self._data, self._count = data, count

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"({self._count} strings)"

    def __iter__(self) -> Iterator[str]:
        cursor = _Cursor(self._data)
        return (cursor.string() for _ in range(self._count))


class _Cursor:
    """Reads a header. Reading past its end raises `struct.error`."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data, self.at = data, 0

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise struct.error
        self.at += size
        return self.data[self.at - size : self.at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def string(self) -> str:
        return self.take(*_LENGTH.unpack(self.take(8))).decode(errors="replace")

    def value(self, code: int) -> Any:
        if code == _STRING:
            return self.string()
        if code != _ARRAY:
            return self.unpack("<" + _SCALARS[code])[0]
        code, count = self.unpack("<IQ")
        if code != _STRING:
            dtype = np.dtype("<" + _SCALARS[code])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        end = self.at
        for _ in range(count):
            end += 8 + _LENGTH.unpack_from(self.data, end)[0]
        return Strings(self.take(end - self.at), count)


class GgufFile:
    """The keys and tensor table of a GGUF file, checked against its length."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size
        self.keys: dict[str, Any] = {}
        self.key_types: dict[str, int] = {}
        self.tensors: dict[str, TensorInfo] = {}
        with path.open("rb") as file:
            self._check_magic(file.read(64))
            with mmap.mmap(file.fileno(), min(self.size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as header:
                try:
                    self.data_start = self._parse(_Cursor(header))
                except (struct.error, KeyError, OverflowError):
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
        version, tensor_count, key_count = cursor.unpack("<4xIQQ")
        if version not in (2, 3) or max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims version {version}, {key_count} keys and {tensor_count} tensors")
        for _ in range(key_count):
            key = cursor.string()
            (self.key_types[key],) = cursor.unpack("<I")
            self.keys[key] = cursor.value(self.key_types[key])
        alignment = self.keys.get("general.alignment", ALIGNMENT)
        if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is no power of two")
        for _ in range(tensor_count):
            name, (rank,) = cursor.string(), cursor.unpack("<I")
            if not 1 <= rank <= 4:
                raise self._damaged(f"tensor {name[:80]} has {rank} axes")
            *axes, code, offset = cursor.unpack(f"<{rank}QIQ")
            if code not in _TYPES:
                raise VoxgateError(
                    f"{self.path}: {name[:80]} has ggml type {code}; voxgate reads {', '.join(ggml.TYPES)}."
                )
            if not all(axes) or axes[0] % _TYPES[code].block_weights or offset % alignment:
                raise self._damaged(f"tensor {name[:80]} has an impossible shape or offset")
            self.tensors[name] = TensorInfo(_TYPES[code], tuple(axes[::-1]), offset)
        if len(self.keys) != key_count or len(self.tensors) != tensor_count:
            raise self._damaged("a key or a tensor is listed twice")
        return aligned(cursor.at, alignment)

    def packed(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The stored bytes of some rows. They are read, not mapped, so they leave memory with the array."""
        info = self.tensors[name]
        rows, row_bytes = range(info.shape[0])[start:stop], info.nbytes // info.shape[0]
        offset = self.data_start + info.offset + rows.start * row_bytes
        return np.fromfile(self.path, np.uint8, len(rows) * row_bytes, offset=offset)

    def values(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        info = self.tensors[name]
        return ggml.decode(self.packed(name, start, stop), info.type).reshape(-1, *info.shape[1:])


def row_slices(shape: Sequence[int], weights: int = 1 << 21) -> list[tuple[int, int]]:
    """Cut a tensor's rows into runs of about that many weights."""
    step = max(1, weights // math.prod(shape[1:]))
    return [(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
