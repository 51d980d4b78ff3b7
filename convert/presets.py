"""Which type each tensor gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from voxgate.errors import VoxgateError
from voxgate.files.ggml import TYPES, TensorType
from voxgate.model.catalog import Entry, Role

AUTO = "AUTO"


@dataclass(frozen=True)
class Preset:
    file_type: int  # `general.file_type`
    linear: str
    attention_output: str | None = None
    embedding: str | None = None


PRESETS = {
    "F32": Preset(0, "F32"),
    "F16": Preset(1, "F16"),
    "BF16": Preset(32, "BF16"),
    "Q8_0": Preset(7, "Q8_0"),
    "Q6_K": Preset(18, "Q6_K"),
    "Q5_K_M": Preset(17, "Q5_K", "Q8_0", "Q6_K"),
    "Q4_K_M": Preset(15, "Q4_K", "Q8_0", "Q6_K"),
    "Q5_1": Preset(9, "Q5_1"),
    "Q5_0": Preset(8, "Q5_0"),
    "Q4_1": Preset(3, "Q4_1"),
    "Q4_0": Preset(2, "Q4_0"),
}


def _known(name: str, choices: Sequence[str]) -> str:
    if name.upper() not in choices:
        raise VoxgateError(f"{name!r} is not a type. Choose from {', '.join(choices).lower()}.")
    return name.upper()


def _that_fits(name: str, row_length: int) -> TensorType:
    return next(TYPES[choice] for choice in (name, "Q8_0", "F16") if row_length % TYPES[choice].block_weights == 0)


class TypePolicy:
    """A preset, with `PATTERN=TYPE` overrides of which the last match wins."""

    def __init__(self, preset: str, overrides: Sequence[str], entries: list[Entry]) -> None:
        self.preset = _known(preset, [AUTO, *PRESETS])
        self._overridden: dict[str, str] = {}
        for override in overrides:
            pattern, _, name = override.rpartition("=")
            matched = [entry.name for entry in entries if entry.role.is_matrix and fnmatchcase(entry.name, pattern)]
            if not matched:
                raise VoxgateError(
                    f"--type-for {override} matches no weight matrix. Give PATTERN=TYPE, such as 'enc.*=q8_0'; "
                    "--dry-run lists the names."
                )
            self._overridden |= dict.fromkeys(matched, _known(name, list(TYPES | PRESETS)))

    def type_of(self, entry: Entry, stored: str) -> TensorType:
        if entry.role is Role.FLOAT:
            return TYPES["F32"]
        name = self._overridden.get(entry.name, stored if self.preset == AUTO else self.preset)
        if entry.role is Role.CONV:
            return TYPES["F16" if name == "BF16" else "F32"]
        if preset := PRESETS.get(name):
            by_role = {Role.ATTENTION_OUTPUT: preset.attention_output, Role.EMBEDDING: preset.embedding}
            name = by_role.get(entry.role) or preset.linear
        return _that_fits(name, entry.shape[-1])
