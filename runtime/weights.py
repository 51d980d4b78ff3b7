"""A GGUF file's tensors, mapped, and matrices that stay packed while they multiply."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

from voxgate.ggml import TensorType
from voxgate.gguf_file import GgufFile, row_slices
from voxgate.runtime import kernels
from voxgate.runtime.formats import LANES, widen_with_torch
from voxgate.runtime.simd import block_dtype

_FEW_ROWS = 8  # up to here, unpacking the weights again for each row beats widening them
_TILE_WEIGHTS = 1 << 22
_SMALL_PRODUCT = 1 << 22  # multiply-adds, below which oneDNN's set-up costs more than it saves
_scratch = threading.local()


def gemm(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. On AMD processors oneDNN is over twice as fast as the MKL behind torch's own product."""
    if x.is_cpu and torch.backends.mkldnn.is_available() and len(x) * weight.numel() > _SMALL_PRODUCT:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T


class Matrix:
    def __init__(self, packed: np.ndarray, kind: TensorType, shape: tuple[int, int], device: str) -> None:
        self.type, self.shape = kind, shape
        packed = packed.reshape(shape[0], -1)
        self._packed = torch.from_numpy(packed).to(device)
        self._blocks = packed.view(block_dtype(kind)) if device == "cpu" and shape[1] % LANES == 0 else None

    def rows(self, indices: Tensor) -> Tensor:
        return widen_with_torch(self._packed[indices], self.type)

    def _tile(self, start: int, stop: int) -> Tensor:
        """Some rows in float32, valid until the next call."""
        if self._blocks is None or self.type.name == "F32":
            return widen_with_torch(self._packed[start:stop], self.type)
        if not hasattr(_scratch, "floats"):
            _scratch.floats = torch.empty(_TILE_WEIGHTS)
        tile = _scratch.floats[: (stop - start) * self.shape[1]].view(stop - start, -1)
        kernels.widen(self._blocks[start:stop], tile.numpy())
        return tile

    def multiply(self, x: Tensor) -> Tensor:
        """[time, inputs] to [time, outputs]."""
        x = x.contiguous()
        if self._blocks is not None and len(x) <= _FEW_ROWS:
            product = np.empty((len(x), self.shape[0]), np.float32)
            kernels.multiply(self._blocks, x.numpy(), product)
            return torch.from_numpy(product)
        parts = [gemm(x, self._tile(*rows)) for rows in row_slices(self.shape, _TILE_WEIGHTS)]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


class Weights:
    """The tensors under a prefix: `weights / "attn.q"` goes one level down."""

    def __init__(self, file: GgufFile, data: np.ndarray, device: str, prefix: str = "") -> None:
        self._file, self._data, self.device, self._prefix = file, data, device, prefix

    @classmethod
    def map(cls, file: GgufFile, device: str) -> "Weights":
        # Copy-on-write only because torch wants writable arrays; nothing writes.
        return cls(file, np.asarray(np.memmap(file.path, np.uint8, "c", file.data_start)), device)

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
