"""The tensors in safetensors files, mapped one at a time and read-only.

The safetensors package would map a whole file copy-on-write, which Linux refuses for one that is larger than memory.
"""

import json
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    key: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int  # in bytes

    def _bytes(self) -> np.ndarray:
        return np.memmap(self.path, np.uint8, "r", self.start, (self.shape[0], self.size // self.shape[0]))

    def as_stored(self, rows: slice) -> Tensor:
        data = self._bytes()[rows]
        if self.start % 4:  # torch takes no misaligned floats
            data = data.copy()
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and nothing writes
            return torch.from_numpy(data).view(_DTYPES[self.dtype]).reshape(-1, *self.shape[1:])

    def floats(self, rows: slice) -> Tensor:
        stored = self.as_stored(rows)
        # NumPy asks for huge pages, which are filled several times faster than torch's own.
        return torch.from_numpy(np.empty(stored.shape, np.float32)).copy_(stored)

    @cached_property
    def digest(self) -> str:
        return f"{self.dtype} {self.shape} {xxhash.xxh3_128_hexdigest(self._bytes().data)}"


def index(paths: Iterable[Path]) -> dict[str, Stored]:
    """By name, without the levels that torch.compile and data-parallel training add."""
    found = {}
    for path in paths:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            key, (start, stop) = re.sub(r"\b(_orig_mod|module)\.", "", name), entry["data_offsets"]
            found[key] = Stored(key, path, entry["dtype"], tuple(entry["shape"]), 8 + length + start, stop - start)
    return found
