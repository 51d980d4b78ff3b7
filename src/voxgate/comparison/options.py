"""What to compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from voxgate.convert.options import Build
from voxgate.engines.options import EngineOptions
from voxgate.errors import VoxgateError
from voxgate.request import Request
from voxgate.support.options import group, normalise, option


@dataclass(frozen=True)
class CompareOptions(EngineOptions):
    source: str | Path
    audio: Sequence[str | Path] = option((), "The recordings.", "FILE|FOLDER...")
    ggufs: Sequence[str | Path] = option((), "The files to compare.", flag="gguf")
    types: Sequence[str] = option((), "Convert to this type, and compare it.", "TYPE", flag="type")
    build: Build = group(Build, without=["type"])
    mmproj: Path | None = option(None, "Of a llama.cpp text model.  [default: the one beside it that fits]", "FILE")
    references: Path | None = option(
        None, "True transcripts, in CSV, TSV or JSON Lines.  [default: any that lie with the recordings]", "FILE|FOLDER"
    )
    request: Request = group(Request)
    max_wer: float | None = option(None, "Fail a file past this WER against the source, as in 0.01.", "X")
    max_kl: float | None = option(None, "Fail a file past this mean KL divergence.", "X")
    scheduler: str | None = option(None, "Run the clips on this Dask cluster.", "ADDRESS")

    def __post_init__(self) -> None:
        normalise(self)

    def validate(self) -> None:
        super().validate()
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
