"""A model's two files in llama.cpp, with its decoder's state."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxgate.engines.llama_cpp.library import Library
from voxgate.engines.llama_cpp.nodes import NodeTap
from voxgate.engines.llama_cpp.orders import Orders
from voxgate.errors import VoxgateError
from voxgate.files.layouts.llama_cpp_keys import DELAY, text_architecture
from voxgate.model.hparams import TOKEN_SAMPLES, Hyperparameters

_BATCH = 512  # llama.cpp's default
_SPARE_POSITIONS = 1024  # for padding, a surplus chunk and the prompt's own tokens
_LONGEST_PIECE = 2048


class Session:
    def __init__(self, library: Library, tap: NodeTap, hp: Hyperparameters, orders: Orders, samples: int) -> None:
        self.library, self.c, self.ffi, self.tap, self.hp = library, library.c, library.ffi, tap, hp
        self._orders, self._position = orders, 0
        self._model = self._load_text_model()
        self._vocabulary = self.c.llama_model_get_vocab(self._model)
        text = len((orders.request.instruction or "").encode()) + (orders.request.max_tokens or 0)
        self._context = self._new_context(math.ceil(samples / TOKEN_SAMPLES) + text + _SPARE_POSITIONS)
        self.audio = self._load_mmproj()

    def succeeded(self, is_done: object, what: str) -> None:
        if self.tap.error:
            raise self.tap.error
        if not is_done:
            raise VoxgateError(f"It could not {what}.")
        self.tap.flush()

    def _load_text_model(self) -> Any:
        params = self.c.llama_model_default_params()
        no_devices = self.ffi.new("ggml_backend_dev_t[1]")
        overrides = self.ffi.new("struct llama_model_kv_override[2]")  # the list ends with an empty one
        params.devices, params.n_gpu_layers = no_devices, 0
        if self._orders.request.delay_ms:
            overrides[0].key = DELAY.format(arch=text_architecture(self.hp.family)).encode()
            overrides[0].tag = self.c.LLAMA_KV_OVERRIDE_TYPE_INT
            overrides[0].val_i64 = self._orders.request.delay(self.hp)
            params.kv_overrides = overrides
        model = self.c.llama_model_load_from_file(os.fsencode(self._orders.gguf), params)
        self.succeeded(model, "load the text model")
        return model

    @property
    def _attention(self) -> int:
        is_flash = self._orders.flash_attention
        return self.c.LLAMA_FLASH_ATTN_TYPE_ENABLED if is_flash else self.c.LLAMA_FLASH_ATTN_TYPE_DISABLED

    def _new_context(self, positions: int) -> Any:
        params = self.c.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = positions, _BATCH, _BATCH
        params.n_threads = params.n_threads_batch = self._orders.threads
        params.flash_attn_type, params.cb_eval = self._attention, self.tap.on_text_node
        context = self.c.llama_init_from_model(self._model, params)
        self.succeeded(context, "make a context")
        return context

    def _load_mmproj(self) -> Any:
        params = self.c.mtmd_context_params_default()
        params.use_gpu = params.print_timings = params.warmup = False
        params.n_threads = self._orders.threads
        params.flash_attn_type, params.cb_eval = self._attention, self.tap.on_audio_node
        audio = self.c.mtmd_init_from_file(os.fsencode(self._orders.mmproj), self._model, params)
        self.succeeded(audio, "load the mmproj")
        return audio

    def tokenise(self, text: str, controls: bool) -> list[int]:
        data = text.encode()
        ids = self.ffi.new("llama_token[]", len(data) + 1)
        count = self.c.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), False, controls)
        return list(ids[0:count])

    def spell(self, tokens: Sequence[int]) -> str:
        piece, data = self.ffi.new("char[]", _LONGEST_PIECE), b""
        for token in tokens:
            length = self.c.llama_token_to_piece(self._vocabulary, token, piece, len(piece), 0, False)
            data += self.ffi.unpack(piece, length)
        return data.decode(errors="replace")

    def ends_the_text(self, token: int) -> bool:
        return bool(self.c.llama_vocab_is_eog(self._vocabulary, token))

    def feed(self, inputs: Sequence[int] | np.ndarray) -> None:
        """Ids, or rows of embeddings."""
        for start in range(0, len(inputs), _BATCH):
            self._decode(np.asarray(inputs[start : start + _BATCH]))

    def _decode(self, inputs: np.ndarray) -> None:
        count, are_ids = len(inputs), inputs.ndim == 1
        batch = self.c.llama_batch_init(count, 0 if are_ids else self.hp.decoder.width, 1)
        data = inputs.astype(np.int32 if are_ids else np.float32).tobytes()
        self.ffi.memmove(batch.token if are_ids else batch.embd, data, len(data))
        batch.n_tokens = count
        for row in range(count):
            batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0] = self._position + row, 1, 0
            batch.logits[row] = bool(self._orders.gates) or row == count - 1  # the last block skips any other row
        self.succeeded(self.c.llama_decode(self._context, batch) == 0, "decode")
        self.c.llama_batch_free(batch)
        self._position += count

    def logits(self) -> np.ndarray:
        return self.library.floats(self.c.llama_get_logits_ith(self._context, -1), self.hp.vocab)
