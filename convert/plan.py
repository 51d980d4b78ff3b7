"""Everything that a conversion will write, worked out from headers alone."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.metadata import identity_keys, model_keys
from voxgate.convert.presets import AUTO, PRESETS, TypePolicy
from voxgate.errors import VoxgateError
from voxgate.files.gguf_file import TensorInfo, aligned, pack_header
from voxgate.files.layouts.transcribe_cpp import DIGESTS_KEY
from voxgate.model.catalog import catalog

NO_DIGEST = "?" * 32


def _check_ffn_types(tensors: dict[str, TensorInfo]) -> None:
    for name, info in tensors.items():
        if info.type != (up := tensors[name.replace(".ffn.gate.", ".ffn.up.")]).type:
            raise VoxgateError(
                f"{name} would be {info.type.name} and its ffn.up {up.type.name}, but transcribe.cpp joins the two. "
                "Give them one type, as in --type-for '*.ffn.*=f32'."
            )


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    type_name: str
    keys: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @classmethod
    def make(cls, checkpoint: Checkpoint, preset: str = AUTO, overrides: Sequence[str] = ()) -> "Plan":
        entries = catalog(checkpoint.hp)
        policy = TypePolicy(preset, overrides, entries)
        tensors, offset = {}, 0
        weights_by_type: Counter[str] = Counter()
        for entry in entries:
            stored = checkpoint.tensors[entry.name].dtype
            tensors[entry.name] = TensorInfo(policy.type_of(entry, stored), entry.shape, offset)
            offset += aligned(tensors[entry.name].nbytes)
            weights_by_type[stored] += math.prod(entry.shape) * entry.role.is_matrix
        _check_ffn_types(tensors)
        type_name = weights_by_type.most_common(1)[0][0] if policy.preset == AUTO else policy.preset
        keys = {
            "general.architecture": checkpoint.hp.family.architecture,
            "general.file_type": PRESETS[type_name].file_type,
            **identity_keys(checkpoint),
            DIGESTS_KEY: [NO_DIGEST] * len(tensors),
            **model_keys(checkpoint),
        }
        return cls(checkpoint, type_name, keys, tensors)

    @property
    def file_name(self) -> str:
        return f"{self.checkpoint.source.name}-{self.type_name}.gguf"

    @cached_property
    def header(self) -> bytes:
        """With blanks for the digests, which the writer fills in."""
        return pack_header(self.keys, self.tensors)

    @property
    def size(self) -> int:
        return len(self.header) + sum(aligned(info.nbytes) for info in self.tensors.values())
