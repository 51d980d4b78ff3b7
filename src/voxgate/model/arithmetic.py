"""How a port says that it rounds: a number format for each place, on each side of the model."""

import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from voxgate.errors import VoxgateError
from voxgate.model.gates import Side


class Place(StrEnum):
    INPUTS = "inputs"  # of each linear layer
    CONV = "conv"  # the input and the kernel of each convolution
    KV = "kv"
    RESULTS = "results"  # of every operation


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # after the leading one. For whole numbers, of the largest that shares a scale
    is_scaled: bool = False
    block: int | None = None  # how many values share a scale, if fewer than a row

    @classmethod
    def in_blocks(cls, size: int) -> "Format":
        return cls(f"int8:{size}", 6, is_scaled=True, block=size)

    def __str__(self) -> str:
        return self.name


F32, TF32, F16, BF16 = Format("f32", 23), Format("tf32", 10), Format("f16", 10), Format("bf16", 7)
FP8 = Format("fp8", 3, is_scaled=True)
INT8_ROW, INT8_TENSOR = Format("int8:row", 6, is_scaled=True), Format("int8:tensor", 6, is_scaled=True)
FORMATS = {one.name: one for one in (F32, TF32, F16, BF16, FP8, INT8_TENSOR, INT8_ROW)}
BY_WEIGHTS = Format("ggml", 10)  # ggml's choice for the type of each product's weights, which is F16 or coarser


@dataclass(frozen=True)
class Rounding:
    """Of one side. The first four fields are the places, and only a preset sets the others."""

    inputs: Format = F32
    conv: Format = F32
    kv: Format = F32
    results: Format = F32
    queries: Format = F32
    weights: Format = F32  # of each linear layer
    sums_attention_in_f16: bool = False  # in short batches
    sums_in_f16_lanes: bool = False  # the products of F16 weights

    def __getitem__(self, place: Place) -> Format:
        return getattr(self, place)

    @property
    def storage(self) -> Format:
        """A port that computes in a float format holds its weights and its mel in that too."""
        return F32 if self.results.is_scaled else self.results

    def having(self, place: Place, format: Format) -> "Rounding":
        return replace(self, **{place.value: format})  # type: ignore[arg-type]


_GGML = Rounding(BY_WEIGHTS, BY_WEIGHTS, F16, queries=F16, sums_attention_in_f16=True)
PRESETS = {
    "f32": Rounding(),
    "tf32": Rounding(TF32, TF32, TF32, queries=TF32, weights=TF32),
    "ggml": _GGML,
    "ggml-arm": replace(_GGML, sums_in_f16_lanes=True),
    "f16": Rounding(results=F16),
    "bf16": Rounding(results=BF16),
}
FLOAT32 = PRESETS["f32"]
_USAGE = (
    f"--arithmetic takes settings such as bf16, enc=f32,dec=bf16 or bf16,dec.kv=fp8. The presets are "
    f"{', '.join(PRESETS)}. The places are {', '.join(Place)}. The formats are {', '.join(FORMATS)} and int8:N."
)


def ggml_preset() -> str:
    """On this machine."""
    return "ggml-arm" if platform.machine().lower() in ("aarch64", "arm64") else "ggml"


def sides_with(place: Place) -> list[Side]:
    return [Side.ENCODER] if place is Place.CONV else list(Side)


def _format(name: str) -> Format:
    in_blocks = re.fullmatch(r"int8:([1-9][0-9]{0,5})", name)
    return Format.in_blocks(int(in_blocks[1])) if in_blocks else FORMATS[name]


@dataclass(frozen=True)
class _Setting:
    sides: list[Side]
    preset: Rounding = FLOAT32
    place: Place | None = None  # if there is one, it gets the format and the preset does not count
    format: Format = F32

    @classmethod
    def parse(cls, text: str) -> "_Setting":
        target, _, value = (part.strip() for part in text.rpartition("="))
        if "=" not in text or target in list(Side):
            return cls([Side(target)] if target else list(Side), PRESETS[value])
        side, dot, name = target.rpartition(".")
        sides = sides_with(Place(name))
        return cls([sides[sides.index(Side(side))]] if dot else sides, place=Place(name), format=_format(value))

    def applied_to(self, rounding: Rounding) -> Rounding:
        return rounding.having(self.place, self.format) if self.place else self.preset

    def undoes(self, earlier: "_Setting") -> bool:
        """A preset may refine one for both sides, but would drop a place without a word."""
        covered = [side in self.sides for side in earlier.sides]
        return not self.place and (any(covered) if earlier.place else all(covered))


def _nearest_preset(rounding: Rounding) -> str:
    """The one from which the fewest places lead to this rounding."""

    def settings_needed(name: str) -> int:
        preset = PRESETS[name]
        differing = [place for place in Place if preset[place] != rounding[place]]
        reached = replace(preset, **{place.value: rounding[place] for place in differing})  # type: ignore[arg-type]
        return len(differing) if reached == rounding else len(Place) + 1

    return min(PRESETS, key=settings_needed)


@dataclass(frozen=True)
class Arithmetic:
    enc: Rounding = FLOAT32
    dec: Rounding = FLOAT32

    @classmethod
    def parse(cls, text: str) -> "Arithmetic":
        """Each setting refines those before it. What none of them names is `f32`."""
        arithmetic, earlier = cls(), list[_Setting]()
        for part in text.lower().split(","):
            try:
                setting = _Setting.parse(part)
            except (KeyError, ValueError):
                raise VoxgateError(f"{part!r} is no setting. {_USAGE}") from None
            if any(map(setting.undoes, earlier)):
                raise VoxgateError(f"--arithmetic takes a preset first: here {part.strip()} undoes what is before it.")
            for side in setting.sides:
                arithmetic = arithmetic.having([side], setting.applied_to(arithmetic[side]))
            earlier.append(setting)
        return arithmetic

    def __getitem__(self, side: Side) -> Rounding:
        return getattr(self, side)

    def having(self, sides: Iterable[Side], rounding: Rounding) -> "Arithmetic":
        return replace(self, **{side.value: rounding for side in sides})

    def _refinements(self, presets: dict[Side, str]) -> Iterator[str]:
        for place in Place:
            sides = sides_with(place)
            changed = [side for side in sides if self[side][place] != PRESETS[presets[side]][place]]
            if changed and len({self[side][place] for side in sides}) == 1:
                yield f"{place}={self.enc[place]}"
            else:
                yield from (f"{side}.{place}={self[side][place]}" for side in changed)

    def __str__(self) -> str:
        presets = {side: _nearest_preset(self[side]) for side in Side}
        enc, dec = presets.values()
        first, refinements = enc if enc == dec else f"enc={enc},dec={dec}", list(self._refinements(presets))
        return ",".join(refinements if refinements and first == "f32" else [first, *refinements])
