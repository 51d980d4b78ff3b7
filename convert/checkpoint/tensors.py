"""Tensors whose rows are read on demand, and the safetensors files that hold them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxgate.errors import VoxgateError
from voxgate.files.ggml import FLOATS, float_dtype
from voxgate.support.downloads import HEADER_ONLY
from voxgate.support.settings import Settings, parse_object, reject_lfs_pointer

MAX_HEADER_BYTES = 16 << 20  # the published headers have 0.1 MB
FETCH_AGAIN = "Fetch it again, with `hf download --force-download` or `git lfs pull`."


@dataclass(frozen=True)
class SourceTensor:
    name: str  # as the source calls it
    dtype: str
    shape: tuple[int, ...]
    rows: Callable[[int, int], np.ndarray]  # start, stop
    transform: str = ""
    has_data: bool = True  # a dry run fetches only headers

    def whole(self) -> np.ndarray:
        return self.rows(0, self.shape[0])

    def transformed(self, how: str) -> "SourceTensor":
        return replace(self, transform=", ".join(filter(None, [self.transform, how])))


def computed(values: np.ndarray) -> SourceTensor:
    table = values.astype(np.float32)
    return SourceTensor("", "F32", table.shape, lambda start, stop: table[start:stop], "computed")


def _no_rows(start: int, stop: int) -> np.ndarray:
    raise VoxgateError("Only the headers of this checkpoint were fetched. Name its repo to convert it.")


def _stored(path: Path, name: str, info: Settings, data_start: int) -> tuple[SourceTensor, int, int]:
    dtype, shape, span = info.typed("dtype", str), tuple(info.typed("shape", list)), info.typed("data_offsets", list)
    if dtype not in FLOATS:
        raise VoxgateError(
            f"{path}: {name} is {dtype[:16]}, as in an already quantised checkpoint. Bring BF16, F16 or F32 weights."
        )
    if not 1 <= len(shape) <= 4 or not all(type(axis) is int and axis > 0 for axis in shape):
        raise info.refuse("shape", "it must list one to four sizes")
    width, item = math.prod(shape[1:]), float_dtype(dtype).itemsize
    if [type(end) for end in span] != [int, int] or span[1] - span[0] != shape[0] * width * item:
        raise info.refuse("data_offsets", f"that does not fit its shape. {FETCH_AGAIN[:-1]}")

    def rows(start: int, stop: int) -> np.ndarray:
        offset = data_start + span[0] + start * width * item
        data = np.fromfile(path, np.uint8, (stop - start) * width * item, offset=offset)
        return data.view(float_dtype(dtype)).reshape(stop - start, *shape[1:])

    return SourceTensor(name, dtype, shape, rows), span[0], span[1]


def read_header(path: Path) -> tuple[Settings, int]:
    """With its length in bytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        reject_lfs_pointer(path, start)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{":
            raise VoxgateError(f"{path} is not a safetensors file. {FETCH_AGAIN}")
        if length > MAX_HEADER_BYTES:
            raise VoxgateError(f"{path} claims a header past the limit of {MAX_HEADER_BYTES >> 20} MB. {FETCH_AGAIN}")
        if 8 + length > size:
            raise VoxgateError(f"{path} is truncated inside its header. {FETCH_AGAIN}")
        file.seek(8)
        return Settings(parse_object(file.read(length), f"The header of {path}"), path), length


def was_saved_by_mlx(path: Path) -> bool:
    try:
        metadata = read_header(path)[0].get("__metadata__")
    except (VoxgateError, OSError):
        return False
    return isinstance(metadata, dict) and metadata.get("format") == "mlx"


def read_safetensors(path: Path) -> list[SourceTensor]:
    """The tensors in a file, from its header alone. Rows are read, not mapped, so memory stays flat."""
    size, (header, length) = path.stat().st_size, read_header(path)
    stored = [_stored(path, name, header.section(name), 8 + length) for name in header.values if name != "__metadata__"]
    end = 0
    for tensor, first, last in sorted(stored, key=lambda item: item[1]):
        if first != end:
            raise VoxgateError(
                f"{path} is damaged: {tensor.name} overlaps another tensor or leaves a gap. {FETCH_AGAIN}"
            )
        end = last
    if isinstance(metadata := header.get("__metadata__"), dict) and HEADER_ONLY.items() <= metadata.items():
        return [replace(tensor, rows=_no_rows, has_data=False) for tensor, _, _ in stored]
    if size != (needed := 8 + length + end):
        state = "truncated" if size < needed else "damaged"
        raise VoxgateError(f"{path} is {state}: it has {size} bytes, and its header describes {needed}. {FETCH_AGAIN}")
    return [tensor for tensor, _, _ in stored]
