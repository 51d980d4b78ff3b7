"""The engines of other projects, by name."""

from voxgate.engines.engine import Transcriber
from voxgate.engines.llama_cpp.engine import LlamaCpp
from voxgate.engines.options import EngineOptions
from voxgate.engines.transcribe_cpp import TranscribeCpp


def other_engine(options: EngineOptions) -> Transcriber | None:
    """None is voxgate's own runtime."""
    if options.engine == "llama.cpp":
        return LlamaCpp(options.llama_lib, options.flash_attn)
    return TranscribeCpp() if options.engine == "transcribe-cpp" else None
