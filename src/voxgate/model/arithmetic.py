"""How a port says that it rounds."""

import platform
from dataclasses import dataclass
from enum import StrEnum

from voxgate.errors import VoxgateError
from voxgate.model.gates import Side


class Rounding(StrEnum):
    F32 = "f32"
    GGML = "ggml"
    GGML_ARM = "ggml-arm"
    F16 = "f16"
    BF16 = "bf16"


def ggml_rounding() -> Rounding:
    """On this machine."""
    return Rounding.GGML_ARM if platform.machine().lower() in ("aarch64", "arm64") else Rounding.GGML


@dataclass(frozen=True)
class Arithmetic:
    enc: Rounding = Rounding.F32
    dec: Rounding = Rounding.F32

    @classmethod
    def parse(cls, text: str) -> "Arithmetic":
        """`bf16` for both sides, or `enc=f32,dec=bf16`. A side that is not named is `f32`."""
        parts = [part.strip() for part in text.lower().split(",")]
        try:
            if "=" not in text and len(parts) == 1:
                return cls(Rounding(parts[0]), Rounding(parts[0]))
            named = {Side(side).value: Rounding(name) for side, name in (part.split("=") for part in parts)}
            if len(named) == len(parts):
                return cls(**named)
        except ValueError:
            pass
        raise VoxgateError(
            f"--arithmetic takes one of {', '.join(Rounding)}, or one for each side, as in enc=f32,dec=bf16; "
            f"not {text!r}."
        )

    def __getitem__(self, side: Side) -> Rounding:
        return getattr(self, side)

    def __str__(self) -> str:
        return self.enc.value if self.enc is self.dec else f"enc={self.enc},dec={self.dec}"
