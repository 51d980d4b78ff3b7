"""A GGUF file's tensors, mapped, and matrices that stay packed while they multiply."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from voxgate.files import ggml
from voxgate.files.ggml import TensorType
from voxgate.files.gguf_file import row_slices
from voxgate.files.model_files import FileTensor
from voxgate.model.hparams import Hyperparameters
from voxgate.model.tables import table
from voxgate.runtime.kernels.formats import LANES, can_unpack, widen_with_torch
from voxgate.runtime.kernels.products import Multiplier

_TILE_WEIGHTS = 1 << 22


class Matrix:
    def __init__(self, packed: np.ndarray, kind: TensorType, shape: tuple[int, int], device: str) -> None:
        self.type, self.shape = kind, shape
        packed, has_kernel = packed.reshape(shape[0], -1), can_unpack(kind)
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and nothing writes
            self._packed = torch.from_numpy(packed).to(device if has_kernel else "cpu")
        fits_the_lanes = has_kernel and device == "cpu" and shape[1] % LANES == 0
        self._device, self._kernel = device, Multiplier(packed, kind) if fits_the_lanes else None

    def _widen(self, packed: Tensor) -> Tensor:
        if can_unpack(self.type):
            return widen_with_torch(packed, self.type)
        return torch.from_numpy(ggml.decode(packed.numpy(), self.type)).view(len(packed), -1).to(self._device)

    def rows(self, indices: Tensor) -> Tensor:
        return self._widen(self._packed[indices.to(self._packed.device)])

    def multiply(self, x: Tensor) -> Tensor:
        """[time, inputs] to [time, outputs]."""
        if self._kernel:
            return torch.from_numpy(self._kernel(x.contiguous().numpy()))
        tiles = (self._packed[slice(*rows)] for rows in row_slices(self.shape, _TILE_WEIGHTS))
        return torch.cat([x @ self._widen(tile).T for tile in tiles], dim=1)


class PairedMatrix(Matrix):
    """Its rows are stored for RoPE on adjacent pairs. Reordering the product leaves them mapped."""

    def __init__(self, packed: np.ndarray, kind: TensorType, shape: tuple[int, int], device: str, head: int) -> None:
        super().__init__(packed, kind, shape, device)
        self._head = head

    def multiply(self, x: Tensor) -> Tensor:
        pairs = super().multiply(x).view(len(x), -1, self._head // 2, 2)
        return pairs.transpose(2, 3).flatten(1)


@dataclass(frozen=True)
class Weights:
    """The tensors under a prefix: `weights / "attn.q"` goes one level down."""

    tensors: Mapping[str, FileTensor]
    hp: Hyperparameters
    device: str
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def floats(self, name: str) -> Tensor:
        """A table that the layout does not store is computed."""
        stored = self.tensors.get(self.prefix + name)
        values = stored.values() if stored else table(self.prefix + name, self.hp).astype(np.float32)
        return torch.from_numpy(values).to(self.device)

    def matrix(self, name: str = "weight") -> Matrix:
        """A conv kernel comes as [outputs, inputs x taps]."""
        tensor = self.tensors[self.prefix + name]
        place, kind = tensor.place, tensor.info.type
        packed, shape = tensor.file.mapped(place.name), (place.shape[0], math.prod(place.shape[1:]))
        if place.paired_head:
            return PairedMatrix(packed, kind, shape, self.device, place.paired_head)
        return Matrix(packed, kind, shape, self.device)
