"""Every tensor of a model: its names in GGUF, Hugging Face and Mistral's own layout, its shape and its role."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from voxgate.model.family import Family
from voxgate.model.hparams import ADA_WIDTH, N_FFT, Hyperparameters, Stack

EMBEDDING, HEAD = "dec.token_embd.weight", "dec.output.weight"
FILTERBANK, WINDOW = "frontend.mel_filterbank", "frontend.window"
POSITIONS, TIME_FREQUENCIES = "enc.pos_emb.weight", "dec.time_embed.inv_freq"
HF_HEAD, NATIVE_HEAD = "language_model.lm_head.weight", "output.weight"


class Role(Enum):
    LINEAR = auto()
    ATTENTION_OUTPUT = auto()
    EMBEDDING = auto()
    CONV = auto()
    FLOAT = auto()  # norms, biases, tables and baked buffers: always F32

    @property
    def is_matrix(self) -> bool:
        return self not in (Role.CONV, Role.FLOAT)


@dataclass(frozen=True)
class Entry:
    name: str
    hf: str | None  # None where that layout lacks the tensor, and the converter computes it
    native: str | None
    shape: tuple[int, ...]
    role: Role
    gate: str = ""  # the first gate that it feeds
    rope_head: int = 0  # the head size, if the native layout interleaves its rows for RoPE

    @property
    def is_audio(self) -> bool:
        return not self.name.startswith("dec.")


def _layer(
    names: tuple[str, str, str], *shape: int, role: Role = Role.LINEAR, bias: bool = False, rope_head: int = 0
) -> Iterator[Entry]:
    name, hf, native = names
    role = Role.FLOAT if len(shape) == 1 else role
    yield Entry(f"{name}.weight", f"{hf}.weight", f"{native}.weight", shape, role, rope_head=rope_head)
    if bias:
        yield Entry(f"{name}.bias", f"{hf}.bias", f"{native}.bias", shape[:1], Role.FLOAT, rope_head=rope_head)


def _block(stack: Stack, encoder: bool, family: Family) -> Iterator[Entry]:
    whisper = encoder and family.whisper_encoder
    width, queries, keys = stack.width, stack.heads * stack.head_dim, stack.kv_heads * stack.head_dim
    rope = stack.head_dim if stack.rope_theta else 0
    before, after = (
        ("self_attn_layer_norm", "final_layer_norm") if encoder else ("input_layernorm", "post_attention_layernorm")
    )
    output = ("attn.out" if encoder else "attn.o", f"self_attn.{'out' if whisper else 'o'}_proj", "attention.wo")
    yield from _layer(("norm_attn", before, "attention_norm"), width, bias=whisper)
    yield from _layer(("attn.q", "self_attn.q_proj", "attention.wq"), queries, width, bias=encoder, rope_head=rope)
    yield from _layer(("attn.k", "self_attn.k_proj", "attention.wk"), keys, width, rope_head=rope)
    yield from _layer(("attn.v", "self_attn.v_proj", "attention.wv"), keys, width, bias=encoder)
    yield from _layer(output, width, queries, role=Role.ATTENTION_OUTPUT, bias=encoder)
    yield from _layer(("norm_ffn", after, "ffn_norm"), width, bias=whisper)
    if whisper:
        yield from _layer(("ffn.fc1", "fc1", "feed_forward.w1"), stack.ffn, width, bias=True)
        yield from _layer(("ffn.fc2", "fc2", "feed_forward.w2"), width, stack.ffn, bias=True)
    else:
        yield from _layer(("ffn.gate", "mlp.gate_proj", "feed_forward.w1"), stack.ffn, width)
        yield from _layer(("ffn.up", "mlp.up_proj", "feed_forward.w3"), stack.ffn, width)
        yield from _layer(("ffn.down", "mlp.down_proj", "feed_forward.w2"), width, stack.ffn, bias=encoder)
    if family.streams and not encoder:
        yield from _layer(("ada.linear_1", "ada_rms_norm.linear1", "ada_rms_norm_t_cond.0"), ADA_WIDTH, width)
        yield from _layer(("ada.linear_2", "ada_rms_norm.linear2", "ada_rms_norm_t_cond.2"), width, ADA_WIDTH)


def _blocks(hp: Hyperparameters, side: str, hf: str, native: str) -> Iterator[tuple[str, Iterator[Entry]]]:
    stack = hp.encoder if side == "enc" else hp.decoder
    block = list(_block(stack, side == "enc", hp.family))
    for n in range(stack.layers):
        yield (
            f"{side}.block.{n}.out",
            (
                replace(
                    e,
                    name=f"{side}.blocks.{n}.{e.name}",
                    hf=f"{hf}layers.{n}.{e.hf}",
                    native=f"{native}layers.{n}.{e.native}",
                )
                for e in block
            ),
        )


def _by_gate(hp: Hyperparameters) -> Iterator[tuple[str, Iterator[Entry] | list[Entry]]]:
    audio, text = hp.encoder.width, hp.decoder.width
    whisper = hp.family.whisper_encoder
    root = "mm_streams_embeddings.embedding_module." if hp.family.streams else "mm_whisper_embeddings."
    tower = f"{root}whisper_encoder.transformer."

    yield "enc.mel.in", [Entry(FILTERBANK, None, None, (hp.mels, N_FFT // 2 + 1), Role.FLOAT)]
    yield "enc.mel.in", [Entry(WINDOW, None, None, (N_FFT,), Role.FLOAT)]
    stem, hf_stem, leaf = ("enc.block.0.out", "", "") if whisper else ("enc.embedder.out", "embedder.", ".conv")
    for n, inputs in enumerate((hp.mels, audio)):
        names = (f"enc.conv.{n}", f"audio_tower.{hf_stem}conv{n + 1}", f"{root}whisper_encoder.conv_layers.{n}{leaf}")
        yield stem, _layer(names, audio, inputs, 3, role=Role.CONV, bias=True)
    if whisper:
        yield (
            stem,
            [Entry(POSITIONS, "audio_tower.embed_positions.weight", None, (hp.encoder.positions, audio), Role.FLOAT)],
        )
    yield from _blocks(hp, "enc", "audio_tower.", tower)
    norm, hf_norm = ("ln_post", "layer_norm") if whisper else ("final_norm", "norm")
    yield "enc.out", _layer((f"enc.{norm}", f"audio_tower.{hf_norm}", f"{tower}norm"), audio, bias=whisper)

    for n, inputs in enumerate((hp.stacked_width, text), 1):
        names = (
            f"proj.linear_{n}",
            f"multi_modal_projector.linear_{n}",
            f"{root}audio_language_projection.{2 * n - 2}",
        )
        yield "proj.out", _layer(names, text, inputs)

    names = ("dec.token_embd", "language_model.model.embed_tokens", f"{root}tok_embeddings")
    yield "dec.token_emb", _layer(names, hp.vocab, text, role=Role.EMBEDDING)
    if hp.family.streams:
        yield "dec.block.0.out", [Entry(TIME_FREQUENCIES, None, None, (text // 2,), Role.FLOAT)]
    yield from _blocks(hp, "dec", "language_model.model.", "")
    yield "dec.out_before_head", _layer(("dec.output_norm", "language_model.model.norm", "norm"), text)
    if not hp.family.tied_head:
        yield "dec.logits_raw", [Entry(HEAD, HF_HEAD, NATIVE_HEAD, (hp.vocab, text), Role.LINEAR)]


def catalog(hp: Hyperparameters) -> list[Entry]:
    """The model's tensors in execution order."""
    return [replace(entry, gate=gate) for gate, entries in _by_gate(hp) for entry in entries]
