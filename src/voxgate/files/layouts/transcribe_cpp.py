"""transcribe.cpp's layout: one file, with the catalog's own names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from voxgate.errors import VoxgateError
from voxgate.files.ggml import TensorType
from voxgate.files.gguf_file import GgufFile, Keys, TensorInfo
from voxgate.files.layouts.layout import Holder, Layout, Place
from voxgate.files.layouts.transcribe_cpp_keys import from_keys, to_keys
from voxgate.model.catalog import catalog
from voxgate.model.family import FAMILIES, Family
from voxgate.model.hparams import Hyperparameters


@dataclass(frozen=True)
class TranscribeCppLayout(Layout):
    family: Family
    name = "transcribe.cpp"
    convolution_types = ("F32", "F16")

    @classmethod
    def of(cls, file: GgufFile) -> "TranscribeCppLayout | None":
        family = FAMILIES.get(str(file.keys.get(Keys.General.ARCHITECTURE)))
        return cls(family) if family and any(key.startswith("stt.") for key in file.keys) else None

    def convolution_type(self, matrix_type: str) -> str:
        return "F16" if matrix_type == "BF16" else "F32"

    def architecture(self, holder: Holder) -> str:
        return self.family.architecture

    def places(self, hp: Hyperparameters) -> list[Place]:
        return [Place(entry, entry.name, entry.shape) for entry in catalog(hp)]

    def model_keys(self, hp: Hyperparameters, holder: Holder) -> dict[str, Any]:
        return to_keys(hp)

    def labels(self, name: str, holder: Holder, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
        return {
            "stt.variant": name.lower(),
            "stt.capability.lang_detect": True,
            "stt.capability.translate": self.family.translates,
            "stt.capability.streaming": self.family.streams or None,
            "stt.translation.target_languages": list(self.family.languages) if self.family.translates else None,
        }

    def hyperparameters(self, files: Mapping[Holder, GgufFile]) -> Hyperparameters:
        return from_keys(files[Holder.MAIN].keys, files[Holder.MAIN].path)

    def require_runnable(self, hp: Hyperparameters, types: Mapping[str, TensorType]) -> None:
        for name, kind in types.items():
            if kind != (up := types[name.replace(".ffn.gate.", ".ffn.up.")]):
                raise VoxgateError(
                    f"{name} would be {kind.name} and its ffn.up {up.name}, but transcribe.cpp joins the two. "
                    "Give them one type, as in --type-for '*.ffn.*=f32'."
                )
