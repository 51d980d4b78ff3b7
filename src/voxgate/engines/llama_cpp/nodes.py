"""Which node of llama.cpp's graphs is which gate, and the callback that dumps them."""

from collections.abc import Collection
from typing import Any

import numpy as np

from voxgate.engines.llama_cpp.library import Library
from voxgate.files.dumps import DumpWriter
from voxgate.files.layouts.llama_cpp_names import stored_name
from voxgate.model.gates import ENCODED, FUSED, HIDDEN, MEL, PROJECTED, STEM, Graph, Part, Side, block_gate
from voxgate.model.hparams import Hyperparameters

# By a node's name less its block's number. Where several nodes are one gate, the last counts.
_OF_AUDIO_BLOCKS = {
    "layer_inp_normed": Part.ATTN_IN,
    **{"Qcur": Part.Q, "Kcur": Part.K, "Vcur": Part.V},
    **{"q": Part.Q_ROT, "k": Part.K_ROT, "v": Part.V},
    **{"kqv_out": Part.MIXED, "attn_out": Part.ATTN_OUT, "ffn_inp_normed": Part.FFN_IN},
    **{"ffn_gelu_erf": Part.FFN_HIDDEN, "ffn_swiglu": Part.FFN_HIDDEN, "ffn_out": Part.FFN_OUT},
    "layer_out": "out",
}
_OF_TEXT_BLOCKS = {
    "attn_norm": Part.ATTN_IN,
    **{"Qcur": Part.Q, "Kcur": Part.K, "Vcur": Part.V},
    **{"kqv_out": Part.MIXED, "attn_out": Part.ATTN_OUT, "ffn_norm": Part.FFN_IN, "ffn_norm_ada": Part.FFN_IN},
    **{"ffn_swiglu": Part.FFN_HIDDEN, "ffn_out": Part.FFN_OUT},
    "l_out": "out",
}
_ROTATED = {Part.Q: Part.Q_ROT, Part.K: Part.K_ROT}
_UNPOOLED_NORM = stored_name("enc.ln_post.bias", unpooled=True)
_CONTEXT_FRAMES = 2  # of the mel, which Realtime's encoder is given again at each call


class NodeTap:
    def __init__(
        self, library: Library, writer: DumpWriter, hp: Hyperparameters, unpooled: bool, gates: Collection[str]
    ) -> None:
        self._library, self._writer, self._hp, self._unpooled = library, writer, hp, unpooled
        self._graph, self._wanted = Graph(hp, inner=gates), set(gates)
        self._held: dict[str, np.ndarray] = {}
        self.error: BaseException | None = None  # it cannot be raised through C
        kind = "ggml_backend_sched_eval_callback"
        self.on_audio_node = library.ffi.callback(kind, self._on_audio_node, onerror=self._keep_error)
        self.on_text_node = library.ffi.callback(kind, self._on_text_node, onerror=self._keep_error)

    def _keep_error(self, _: object, error: BaseException, __: object) -> None:
        self.error = self.error or error

    def _name(self, node: Any) -> str:
        return self._library.text(node.name) if node else ""

    def _operation(self, node: Any) -> str:
        return self._library.text(self._library.c.ggml_op_desc(node))

    def _in_block(self, side: Side, node: Any, parts: dict[str, str]) -> list[str]:
        name, _, block = self._name(node).rpartition("-")
        if name not in parts or not block.isdecimal():
            return []
        part = parts[name]
        if part in _ROTATED and self._operation(node) == "ROPE":
            part = _ROTATED[Part(part)]
        return [f"{side}.block.{block}.{part}"]

    def _audio_gates(self, node: Any) -> list[str]:
        if self._name(node.src[1]) == _UNPOOLED_NORM:
            return [ENCODED]
        last_block = block_gate(Side.ENCODER, self._hp.encoder.layers - 1)
        named = {
            "after_conv1d": [STEM, f"{Side.ENCODER}.{Part.CONV_1}"],
            "after_transformer": [last_block if self._unpooled else ENCODED],
            "projected": [PROJECTED],
        }
        if self._name(node) in named or ENCODED in self._held:  # a projector may number its nodes like a block
            return named.get(self._name(node), [])
        return self._in_block(Side.ENCODER, node, _OF_AUDIO_BLOCKS)

    def _take(self, gates: list[str], node: Any, ask: bool) -> bool:
        """llama.cpp asks before it computes a node, and calls again after it if the answer was yes."""
        wanted = self._wanted.intersection(gates)
        for gate in () if ask else wanted:
            self._held[gate] = self._library.values(node).reshape(-1, self._graph[gate].width)
        return bool(wanted) or not ask

    def _on_audio_node(self, node: Any, ask: bool, _: Any) -> bool:
        if ask and self._wanted and self._name(node.src[1]) == "inp_raw" and self._operation(node) == "IM2COL":
            self.flush()  # the graph begins again
            mel = self._library.values(node.src[1]).reshape(self._hp.mels, -1).T
            self._held[MEL] = mel[_CONTEXT_FRAMES:] if self._hp.family.streams else mel
        return self._take(self._audio_gates(node), node, ask)

    def _on_text_node(self, node: Any, ask: bool, _: Any) -> bool:
        name = self._name(node)
        if name == "norm-0" and FUSED not in self._held:
            return self._take([FUSED], node.src[0], ask)
        gates = [HIDDEN] if name == "result_norm" else self._in_block(Side.DECODER, node, _OF_TEXT_BLOCKS)
        return self._take(gates, node, ask)

    def flush(self) -> None:
        """Write what one run of a graph gave."""
        held, self._held = self._held, {}
        for gate, rows in held.items():
            self._writer.append(gate, rows[1:-1] if gate == PROJECTED and self._unpooled else rows)
