"""How a candidate holds its weights, in the reference's terms."""

from abc import ABC, abstractmethod

import numpy as np
import torch
import xxhash
from torch import Tensor

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.matching.finding import entries_of
from voxgate.convert.matching.proving import PortWeights
from voxgate.convert.presets import AUTO, TypePolicy
from voxgate.convert.verify import Verification
from voxgate.files.ggml import TYPES
from voxgate.files.gguf_file import row_slices
from voxgate.files.layouts.transcribe_cpp import TranscribeCppLayout
from voxgate.files.model_files import ModelFiles
from voxgate.model.catalog import Entry, catalog
from voxgate.parity.reference.weights import EMBEDDING, HEAD, short_name
from voxgate.support import cache


class PortStorage(ABC):
    """The type of each tensor, and the port's rounding of each that verification found right.

    A wrong tensor keeps the checkpoint's values, so its gate fails.
    """

    def __init__(self, checkpoint: Checkpoint, verification: Verification | None) -> None:
        self._checkpoint, self.verification = checkpoint, verification or Verification()
        self._entries = {short_name(entry.hf): entry for entry in catalog(checkpoint.hp) if entry.hf}
        self._entries.setdefault(HEAD, self._entries[EMBEDDING])

    @abstractmethod
    def type_of(self, name: str) -> str: ...

    @abstractmethod
    def _digest(self, entry: Entry) -> object: ...

    @abstractmethod
    def _rows(self, entry: Entry, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The port's and the checkpoint's."""

    def digest(self, name: str) -> str:
        return cache.digest(self.type_of(name), self.is_rounded(name) and self._digest(self._entries[name]))

    @property
    def matrix_types(self) -> set[str]:
        return {self.type_of(name) for name, entry in self._entries.items() if entry.role.is_matrix}

    def is_quantised(self, name: str) -> bool:
        return TYPES[self.type_of(name)].quantised

    def is_rounded(self, name: str) -> bool:
        return self._entries[name].name in self.verification.rounded

    def rounding(self, name: str, rows: slice) -> tuple[Tensor, Tensor] | None:
        if not self.is_rounded(name):
            return None
        start, stop, _ = rows.indices(self._entries[name].shape[0])
        stored, exact = self._rows(self._entries[name], start, stop)
        return torch.from_numpy(stored), torch.from_numpy(exact.astype(np.float32))


class FileStorage(PortStorage):
    """In a layout that voxgate knows. Without a file, the types are the default ones."""

    def __init__(self, checkpoint: Checkpoint, files: ModelFiles | None, verification: Verification | None) -> None:
        super().__init__(checkpoint, verification)
        self._tensors = files.tensors(checkpoint.hp) if files else {}
        self._policy = TypePolicy(AUTO, (), TranscribeCppLayout(checkpoint.hp.family), ())

    def type_of(self, name: str) -> str:
        entry = self._entries[name]
        if self._tensors:
            return self._tensors[entry.name].info.type.name
        return self._policy.type_of(entry, self._checkpoint.tensors[entry.name].dtype).name

    def _digest(self, entry: Entry) -> object:
        tensor = self._tensors[entry.name]
        parts = (tensor.file.packed(tensor.place.name, *rows).data for rows in row_slices(tensor.place.shape))
        return tensor.place.paired_head, list(map(xxhash.xxh3_128_hexdigest, parts))

    def _rows(self, entry: Entry, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self._tensors[entry.name].values(start, stop), self._checkpoint.tensors[entry.name].rows(start, stop)


class MatchedStorage(PortStorage):
    """In any other layout."""

    def __init__(self, checkpoint: Checkpoint, weights: PortWeights) -> None:
        super().__init__(checkpoint, weights.verification)
        self._matches = weights.matches
        self._entries[HEAD] = entries_of(checkpoint)[-1]

    def type_of(self, name: str) -> str:
        match = self._matches.get(self._entries[name].name)
        return match.reading.tensor.type.name if match else "F32"

    def is_quantised(self, name: str) -> bool:
        return self.is_rounded(name)

    def _digest(self, entry: Entry) -> object:
        return self._matches[entry.name].digest

    def _rows(self, entry: Entry, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        match = self._matches[entry.name]
        return match.values(start, stop), match.source.rows(start, stop)
