"""A model's file, or its two files, in any layout, seen under the catalog's names."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxgate.errors import VoxgateError, some
from voxgate.files import ggml, stamps
from voxgate.files.findings import Finding
from voxgate.files.gguf_file import GgufFile, Keys, Strings, TensorInfo
from voxgate.files.layouts.layout import Holder, Layout, Place
from voxgate.files.layouts.llama_cpp import MMPROJ_ARCHITECTURE, LlamaCppLayout
from voxgate.files.layouts.llama_cpp_keys import text_architecture
from voxgate.files.layouts.pairing import find_mmproj
from voxgate.files.layouts.transcribe_cpp import TranscribeCppLayout
from voxgate.model.catalog import Role
from voxgate.model.family import FAMILIES
from voxgate.model.gates import MEL, PROMPT
from voxgate.model.hparams import Hyperparameters
from voxgate.model.rope_rows import halves_from_pairs
from voxgate.model.vocabulary import CONTROL_TOKENS


@dataclass(frozen=True)
class FileTensor:
    file: GgufFile
    place: Place

    @property
    def info(self) -> TensorInfo:
        return self.file.tensors[self.place.name]

    def stored_values(self, start: int, stop: int) -> np.ndarray:
        return self.file.values(self.place.name, start, stop)

    def values(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Some rows, in the catalog's shape and order."""
        head, shape = self.place.paired_head, self.place.entry.shape
        read = halves_from_pairs(self.stored_values, head) if head else self.stored_values
        return read(start, shape[0] if stop is None else stop).reshape(-1, *shape[1:])


def _architecture(file: GgufFile) -> str:
    return str(file.keys.get(Keys.General.ARCHITECTURE))


def is_text_model(file: GgufFile) -> bool:
    """Whether it could be llama.cpp's half of a Voxtral model."""
    known = _architecture(file) in map(text_architecture, FAMILIES.values())
    return known and str(file.keys.get(Keys.Tokenizer.PRE)) == "tekken"


def _open(path: Path) -> GgufFile:
    file = GgufFile(path)
    stamps.require_known_format(file)
    if file.is_big_endian:
        raise VoxgateError(f"{path} is big-endian, and voxgate reads only the header of such a file.")
    if str(file.keys.get(Keys.Split.LLM_KV_SPLIT_COUNT, 0)) not in ("0", "1"):
        raise VoxgateError(f"{path} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`.")
    return file


def _not_voxtral(file: GgufFile) -> VoxgateError:
    architecture = _architecture(file)
    if architecture == MMPROJ_ARCHITECTURE:
        return VoxgateError(f"{file.path} is a llama.cpp mmproj. Name its text model, and this file with --mmproj.")
    if architecture.startswith("voxtral"):
        kind = "a Voxtral GGUF in another layout, such as CrispASR's"
    else:
        kind = f"a GGUF of another model or layout (its architecture is {architecture[:80]!r})"
    return VoxgateError(
        f"{file.path} is {kind}. `voxgate verify --source` can prove it, and `voxgate check --weights` can gate a port "
        "that reads it. To run the model, make a file for transcribe.cpp or llama.cpp with `voxgate convert`."
    )


def has_an_unknown_layout(path: Path) -> bool:
    """A folder and a safetensors file have one too."""
    if path.is_dir() or path.suffix == ".safetensors":
        return True
    file = GgufFile(path)
    return not (TranscribeCppLayout.of(file) or is_text_model(file) or _architecture(file) == MMPROJ_ARCHITECTURE)


@dataclass(frozen=True)
class ModelFiles:
    layout: Layout
    files: dict[Holder, GgufFile]

    @classmethod
    def open(cls, path: str | Path, mmproj: str | Path | None = None) -> "ModelFiles":
        main = _open(Path(path))
        if single := TranscribeCppLayout.of(main):
            if mmproj:
                raise VoxgateError(f"{path} is in transcribe.cpp's layout, and holds the whole model. Drop --mmproj.")
            return cls(single, {Holder.MAIN: main})
        if not is_text_model(main):
            raise _not_voxtral(main)
        audio = _open(Path(mmproj or find_mmproj(main).path))
        if not (paired := LlamaCppLayout.of(main, audio)):
            raise VoxgateError(f"{audio.path} is not a Voxtral mmproj of the family and the width of {path}.")
        return cls(paired, {Holder.MAIN: main, Holder.MMPROJ: audio})

    @property
    def main(self) -> GgufFile:
        return self.files[Holder.MAIN]

    @property
    def mmproj(self) -> Path | None:
        return self.files[Holder.MMPROJ].path if Holder.MMPROJ in self.files else None

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files.values()]

    @property
    def name(self) -> str:
        return " with ".join(file.path.name for file in self.files.values())

    def where(self, place: Place) -> str:
        return place.name if place.holder is Holder.MAIN else f"{place.name} of {self.files[place.holder].path.name}"

    def hyperparameters(self) -> Hyperparameters:
        return self.layout.hyperparameters(self.files)

    def require_sound(self, hp: Hyperparameters) -> None:
        if faults := [finding.message for finding in self.structure_findings(hp)]:
            raise VoxgateError(f"{self.main.path} cannot be run: {some(faults)}. Convert it again.")

    def tensors(self, hp: Hyperparameters) -> dict[str, FileTensor]:
        """By the catalog's names. They can be read only if the structure is sound."""
        return {place.entry.name: FileTensor(self.files[place.holder], place) for place in self.layout.places(hp)}

    def _fault_of(self, place: Place) -> str | None:
        by_role = {Role.FLOAT: ("F32",), Role.CONV: self.layout.convolution_types}
        info, allowed = self.files[place.holder].tensors.get(place.name), by_role.get(place.entry.role)
        if info is None:
            return "is missing"
        if info.shape != place.shape:
            return f"has shape {list(info.shape)}, not {list(place.shape)}"
        if allowed and info.type.name not in allowed:
            return f"is {info.type.name}, but must be {' or '.join(allowed)}"
        return None if info.type.name in ggml.WEIGHT_TYPES else f"is of {info.type.name}, which voxgate cannot read"

    def structure_findings(self, hp: Hyperparameters) -> Iterator[Finding]:
        """Where the tables of tensors and the vocabulary depart from the catalog."""
        tokens = self.main.keys.get(Keys.Tokenizer.LIST)
        if not isinstance(tokens, Strings) or len(tokens) != hp.vocab or hp.vocab < CONTROL_TOKENS + 256:
            yield Finding(PROMPT, f"{Keys.Tokenizer.LIST} is not a tekken vocabulary of {hp.vocab} tokens")
        places = self.layout.places(hp)
        for place in places:
            if fault := self._fault_of(place):
                yield Finding(place.entry.gate, f"tensor {self.where(place)} {fault}", place.name)
        for holder, file in self.files.items():
            known = {place.name for place in places if place.holder is holder}
            yield from (
                Finding(MEL, f"tensor {name[:80]} is not in the catalog") for name in file.tensors if name not in known
            )


def _mmproj_of(path: Path, mmproj: Path | None) -> Path | None:
    with suppress(VoxgateError, OSError):  # whoever opens the file next says what is wrong with it
        return ModelFiles.open(path, mmproj).mmproj if is_text_model(GgufFile(path)) else None
    return None


def main_files(paths: Sequence[Path], mmproj: Path | None = None) -> list[Path]:
    """Without the mmprojs that belong to the others, since `*.gguf` names those too."""
    if len(paths) == 1:
        return list(paths)
    halves = [half for path in paths if (half := _mmproj_of(path, mmproj))]
    return [path for path in dict.fromkeys(paths) if not (os.path.exists(path) and any(map(path.samefile, halves)))]
