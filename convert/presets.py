"""Which type each tensor gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from voxgate.errors import VoxgateError
from voxgate.files.ggml import TYPES, TensorType
from voxgate.files.gguf_package import constants
from voxgate.files.layouts.layout import Layout, Place
from voxgate.model.catalog import Entry, Role

AUTO = "AUTO"


@dataclass(frozen=True)
class Preset:
    linear: str
    attention_output: str | None = None
    embedding: str | None = None


PRESETS = {
    **{name: Preset(name) for name in ("F32", "F16", "BF16", "Q8_0", "Q6_K")},
    "Q5_K_M": Preset("Q5_K", "Q8_0", "Q6_K"),
    "Q4_K_M": Preset("Q4_K", "Q8_0", "Q6_K"),
    **{name: Preset(name) for name in ("Q5_1", "Q5_0", "Q4_1", "Q4_0")},
}
WRITTEN_TYPES = tuple(preset.linear for preset in PRESETS.values())


def file_type(preset: str) -> int:
    """The value of `general.file_type`."""
    return constants.LlamaFileType["ALL_F32" if preset == "F32" else f"MOSTLY_{preset}"].value


def _known(name: str, choices: Sequence[str]) -> str:
    if name.upper() not in choices:
        raise VoxgateError(f"{name!r} is not a type. Choose from {', '.join(choices).lower()}.")
    return name.upper()


def _that_fits(name: str, row_length: int) -> TensorType:
    return next(TYPES[choice] for choice in (name, "Q8_0", "F16") if row_length % TYPES[choice].block_weights == 0)


class TypePolicy:
    """A preset, with `PATTERN=TYPE` overrides of which the last match wins."""

    def __init__(self, preset: str, overrides: Sequence[str], layout: Layout, places: Sequence[Place]) -> None:
        self.preset, self._layout = _known(preset, [AUTO, *PRESETS]), layout
        matrices = [
            (name, place.entry.name)
            for place in places
            if place.entry.role.is_matrix
            for name in (place.entry.name, place.name)
        ]
        self._overridden: dict[str, str] = {}
        for override in overrides:
            pattern, _, name = override.rpartition("=")
            matched = [entry for alias, entry in matrices if fnmatchcase(alias, pattern)]
            if not matched:
                raise VoxgateError(
                    f"--type-for {override} matches no weight matrix. Give PATTERN=TYPE, such as 'enc.*=q8_0'; "
                    "--dry-run lists the names."
                )
            self._overridden |= dict.fromkeys(matched, _known(name, list(dict.fromkeys([*WRITTEN_TYPES, *PRESETS]))))

    def type_of(self, entry: Entry, stored: str) -> TensorType:
        if entry.role is Role.FLOAT:
            return TYPES["F32"]
        name = self._overridden.get(entry.name, stored if self.preset == AUTO else self.preset)
        if entry.role is Role.CONV:
            return TYPES[self._layout.convolution_type(name)]
        if preset := PRESETS.get(name):
            by_role = {Role.ATTENTION_OUTPUT: preset.attention_output, Role.EMBEDDING: preset.embedding}
            name = by_role.get(entry.role) or preset.linear
        return _that_fits(name, entry.shape[-1])
