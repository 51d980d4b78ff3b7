"""The engines of other projects, by name."""

from pathlib import Path

from voxgate.parity.engines.engine import Transcriber
from voxgate.parity.engines.llama_cpp.engine import LlamaCpp
from voxgate.parity.engines.transcribe_cpp import TranscribeCpp


def other_engine(name: str, llama_lib: Path | None, flash_attention: bool) -> Transcriber | None:
    """None is voxgate's own runtime."""
    if name == "llama.cpp":
        return LlamaCpp(llama_lib and Path(llama_lib), flash_attention)
    return TranscribeCpp() if name == "transcribe-cpp" else None
