"""The options that choose an engine, and each engine's own."""

from dataclasses import dataclass
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.support.options import option

ENGINES = ("runtime", "transcribe-cpp", "llama.cpp")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    engine: str = option("runtime", "The port to run.", choices=ENGINES)
    llama_lib: Path | None = option(
        None, "Your build of llama.cpp.  [default: that of llama-mtmd-cli on PATH, or llama-cpp-python's]", "DIR"
    )
    flash_attn: bool = option(True, "Whether llama.cpp uses flash attention, as it does by default.")

    def validate(self) -> None:
        if self.engine not in ENGINES:
            raise VoxgateError(f"--engine takes one of {', '.join(ENGINES)}.")
        if self.engine != "llama.cpp" and (self.llama_lib or not self.flash_attn):
            raise VoxgateError("--llama-lib and --no-flash-attn need --engine llama.cpp.")
