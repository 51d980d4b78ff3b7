"""What to compare."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from voxgate.api import Build
from voxgate.engines.choosing import require_engine
from voxgate.errors import VoxgateError
from voxgate.request import Request


@dataclass(frozen=True)
class CompareOptions:
    """Each field is the `voxgate compare` option of that name."""

    source: str | Path
    audio: Sequence[str | Path]  # files or folders
    ggufs: Sequence[str | Path] = ()
    types: Sequence[str] = ()  # to convert to, with `build`
    build: Build = field(default_factory=Build)
    mmproj: Path | None = None
    references: Path | None = None  # by default, any that lie with the recordings
    request: Request = field(default_factory=Request)
    engine: str = "runtime"
    llama_lib: Path | None = None
    flash_attn: bool = True
    max_wer: float | None = None
    max_kl: float | None = None
    scheduler: str | None = None

    def validate(self) -> None:
        require_engine(self.engine, self.llama_lib, self.flash_attn)
        if not (self.ggufs or self.types):
            raise VoxgateError("There is nothing to compare. Name some GGUF files, or types, as in --type q4_k_m.")
        if not self.types and (self.build.type_for or self.build.layout or self.build.unpooled):
            raise VoxgateError("--type-for, --layout and --unpooled say how to convert, so they need --type.")
        if not self.audio:
            raise VoxgateError("Give some recordings with --audio.")
        if self.engine == "transcribe-cpp" and self.request.max_tokens:
            raise VoxgateError("transcribe.cpp has no token cap, so --max-tokens cannot go with it.")
        if not 0 <= (self.max_wer or 0) <= 1:
            raise VoxgateError("--max-wer is a fraction from 0 to 1: for 2%, give 0.02.")
        if not (self.max_kl or 0) >= 0:
            raise VoxgateError("--max-kl must be a number from 0 up.")
