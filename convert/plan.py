"""Everything that a conversion will write, worked out from headers alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.checkpoint.tensors import SourceTensor
from voxgate.convert.metadata import identity_keys, model_keys
from voxgate.convert.presets import AUTO, TypePolicy, file_type
from voxgate.convert.sources import source_for
from voxgate.files.ggml import TensorType
from voxgate.files.gguf_file import Keys, TensorInfo, aligned
from voxgate.files.gguf_header import pack_header
from voxgate.files.layouts.layout import Holder, Layout, Place
from voxgate.files.layouts.pairing import twin_path
from voxgate.files.layouts.transcribe_cpp import TranscribeCppLayout
from voxgate.files.stamps import DIGESTS_KEY, KEYS_DIGEST_KEY

NO_DIGEST = "?" * 32


@dataclass(frozen=True)
class FilePlan:
    keys: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @cached_property
    def header(self) -> bytes:
        """With blanks for the digests, which the writer fills in."""
        return pack_header(self.keys, self.tensors)

    @property
    def size(self) -> int:
        return len(self.header) + sum(aligned(info.nbytes) for info in self.tensors.values())


def _table(places: Sequence[Place], types: Mapping[str, TensorType]) -> dict[str, TensorInfo]:
    tensors, offset = {}, 0
    for place in places:
        tensors[place.name] = TensorInfo(types[place.entry.name], place.shape, offset)
        offset += aligned(tensors[place.name].nbytes)
    return tensors


def _commonest_type(places: Sequence[Place], sources: Mapping[str, SourceTensor]) -> str:
    weights: Counter[str] = Counter()
    for place in places:
        weights[sources[place.name].dtype] += math.prod(place.shape) * place.entry.role.is_matrix
    return weights.most_common(1)[0][0]


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    layout: Layout
    type_name: str
    sources: dict[str, SourceTensor]  # by their names in the files
    files: dict[Holder, FilePlan]

    @classmethod
    def make(
        cls, checkpoint: Checkpoint, preset: str = AUTO, overrides: Sequence[str] = (), layout: Layout | None = None
    ) -> "Plan":
        layout = layout or TranscribeCppLayout(checkpoint.hp.family)
        places = layout.places(checkpoint.hp)
        policy = TypePolicy(preset, overrides, layout, places)
        sources = {place.name: source_for(place, checkpoint) for place in places}
        types = {place.entry.name: policy.type_of(place.entry, sources[place.name].dtype) for place in places}
        layout.require_runnable(checkpoint.hp, types)
        type_name = _commonest_type(places, sources) if policy.preset == AUTO else policy.preset
        files = {}
        for holder in layout.holders:
            tensors = _table([place for place in places if place.holder is holder], types)
            keys = {
                Keys.General.ARCHITECTURE: layout.architecture(holder),
                Keys.General.FILE_TYPE: file_type(type_name),
                **identity_keys(checkpoint, layout, holder, tensors),
                KEYS_DIGEST_KEY: NO_DIGEST,
                DIGESTS_KEY: [NO_DIGEST] * len(tensors),
                **model_keys(checkpoint, layout, holder),
            }
            files[holder] = FilePlan(keys, tensors)
        return cls(checkpoint, layout, type_name, sources, files)

    @property
    def file_name(self) -> str:
        return f"{self.checkpoint.source.name}{self.layout.tag}-{self.type_name}.gguf"

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: info for file in self.files.values() for name, info in file.tensors.items()}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def by_path(self, output: str | Path | None) -> dict[Path, FilePlan]:
        """`output` is the main file or its folder, by default the current one."""
        main = Path(output or ".")
        if main.is_dir() or str(output).endswith("/"):
            main /= self.file_name
        return {main if holder is Holder.MAIN else twin_path(main): file for holder, file in self.files.items()}
