"""Faults to plant in a candidate, by editing its GGUF or patching the runtime. None uses the catalogue's patches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import SHORT, gguf
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.request import Request
from voxgate.runtime import attention, chunked, layers, realtime
from voxgate.runtime.frontend import LogMel
from voxgate.runtime.text import tokenizer

MEL, STEM, ENC0, DEC0, FUSED = (
    "enc.mel.in",
    "enc.embedder.out",
    "enc.block.0.out",
    "dec.block.0.out",
    "dec.audio_injected",
)
TOKENS_KEPT = 12


@dataclass(frozen=True)
class Plant:
    name: str  # the fault's id, then any words that tell variants apart
    model: str
    gate: str  # where it must show first
    edit: Callable | None = None  # f(EditedGguf)
    patch: Callable | None = None  # f(model, MonkeyPatch)
    clip: str = "short"
    request: Request = field(default_factory=Request)
    engine_obeys: bool = True  # whether transcribe.cpp follows the edit
    also: tuple[str, ...] = ()  # further ids, where one plant holds two faults

    @property
    def label(self):
        return f"{self.name} ({self.model[-4:]})"


def planted_dump(name, folder, *patches, audio=SHORT, request=None, file=None):
    """The runtime's dump, with each `patch(model, patcher)` applied."""
    model = runtime.load(file or gguf(name))
    request = request or Request(max_tokens=None if model.hp.family.streams else TOKENS_KEPT)
    with pytest.MonkeyPatch.context() as patcher:
        for patch in patches:
            patch(model, patcher)
        runtime.transcribe(model, load_audio(audio), request, dump=folder, draft=None)
    return folder


def before(module, change):
    module.register_forward_pre_hook(lambda _, inputs: change(*inputs))


def after(module, change):
    module.register_forward_hook(lambda _, inputs, output: change(output))


def skewed(most=1.2):
    """A change of rows that no hypothesis covers."""
    return lambda rows: rows * torch.linspace(1, most, rows.shape[1])


def wrap(patcher, owner, name, wrapper):
    original = getattr(owner, name)
    patcher.setattr(owner, name, lambda *args: wrapper(original, *args))


def in_one_piece(patcher):
    """Make the stream wait for the whole clip, as an offline port does."""

    def consume(original, stream, samples):
        if stream._positions is None:
            stream._pending = np.concatenate([stream._pending, samples])
            return None
        return original(stream, samples)

    patcher.setattr(realtime, "PIECE_TOKENS", 10_000)
    wrap(patcher, realtime.Stream, "_consume", consume)


def htk_filters(filters, normalised=True):
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, len(filters) + 2) - 1)
    hz, low, middle, high = np.arange(201) * 40.0, *(edges[n : n + len(filters), None] for n in range(3))
    triangles = np.minimum((hz - low) / (middle - low), (high - hz) / (high - middle)).clip(0)
    return triangles * 2 / (high - low) if normalised else triangles


def unnormalised(filters):
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), len(filters) + 2)
    edges = np.where(mels < 15, 200 / 3 * mels, 1000 * 6.4 ** ((mels - 15) / 27))
    return filters * (edges[2:] - edges[:-2])[:, None] / 2


def fft_512(model, patcher):
    mel = model.enc.mel
    mel._energies = lambda frames: torch.fft.rfft(frames * mel.window, 512)[:, :201].abs().square() @ mel.filterbank.T


def natural_log(model, patcher):
    wrap(patcher, LogMel, "_energies", lambda original, *args: original(*args).double().clamp(min=1e-10) ** np.log(10))
    patcher.setattr(torch.Tensor, "clamp_", lambda x, min: x if min == 1e-10 else x.clamp(min=min))
    after(model.enc.mel, lambda mel: mel.float())


def last_frame_kept(model, patcher):
    before(model.enc.mel, lambda samples: F.pad(samples, (0, 160)))
    before(model.enc, lambda mel: mel[:3000])


def maximum_per_chunk(model, patcher):
    def forward(original, mel, samples):
        return torch.cat([original(mel, chunk) for chunk in samples.unfold(0, 480_240, 480_000)])

    wrap(patcher, LogMel, "forward", forward)


def chunks_padded_alone(model, patcher):
    def forward(original, mel, samples):
        mel.maximum = float(original(mel, samples).max()) * 4 - 4
        chunks = F.pad(samples[200:-40].view(-1, 480_000), (200, 40), "reflect")
        return torch.cat([original(mel, chunk) for chunk in chunks])

    wrap(patcher, LogMel, "forward", forward)


def floor_from_data(model, patcher):
    in_one_piece(patcher)
    model.enc.mel.maximum = None


def zero_padded_mel(model, patcher):
    def generate(original, model, samples, *rest):
        after_audio = torch.arange(3000)[:, None] >= len(samples) // 160
        wrap(patcher, LogMel, "forward", lambda forward, *args: forward(*args).masked_fill(after_audio, 0))
        return original(model, samples, *rest)

    wrap(patcher, chunked, "generate", generate)


def on_new_stream(change):
    def patch(model, patcher):
        wrap(patcher, realtime.Stream, "__init__", lambda init, stream, *args: (init(stream, *args), change(stream))[0])

    return patch


def right_padding(tokens):
    return lambda model, patcher: patcher.setattr(realtime, "RIGHT_PAD_TOKENS", tokens)


def centred_convolutions(model, patcher):
    in_one_piece(patcher)
    before(model.enc.embedder, lambda mel, context: (mel, None))


def both_stride_2(model, patcher):
    in_one_piece(patcher)
    after(model.enc.embedder.convs[0], lambda rows: rows[::2])
    before(model.proj, lambda frames: frames[: len(frames) // 4 * 4])


def pooled(model, patcher):
    in_one_piece(patcher)
    before(model.proj, lambda frames: frames[: len(frames) // 8 * 8].unflatten(0, (-1, 2)).mean(1))


def unfilled(model, patcher):
    """The mel ends where the silence after the last sample does, inside a token."""

    def consume(original, stream, samples):
        heard.append(stream._heard)
        return original(stream, samples)

    heard = []
    in_one_piece(patcher)
    wrap(patcher, realtime.Stream, "_consume", consume)
    after(model.enc.mel, lambda mel: mel[: len(mel) - 8 + heard[-1] % 1280 // 160])
    before(model.proj, lambda frames: frames[: len(frames) // 4 * 4])


def skipped(block):
    def patch(model, patcher):
        model.get_submodule(block).register_forward_hook(lambda _, inputs, output: inputs[0], prepend=True)

    return patch


def picking(rank, from_step=0):
    """Take the token of this rank, where 0 is the best."""

    def patch(model, patcher):
        def pick(hidden):
            picks.append(model.dec.logits_raw(hidden[-1:])[0].topk(rank + 1).indices)
            return [int(picks[-1][rank if len(picks) > from_step else 0])]

        picks, model.dec.pick = [], pick

    return patch


def repeat_guard(repeats):
    def stop(tokens, *_):
        return "eos" * (tokens[-repeats:] == tokens[-1:] * repeats)

    return lambda _, patcher: patcher.setattr(chunked, "_stop_reason", stop)


def with_control_names(tokenizer, ids):
    return b"".join(tokenizer.piece(n) or tokenizer._tokens[n].encode() for n in ids).decode(errors="replace")


def tanh_gelu(*prefixes):
    def patch(model, patcher):
        for name, module in model.named_modules():
            if isinstance(module, nn.GELU) and name.startswith(prefixes):
                module.approximate = "tanh"

    return patch


def small_layer_norm_eps(model, patcher):
    for module in model.enc.modules():
        if isinstance(module, layers.Norm):
            module.eps = 1e-6


def on_past(side, change):
    """Alter the state of each run through one stack."""

    def patch(model, patcher):
        def init(original, past, stack, device):
            original(past, stack, device)
            if stack is (model.hp.encoder if side == "enc" else model.hp.decoder):
                change(past)

        wrap(patcher, attention.Past, "__init__", init)

    return patch


def bf16_frequencies(past):
    past.frequencies = past.frequencies.bfloat16().float()


def rotated_at(position_of):
    def change(past):
        def advance(count):
            span = attention.Past.advance(past, count)
            angles = torch.outer(
                position_of(torch.arange(past.position - count, past.position)).float(), past.frequencies
            )
            return replace(span, cos=angles.cos().repeat(1, 2), sin=torch.cat([-angles.sin(), angles.sin()], 1))

        past.advance = advance

    return change


def masked(side, hidden):
    """Keep every key, and hide those for which `hidden(query, key, window)` holds."""

    def change(past):
        def advance(count):
            span, keys = attention.Past.advance(past, count), torch.arange(past.position)
            mask = torch.where(hidden(keys[-count:, None], keys, window or 1 << 30), -torch.inf, 0.0)
            return replace(span, mask=mask)

        window, past.advance = past.window, advance
        for cache in past.caches:
            cache.window = None

    def patch(model, patcher):
        in_one_piece(patcher)
        on_past(side, change)(model, patcher)

    return patch


def tiled_heads(model, patcher):
    def attend(original, q, k, v, mask):
        return original(q, k.repeat(len(q) // len(k), 1, 1), v.repeat(len(q) // len(k), 1, 1), mask)

    wrap(patcher, layers, "attend", attend)


def cache_axes_swapped(model, patcher):
    def extend(original, cache, keys, values):
        seen = original(cache, keys, values)
        return seen if keys.shape[1] > 1 else (seen[0], seen[1].mT.reshape(seen[1].shape))

    wrap(patcher, attention.KVCache, "extend", extend)


def fusion(change):
    return lambda model, patcher: before(model.dec.audio_injected, change)


def overflow(model, patcher):
    after(model.dec.block[1].ffn, lambda rows: (rows * 1e6).half().float() / 1e6)


def prompt(change):
    return lambda model, patcher: wrap(patcher, chunked, "prompt_ids", lambda original, *args: change(original(*args)))


def flushed(change):
    def transcript(original, stream, start):
        stream.tokens = change(stream.tokens)
        return original(stream, start)

    return lambda model, patcher: wrap(patcher, realtime.Stream, "transcript", transcript)


def spelled(spell):
    return lambda model, patcher: patcher.setattr(
        tokenizer.Tokenizer, "decode", lambda self, ids: "".join(spell(self, n) for n in ids)
    )


def pairs_as_halves(head_dim):
    return lambda rows: rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def misspaced(table):
    angles = np.arange(len(table))[:, None] / 10000 ** (np.arange(0, table.shape[1], 2) / table.shape[1])
    return np.hstack([np.sin(angles), np.cos(angles)])


def tensors(change, *patterns):
    return lambda file: file.change(change, *patterns)


def key(ending, value):
    return lambda file: file.set(ending, value)


def frames_in(order):
    return tensors(lambda rows: order(rows.reshape(len(rows), 4, -1)).reshape(rows.shape), "proj.linear_1.weight")


# fmt: off
def _stack(side, model, head_dim, rotary):
    gate, blocks, long = f"{side}.block.0.out", f"{side}.blocks.", "medium" if side == "enc" else "long"
    section = "encoder" if side == "enc" else "decoder"
    yield Plant(f"{side}-norms-swapped", model, gate, lambda file: file.swap(blocks, "norm_attn", "norm_ffn"))
    yield Plant(f"{side}-query-unscaled", model, gate, tensors(lambda q: q * head_dim**0.5, f"{blocks}*.attn.q.*"))
    yield Plant(f"{side}-query-scaled-twice", model, gate, tensors(lambda q: q / head_dim**0.5, f"{blocks}*.attn.q.*"))
    if not rotary:
        yield Plant("enc-norm-eps", model, gate, patch=small_layer_norm_eps)
        return
    yield Plant(f"{side}-norm-eps", model, gate, key(f"{section}.rms_norm_eps", 1e-6))
    yield Plant(f"{side}-gate-up-swapped", model, gate, lambda file: file.swap(blocks, "ffn.gate", "ffn.up"))
    yield Plant(f"{side}-rope-adjacent", model, gate, tensors(pairs_as_halves(head_dim), f"{blocks}*.attn.[qk].*"))
    yield Plant(f"{side}-rope-theta", model, gate, key(f"{section}.rope_theta", 1e4))
    yield Plant(f"{side}-rope-frequencies-16-bit", model, gate, patch=on_past(side, bf16_frequencies), clip="long")
    yield Plant(f"{side}-rope-positions-16-bit", model, gate, patch=on_past(side, rotated_at(torch.Tensor.bfloat16)),
                clip="long")
    if (side, model) != ("dec", "2602"):
        yield Plant(f"{side}-mask-not-causal", model, gate, patch=masked(side, lambda q, k, window: q - k >= window))
    if model == "2602":
        window = 750 if side == "enc" else 300
        for name, size in {"too-wide": window + 1, "too-narrow": window - 1, "ignored": 100_000}.items():
            yield Plant(f"{side}-window-{name}", model, gate, key(f"{section}.sliding_window", size), clip=long,
                        engine_obeys=side == "enc")
        yield Plant(f"{side}-window-reset", model, gate, clip=long,
                    patch=masked(side, lambda q, k, window: (k > q) | (k < q - q % window)))


PLANTS = [
    Plant("mel-window-symmetric", "2507", MEL, tensors(lambda _: np.hanning(400), "frontend.window")),
    Plant("mel-window-symmetric", "2602", MEL, tensors(lambda _: np.hanning(400), "frontend.window")),
    Plant("samples-16-bit", "2602", MEL,
          patch=lambda model, _: before(model.enc.mel, lambda samples: samples.bfloat16().float())),
    Plant("mel-fft-512", "2507", MEL, patch=fft_512),
    Plant("mel-filterbank-htk", "2507", MEL, tensors(htk_filters, "*filterbank")),
    Plant("mel-filterbank-htk-unnormalised", "2507", MEL,
          tensors(lambda filters: htk_filters(filters, normalised=False), "*filterbank")),
    Plant("mel-filterbank-unnormalised", "2602", MEL, tensors(unnormalised, "*filterbank")),
    Plant("mel-natural-log", "2507", MEL, patch=natural_log),
    Plant("mel-edges-zero-padded", "2507", MEL,
          patch=lambda model, _: before(model.enc.mel, lambda samples: F.pad(samples[200:-40], (200, 40)))),
    Plant("mel-last-frame-kept", "2507", MEL, patch=last_frame_kept),
    Plant("mel-maximum-per-chunk", "2507", MEL, patch=maximum_per_chunk, clip="long"),
    Plant("mel-chunks-padded-alone", "2507", MEL, patch=chunks_padded_alone, clip="long"),
    Plant("mel-floor-from-data", "2602", MEL, patch=floor_from_data),
    Plant("mel-padded-with-zeros", "2507", MEL, patch=zero_padded_mel),
    Plant("mel-axes-swapped", "2507", MEL,
          patch=lambda model, _: after(model.enc.mel, lambda mel: mel.reshape(128, -1).T.contiguous())),
    Plant("resampler-linear", "2507", MEL, patch=lambda *_: None, clip="48 kHz"),
    Plant("padding-left-missing", "2602", MEL, patch=on_new_stream(lambda s: setattr(s, "_pending", s._pending[:200]))),
    Plant("padding-right-missing", "2602", MEL, patch=right_padding(-6)),
    Plant("padding-right-miscounted", "2602", MEL, patch=right_padding(2), request=Request(delay_ms=1200)),
    Plant("padding-last-token-unfilled", "2602", MEL, patch=unfilled),

    Plant("stem-padded-both-sides", "2602", STEM, patch=centred_convolutions),
    Plant("stem-both-stride-2", "2602", STEM, patch=both_stride_2),
    Plant("feed-context-lost", "2602", STEM, request=Request(stream=True, stream_chunk_ms=130),
          patch=lambda model, _: before(model.enc.embedder, lambda mel, context: (mel, {}))),
    Plant("stem-gelu-tanh", "2507", ENC0, patch=tanh_gelu("enc.embedder")),
    Plant("stem-gelu-tanh", "2602", STEM, patch=tanh_gelu("enc.embedder")),
    Plant("enc-gelu-tanh", "2507", ENC0, patch=tanh_gelu("enc.block")),
    Plant("enc-gelu-tanh and in the stem", "2507", ENC0, patch=tanh_gelu("enc"), also=("stem-gelu-tanh",)),
    Plant("enc-positions-missing", "2507", ENC0, tensors(np.zeros_like, "enc.pos_emb.weight")),
    Plant("enc-positions-interleaved", "2507", ENC0,
          tensors(lambda table: np.dstack(np.hsplit(table, 2)).reshape(table.shape), "enc.pos_emb.weight")),
    Plant("enc-positions-misspaced", "2507", ENC0, tensors(misspaced, "enc.pos_emb.weight")),
    Plant("enc-positions-16-bit", "2507", ENC0, tensors(lambda table: table.astype(np.float16), "enc.pos_emb.weight")),
    Plant("enc-block-skipped", "2602", "enc.block.1.out", patch=skipped("enc.block.1")),
    Plant("enc-bias-dropped from q", "2507", ENC0, tensors(np.zeros_like, "enc.*.attn.q.bias")),
    Plant("enc-bias-dropped in block 2", "2602", "enc.block.2.out", tensors(np.zeros_like, "enc.*.2.ffn.down.bias")),
    *_stack("enc", "2507", 48, rotary=False),
    *_stack("enc", "2602", 48, rotary=True),

    Plant("proj-gelu-tanh", "2507", "proj.out", patch=tanh_gelu("proj")),
    Plant("proj-frame-order reversed", "2507", "proj.out", frames_in(lambda rows: rows[:, ::-1])),
    Plant("proj-frame-order by channel", "2602", "proj.out",
          frames_in(lambda rows: rows.reshape(len(rows), -1, 4).swapaxes(1, 2))),
    Plant("proj-pooled", "2602", "proj.out", patch=pooled, request=Request(delay_ms=560)),
    Plant("audio-rounded-to-bf16", "2507", FUSED,
          patch=fusion(lambda x, audio, ids: (x, audio.bfloat16().float(), ids))),
    Plant("audio-spliced", "2602", FUSED, patch=fusion(lambda x, audio, ids: (0 * x, audio, ids))),
    Plant("audio-in-prefill-only", "2602", FUSED, patch=fusion(lambda x, audio, ids: (x, audio * (len(ids) > 1), ids))),

    *_stack("dec", "2507", 24, rotary=True),
    *_stack("dec", "2602", 24, rotary=True),
    Plant("dec-kv-heads-tiled", "2507", DEC0, patch=tiled_heads),
    Plant("dec-kv-heads-tiled", "2602", DEC0, patch=tiled_heads, clip="long"),
    Plant("ada-scale-missing", "2602", DEC0, tensors(np.zeros_like, "*.ada.linear_2.weight")),
    Plant("ada-sines-first", "2602", DEC0, tensors(lambda rows: np.roll(rows, 96, 1), "*.ada.linear_1.weight")),
    Plant("ada-stale-delay", "2602", DEC0, request=Request(delay_ms=960),
          patch=on_new_stream(lambda stream: setattr(stream, "_scales", stream.model.dec.ffn_scales(6)))),
    Plant("ada-gelu-tanh", "2602", DEC0, patch=tanh_gelu("dec.block")),
    Plant("weight-scaled", "2507", "dec.block.1.out", tensors(lambda w: w * 1.1, "dec.blocks.1.ffn.down.*")),
    Plant("a matrix with one column lost", "2507", "dec.block.1.out",
          tensors(lambda w: w * (np.arange(w.shape[1]) > 0), "dec.blocks.1.ffn.down.*")),
    Plant("dec-block-skipped", "2507", "dec.block.2.out", patch=skipped("dec.block.2")),
    Plant("rounding-coarser", "2507", "dec.out_before_head",
          patch=lambda model, _: after(model.dec.out_before_head, lambda rows: rows.bfloat16().float())),
    Plant("F16 overflow", "2507", "dec.block.1.out", patch=overflow),
    Plant("head-tied", "2507", "dec.logits_raw",
          lambda file: file.change(lambda _: file.tensors["dec.token_embd.weight"], "dec.output.weight")),
    Plant("dec-position-offset in the cache", "2507", "dec.logits_raw.gen1",
          patch=on_past("dec", rotated_at(lambda at: at + (len(at) == 1)))),
    Plant("cache axes swapped", "2507", "dec.logits_raw.gen1", patch=cache_axes_swapped),

    Plant("prompt-wrong-template", "2507", "prompt.ids", patch=prompt(lambda ids: ids[:-1])),
    Plant("prompt-begin-audio-missing", "2507", "prompt.ids", patch=prompt(lambda ids: ids[:2] + ids[3:])),
    Plant("prompt-one-short", "2602", "prompt.ids", patch=on_new_stream(lambda stream: stream.prompt.pop())),
    Plant("prompt-tokenised-differently by its pattern", "2507", "prompt.ids", request=Request(prompt="It  is 12."),
          patch=lambda _, patcher: patcher.setattr(tokenizer, "SPLIT_PATTERN", r"\s+|\S+")),
    Plant("prompt-tokenised-differently without merges", "2507", "prompt.ids", request=Request(translate=True),
          patch=lambda model, _: setattr(model.tokenizer, "encode", lambda text: [1000 + b for b in text.encode()])),
    Plant("a text token taken for a stop", "2507", "tokens",
          patch=lambda _, patcher: patcher.setattr(chunked, "_stop_reason", lambda ids, *_: "eos" * (len(ids) == 10))),
    Plant("tokens-not-argmax", "2507", "tokens", patch=picking(1, from_step=3)),
    Plant("tokens-repeat-guard", "tiny-2507", "tokens", patch=repeat_guard(5), clip="long"),
    Plant("a stream that stops with no EOS", "2602", "tokens", patch=flushed(lambda tokens: tokens[:20])),
    Plant("last syllable lost at flush", "2602", "tokens", patch=flushed(lambda tokens: tokens[:-2])),
    Plant("last syllable doubled at flush", "2602", "tokens", patch=flushed(lambda tokens: tokens + tokens[-2:])),
    Plant("text-control-ids", "speaking-2602", "text",
          patch=lambda _, patcher: patcher.setattr(tokenizer.Tokenizer, "decode", with_control_names)),
    Plant("text-split-characters", "speaking-2602", "text",
          patch=spelled(lambda self, n: self.piece(n).decode(errors="replace"))),
]
# fmt: on
BY_LABEL = {plant.label: plant for plant in PLANTS}
