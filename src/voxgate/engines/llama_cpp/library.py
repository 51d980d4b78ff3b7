"""A build of llama.cpp, loaded. Every struct is laid out as that build's headers say."""

import sys
from typing import Any

import numpy as np
from cffi import FFI

from voxgate.engines.llama_cpp.builds import LlamaBuild
from voxgate.engines.llama_cpp.declarations import declarations

_FUNCTIONS = """
    ggml_backend_load_all_from_path ggml_backend_tensor_get ggml_nbytes ggml_op_desc
    llama_backend_init llama_batch_free llama_batch_init llama_context_default_params llama_decode llama_get_logits_ith
    llama_init_from_model llama_log_set llama_model_default_params llama_model_get_vocab llama_model_load_from_file
    llama_token_to_piece llama_tokenize llama_vocab_is_eog
    mtmd_audio_stream_flush mtmd_audio_stream_get_output_embd mtmd_audio_stream_init mtmd_audio_stream_params_default
    mtmd_audio_stream_push mtmd_audio_stream_step
    mtmd_bitmap_init_from_audio mtmd_context_params_default mtmd_default_marker mtmd_encode_chunk mtmd_get_output_embd
    mtmd_init_from_file mtmd_input_chunk_get_n_tokens mtmd_input_chunk_get_tokens_text mtmd_input_chunk_get_type
    mtmd_input_chunks_get mtmd_input_chunks_init mtmd_input_chunks_size mtmd_log_set mtmd_tokenize
"""


class Library:
    def __init__(self, build: LlamaBuild) -> None:
        self.ffi = FFI()
        headers = (header.read_text(errors="replace") for header in build.headers)
        self.ffi.cdef(declarations(headers, _FUNCTIONS.split()))
        self.c: Any = self.ffi.dlopen(str(build.library))  # which finds the symbols of libllama and libggml too
        self._log = self.ffi.callback("ggml_log_callback", self._print_if_error)
        self.c.llama_log_set(self._log, self.ffi.NULL)
        self.c.mtmd_log_set(self._log, self.ffi.NULL)
        self.c.ggml_backend_load_all_from_path(bytes(build.backends))
        self.c.llama_backend_init()

    def _print_if_error(self, level: int, text: Any, _: Any) -> None:
        if level == self.c.GGML_LOG_LEVEL_ERROR:
            print(self.text(text), end="", file=sys.stderr, flush=True)

    def text(self, characters: Any) -> str:
        return self.ffi.string(characters).decode(errors="replace")

    def floats(self, pointer: Any, *shape: int) -> np.ndarray:
        return np.frombuffer(self.ffi.buffer(pointer, 4 * int(np.prod(shape))), np.float32).reshape(shape).copy()

    def values(self, tensor: Any) -> np.ndarray:
        """Of a float32 tensor, in NumPy's order."""
        data = np.empty(self.c.ggml_nbytes(tensor), np.uint8)
        self.c.ggml_backend_tensor_get(tensor, self.ffi.from_buffer(data), 0, data.size)
        return np.ndarray(list(tensor.ne)[::-1], np.float32, data, strides=list(tensor.nb)[::-1])
