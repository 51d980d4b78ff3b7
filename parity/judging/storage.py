"""How a candidate holds its weights, in the reference's terms."""

import numpy as np
import torch
import xxhash
from torch import Tensor

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.presets import AUTO, TypePolicy
from voxgate.convert.verify import Verification
from voxgate.files.ggml import TYPES
from voxgate.files.gguf_file import GgufFile, row_slices
from voxgate.model.catalog import catalog
from voxgate.parity.reference.weights import short_name
from voxgate.support import cache


class FileStorage:
    """The types in a GGUF file, and its rounding of each tensor that verification found right.

    A wrong tensor keeps the checkpoint's values, so its gate fails. Without a file, the types are the default ones.
    """

    def __init__(self, checkpoint: Checkpoint, file: GgufFile | None, verification: Verification | None) -> None:
        entries = catalog(checkpoint.hp)
        self._checkpoint, self._file = checkpoint, file
        self._entries = {short_name(entry.hf): entry for entry in entries if entry.hf}
        self._policy = TypePolicy(AUTO, (), entries)
        self._rounded = verification.rounded if verification else {}

    def digest(self, name: str) -> str:
        entry = self._entries[name]
        if not self._file or entry.name not in self._rounded:
            return self.type_of(name)
        parts = (self._file.packed(entry.name, *rows).data for rows in row_slices(entry.shape))
        return cache.digest(self.type_of(name), list(map(xxhash.xxh3_128_hexdigest, parts)))

    def type_of(self, name: str) -> str:
        entry = self._entries[name]
        if self._file:
            return self._file.tensors[entry.name].type.name
        return self._policy.type_of(entry, self._checkpoint.tensors[entry.name].dtype).name

    def is_quantised(self, name: str) -> bool:
        return TYPES[self.type_of(name)].quantised

    def is_rounded(self, name: str) -> bool:
        return self._entries[name].name in self._rounded

    def rounding(self, name: str, rows: slice) -> tuple[Tensor, Tensor] | None:
        entry = self._entries[name]
        if not self._file or entry.name not in self._rounded:
            return None
        start, stop, _ = rows.indices(entry.shape[0])
        exact = self._checkpoint.tensors[entry.name].rows(start, stop).astype(np.float32)
        return torch.from_numpy(self._file.values(entry.name, start, stop)), torch.from_numpy(exact)
