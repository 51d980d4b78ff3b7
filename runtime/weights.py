"""A GGUF file's tensors, mapped, and matrices that stay packed while they multiply."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from voxgate.files.ggml import TensorType
from voxgate.files.gguf_file import GgufFile, row_slices
from voxgate.runtime.kernels import products
from voxgate.runtime.kernels.formats import LANES, widen_with_torch
from voxgate.runtime.kernels.simd import block_dtype

_TILE_WEIGHTS = 1 << 22


class Matrix:
    def __init__(self, packed: np.ndarray, kind: TensorType, shape: tuple[int, int], device: str) -> None:
        self.type, self.shape = kind, shape
        packed = packed.reshape(shape[0], -1)
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and nothing writes
            self._packed = torch.from_numpy(packed).to(device)
        self._blocks = packed.view(block_dtype(kind)) if device == "cpu" and shape[1] % LANES == 0 else None

    def rows(self, indices: Tensor) -> Tensor:
        return widen_with_torch(self._packed[indices], self.type)

    def multiply(self, x: Tensor) -> Tensor:
        """[time, inputs] to [time, outputs]."""
        if self._blocks is not None:
            return torch.from_numpy(products.multiply(self._blocks, x.contiguous().numpy()))
        tiles = (self._packed[slice(*rows)] for rows in row_slices(self.shape, _TILE_WEIGHTS))
        return torch.cat([x @ widen_with_torch(tile, self.type).T for tile in tiles], dim=1)


class Weights:
    """The tensors under a prefix: `weights / "attn.q"` goes one level down."""

    def __init__(self, file: GgufFile, data: np.ndarray, device: str, prefix: str = "") -> None:
        self._file, self._data, self.device, self._prefix = file, data, device, prefix

    @classmethod
    def map(cls, file: GgufFile, device: str) -> "Weights":
        # Read-only: Linux refuses a copy-on-write map of a file that is larger than memory.
        return cls(file, np.asarray(np.memmap(file.path, np.uint8, "r", file.data_start)), device)

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self._file, self._data, self.device, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._file.tensors

    def floats(self, name: str) -> Tensor:
        return torch.from_numpy(self._file.values(self._prefix + name)).to(self.device)

    def matrix(self, name: str = "weight") -> Matrix:
        """A conv kernel comes as [outputs, inputs x taps]."""
        info = self._file.tensors[self._prefix + name]
        shape = (info.shape[0], math.prod(info.shape[1:]))
        return Matrix(self._data[info.offset : info.offset + info.nbytes], info.type, shape, self.device)
