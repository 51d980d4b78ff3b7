"""llama.cpp's names for the catalog's tensors."""

import re

from voxgate.files.gguf_package import constants


def _named(kind: str) -> str:
    return constants.TENSOR_NAMES[constants.MODEL_TENSOR[kind]]


# By the catalog's name, with N for a block's number. The `gguf` package has no names for the ada layers.
_LAYERS = {
    "enc.conv.0": _named("A_ENC_CONV1D").format(bid=1),
    "enc.conv.1": _named("A_ENC_CONV1D").format(bid=2),
    "enc.pos_emb": _named("A_ENC_EMBD_POS"),
    "enc.blocks.N.norm_attn": _named("A_ENC_INPUT_NORM"),
    "enc.blocks.N.attn.q": _named("A_ENC_ATTN_Q"),
    "enc.blocks.N.attn.k": _named("A_ENC_ATTN_K"),
    "enc.blocks.N.attn.v": _named("A_ENC_ATTN_V"),
    "enc.blocks.N.attn.out": _named("A_ENC_OUTPUT"),
    "enc.blocks.N.norm_ffn": _named("A_ENC_OUTPUT_NORM"),
    "enc.blocks.N.ffn.fc1": _named("A_ENC_FFN_UP"),
    "enc.blocks.N.ffn.fc2": _named("A_ENC_FFN_DOWN"),
    "enc.blocks.N.ffn.gate": _named("A_ENC_FFN_GATE"),
    "enc.blocks.N.ffn.up": _named("A_ENC_FFN_UP"),
    "enc.blocks.N.ffn.down": _named("A_ENC_FFN_DOWN"),
    "enc.ln_post": _named("A_POST_NORM"),
    "enc.final_norm": _named("A_POST_NORM"),
    "proj.linear_1": _named("A_MMPROJ").format(bid=1),
    "proj.linear_2": _named("A_MMPROJ").format(bid=2),
    "dec.token_embd": _named("TOKEN_EMBD"),
    "dec.blocks.N.norm_attn": _named("ATTN_NORM"),
    "dec.blocks.N.attn.q": _named("ATTN_Q"),
    "dec.blocks.N.attn.k": _named("ATTN_K"),
    "dec.blocks.N.attn.v": _named("ATTN_V"),
    "dec.blocks.N.attn.o": _named("ATTN_OUT"),
    "dec.blocks.N.norm_ffn": _named("FFN_NORM"),
    "dec.blocks.N.ffn.gate": _named("FFN_GATE"),
    "dec.blocks.N.ffn.up": _named("FFN_UP"),
    "dec.blocks.N.ffn.down": _named("FFN_DOWN"),
    "dec.blocks.N.ada.linear_1": "blk.{bid}.ffn_norm_ada_down",
    "dec.blocks.N.ada.linear_2": "blk.{bid}.ffn_norm_ada_up",
    "dec.output_norm": _named("OUTPUT_NORM"),
    "dec.output": _named("OUTPUT"),
}
_UNPOOLED_LAYERS = _LAYERS | {"enc.ln_post": _named("A_MM_NORM_PRE")}
BEFORE_AUDIO, AFTER_AUDIO = _named("V_TOK_BOI"), _named("V_TOK_EOI")


def stored_name(name: str, unpooled: bool) -> str:
    layer, _, leaf = name.rpartition(".")
    block = re.search(r"(?<=blocks\.)\d+", layer)
    pattern = layer.replace(block[0], "N", 1) if block else layer
    stored = (_UNPOOLED_LAYERS if unpooled else _LAYERS)[pattern]
    return f"{stored.format(bid=block and block[0])}.{leaf}"
