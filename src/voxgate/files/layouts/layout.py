"""What a layout is: one engine's names, keys, row orders, type rules and files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from voxgate.files.ggml import TensorType
from voxgate.files.gguf_file import GgufFile, TensorInfo
from voxgate.model.catalog import Entry
from voxgate.model.family import Family
from voxgate.model.hparams import Hyperparameters


class Holder(Enum):
    """Which of a model's files."""

    MAIN = auto()
    MMPROJ = auto()  # llama.cpp's, for the audio side


@dataclass(frozen=True)
class Place:
    """Where a tensor is stored, and how."""

    entry: Entry
    name: str
    shape: tuple[int, ...]
    holder: Holder = Holder.MAIN
    paired_head: int = 0  # the head size, if its rows are in the order for RoPE on adjacent pairs
    token: int | None = None  # whose embedding it is, if it is not in the catalog. Any other such tensor is zero


class Layout(ABC):
    name: str
    holders: tuple[Holder, ...] = (Holder.MAIN,)
    convolution_types: tuple[str, ...]  # that a file may hold
    family: Family

    @property
    def tag(self) -> str:
        """In a file's default name."""
        return ""

    @abstractmethod
    def convolution_type(self, matrix_type: str) -> str:
        """That voxgate writes beside matrices of this type."""

    @abstractmethod
    def architecture(self, holder: Holder) -> str: ...

    @abstractmethod
    def places(self, hp: Hyperparameters) -> list[Place]:
        """In execution order."""

    @abstractmethod
    def model_keys(self, hp: Hyperparameters, holder: Holder) -> dict[str, Any]:
        """Those that decide what the model computes."""

    @abstractmethod
    def labels(self, name: str, holder: Holder, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
        """The other keys that the engine's tools read."""

    @abstractmethod
    def hyperparameters(self, files: Mapping[Holder, GgufFile]) -> Hyperparameters: ...

    @abstractmethod
    def require_runnable(self, hp: Hyperparameters, types: Mapping[str, TensorType]) -> None:
        """Refuse a model that the engine could not run, or would run as another. `types` is by catalog name."""

    def stated_keys(self, file: GgufFile) -> dict[str, Any]:
        """A file's keys, with what is assumed for those that it may leave out."""
        return file.keys

    def unstated(self, hp: Hyperparameters) -> list[str]:
        """The model's settings for which the layout has no key, and assumes another value."""
        return []

    def departures(self) -> tuple[str, ...]:
        """Where the engine is known to compute something else than the reference, given such files."""
        return ()
