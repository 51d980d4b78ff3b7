"""How a candidate holds its weights, in the reference's terms."""

import numpy as np
import torch
import xxhash
from torch import Tensor

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.presets import AUTO, TypePolicy
from voxgate.convert.verify import Verification
from voxgate.files.ggml import TYPES
from voxgate.files.gguf_file import row_slices
from voxgate.files.layouts.transcribe_cpp import TranscribeCppLayout
from voxgate.files.model_files import ModelFiles
from voxgate.model.catalog import catalog
from voxgate.parity.reference.weights import short_name
from voxgate.support import cache


class FileStorage:
    """The types in a GGUF file, and its rounding of each tensor that verification found right.

    A wrong tensor keeps the checkpoint's values, so its gate fails. Without a file, the types are the default ones.
    """

    def __init__(self, checkpoint: Checkpoint, files: ModelFiles | None, verification: Verification | None) -> None:
        hp, layout = checkpoint.hp, TranscribeCppLayout(checkpoint.hp.family)
        self._checkpoint, self._tensors = checkpoint, files.tensors(hp) if files else {}
        self._entries = {short_name(entry.hf): entry for entry in catalog(hp) if entry.hf}
        self._policy = TypePolicy(AUTO, (), layout, ())
        self._rounded = verification.rounded if verification else {}

    def digest(self, name: str) -> str:
        if not self.is_rounded(name):
            return self.type_of(name)
        tensor = self._tensors[self._entries[name].name]
        parts = (tensor.file.packed(tensor.place.name, *rows).data for rows in row_slices(tensor.place.shape))
        return cache.digest(self.type_of(name), tensor.place.paired_head, list(map(xxhash.xxh3_128_hexdigest, parts)))

    def type_of(self, name: str) -> str:
        entry = self._entries[name]
        if self._tensors:
            return self._tensors[entry.name].info.type.name
        return self._policy.type_of(entry, self._checkpoint.tensors[entry.name].dtype).name

    def is_quantised(self, name: str) -> bool:
        return TYPES[self.type_of(name)].quantised

    def is_rounded(self, name: str) -> bool:
        return self._entries[name].name in self._rounded

    def rounding(self, name: str, rows: slice) -> tuple[Tensor, Tensor] | None:
        if not self.is_rounded(name):
            return None
        entry = self._entries[name]
        start, stop, _ = rows.indices(entry.shape[0])
        exact = self._checkpoint.tensors[entry.name].rows(start, stop).astype(np.float32)
        return torch.from_numpy(self._tensors[entry.name].values(start, stop)), torch.from_numpy(exact)
