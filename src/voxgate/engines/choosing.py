"""The engines of other projects, by name."""

from pathlib import Path

from voxgate.engines.engine import Transcriber
from voxgate.engines.llama_cpp.engine import LlamaCpp
from voxgate.engines.transcribe_cpp import TranscribeCpp
from voxgate.errors import VoxgateError

ENGINES = ("runtime", "transcribe-cpp", "llama.cpp")


def require_engine(name: str, llama_lib: Path | None, flash_attention: bool) -> None:
    if name not in ENGINES:
        raise VoxgateError(f"--engine takes one of {', '.join(ENGINES)}.")
    if name != "llama.cpp" and (llama_lib or not flash_attention):
        raise VoxgateError("--llama-lib and --no-flash-attn need --engine llama.cpp.")


def other_engine(name: str, llama_lib: Path | None, flash_attention: bool) -> Transcriber | None:
    """None is voxgate's own runtime."""
    if name == "llama.cpp":
        return LlamaCpp(llama_lib and Path(llama_lib), flash_attention)
    return TranscribeCpp() if name == "transcribe-cpp" else None
