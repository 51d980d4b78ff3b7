"""The faults that voxgate can name by replaying them. Most leave a plausible transcript."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from voxgate.model.family import CHUNKED, REALTIME, Family
from voxgate.model.gates import ENCODED, FUSED, HIDDEN, MEL, PROJECTED, STEM, Side
from voxgate.model.hparams import FRAMES_PER_TOKEN
from voxgate.parity.arithmetic import Rounding
from voxgate.parity.faults.forms import Form, KnownFault
from voxgate.parity.reference import patches as p
from voxgate.parity.reference.model import ALL_LOGITS, WHISPER_STEM
from voxgate.parity.reference.stage import Stage
from voxgate.parity.reference.weights import EMBEDDING


def _fault(stages: str, id: str, remedy: str, *patches: p.MakePatch, **more: Any) -> KnownFault:
    return KnownFault(id, remedy, stages, patches, **more)


def _by_token(frames: torch.Tensor) -> torch.Tensor:
    return frames.unfold(0, FRAMES_PER_TOKEN, FRAMES_PER_TOKEN).mT


_TANH_GELU, _EXACT_GELU = (
    p.arguments(F.gelu, approximate="tanh"),
    "Use the exact GELU (erf), not the tanh approximation.",
)
_STEMS, _DECODER = f"{WHISPER_STEM} {STEM}", "dec.block.*"


# fmt: off
def _frontend() -> Iterator[KnownFault]:
    yield _fault(MEL, "mel-window-symmetric", "Use the periodic Hann window in frontend.window.",
                 p.arguments(torch.hann_window, periodic=False))
    yield _fault(MEL, "mel-fft-512", "Use a true 400-point FFT; padding to 512 moves every bin.",
                 p.call(torch.stft, p.stft_512), p.filterbank(bins=257))
    yield _fault(MEL, "mel-filterbank-htk", "Use Slaney's mel scale, as in frontend.mel_filterbank.",
                 p.filterbank(scale="htk"), p.filterbank(scale="htk", norm=None))
    yield _fault(MEL, "mel-filterbank-unnormalised", "Normalise the filters' areas, as in frontend.mel_filterbank.",
                 p.filterbank(norm=None))
    yield _fault(MEL, "mel-natural-log", "Take log10 of the mel energies.",
                 p.call(torch.Tensor.log10, lambda _, energies: energies.log()))
    yield _fault(MEL, "mel-edges-zero-padded", "Reflect 200 samples at each end for the centred STFT.",
                 p.arguments(torch.stft, pad_mode="constant"), family=CHUNKED, needs="sound at the first sample")
    yield _fault(MEL, "mel-maximum-per-chunk", "Take one maximum over the whole clip, then cut the mel into chunks.",
                 p.call(torch.maximum, p.floor_by_chunk), family=CHUNKED, needs="over 30 s, with unequal loudness")
    yield _fault(MEL, "mel-chunks-padded-alone", "Run one STFT over the whole clip, so that windows cross the seams.",
                 p.call(torch.stft, p.stft_by_chunk), family=CHUNKED, needs="speech across 30 s")
    yield _fault(MEL, "mel-floor-from-data", "Floor the log-mel at global_log_mel_max - 8 for any audio.",
                 p.call(torch.maximum, lambda maximum, level, _: maximum(level, level.max() - 8)), family=REALTIME)
    yield _fault(MEL, "mel-padded-with-zeros", "Pad the samples with zeros, not the mel.",
                 p.around(p.zero_tail), family=CHUNKED, needs="a last chunk that is not full")
    yield _fault(MEL, "mel-axes-swapped", "Store the mel as [mels, frames], with frames fastest.",
                 p.around(lambda case, run, samples: run(samples).reshape(case.hp.mels, -1).T))


def _stem() -> Iterator[KnownFault]:
    added, table = WHISPER_STEM, "embed_positions.weight"
    yield _fault(_STEMS, "stem-gelu-tanh", _EXACT_GELU, _TANH_GELU)
    yield _fault(_STEMS, "stem-padded-both-sides", "Pad the convolutions on the left only: two frames, then one.",
                 p.call(F.pad, lambda pad, x, *_, **__: pad(x, (1, 1))), family=REALTIME)
    yield _fault(added, "enc-positions-missing", "Add enc.pos_emb.weight after the stem.",
                 p.weights(torch.zeros_like, table))
    yield _fault(added, "enc-positions-interleaved", "Read enc.pos_emb.weight: all sines come first, then all cosines.",
                 p.weights(lambda rows: rows.unflatten(1, (2, -1)).mT.flatten(1), table))
    yield _fault(added, "enc-positions-misspaced", "Read enc.pos_emb.weight: its exponents divide by width / 2 - 1.",
                 p.weights(p.respaced_positions, table))
    yield _fault(added, "enc-positions-16-bit", "Keep enc.pos_emb.weight in float32, as it is stored.",
                 p.weights(lambda rows: rows.half().float(), table),
                 p.weights(lambda rows: rows.bfloat16().float(), table), right_in=(Rounding.F16, Rounding.BF16))


def _stack(side: str, last_norm: str, rotary_in: Family | None) -> Iterator[KnownFault]:
    blocks, crossing = f"{side}.block.*", f"a clip longer than the {side}oder's window"
    yield _fault(f"{blocks} {last_norm}", f"{side}-norm-eps", "Use the model's norm epsilon, not 1e-6.",
                 p.attributes(eps=lambda _: 1e-6, variance_epsilon=lambda _: 1e-6))
    yield _fault(blocks, f"{side}-norms-swapped", "norm_attn goes before attention, norm_ffn before the FFN.",
                 p.swapped(("self_attn_layer_norm", "final_layer_norm"),
                           ("input_layernorm", "post_attention_layernorm")))
    yield _fault(blocks, f"{side}-query-unscaled", "Scale the attention scores by 1 / sqrt(head_dim).",
                 p.attributes(scaling=lambda _: 1.0))
    yield _fault(blocks, f"{side}-query-scaled-twice", "Scale by 1 / sqrt(head_dim) once: the query or the scores.",
                 p.attributes(scaling=lambda scale: scale * scale))
    yield _fault(blocks, f"{side}-gate-up-swapped", "SiLU goes on ffn.gate (w1), and ffn.up (w3) multiplies it.",
                 p.swapped(("mlp.gate_proj", "mlp.up_proj")), family=rotary_in)
    yield _fault(blocks, f"{side}-rope-adjacent", "Rotate halves (NEOX), not pairs: q and k are in HF's order.",
                 p.adjacent_rope, family=rotary_in)
    yield _fault(blocks, f"{side}-rope-theta", "Use the model's own RoPE theta, not a default.",
                 *map(p.rope, (1e4, 1e6, 1e8)), family=rotary_in)
    yield _fault(blocks, f"{side}-rope-frequencies-16-bit", "Keep the RoPE frequencies in float32.",
                 p.rope(frequencies=torch.bfloat16), p.rope(frequencies=torch.float16), family=rotary_in)
    yield _fault(blocks, f"{side}-rope-positions-16-bit", "Keep the RoPE positions in float32.",
                 p.rope(positions=torch.bfloat16), family=rotary_in, needs="over 256 positions")
    yield _fault(blocks, f"{side}-mask-not-causal", "Mask the positions after each query.",
                 p.mask(lambda q, k, window: q - k < window), family=rotary_in)
    yield _fault(blocks, f"{side}-window-too-wide", "A query sees `window` keys, its own among them.",
                 p.mask(lambda q, k, window: (k <= q) & (q - k <= window)), family=REALTIME, needs=crossing)
    yield _fault(blocks, f"{side}-window-too-narrow", "A query sees `window` - 1 keys before its own.",
                 p.mask(lambda q, k, window: (k <= q) & (q - k < window - 1)), family=REALTIME, needs=crossing)
    yield _fault(blocks, f"{side}-window-ignored", "Mask the keys that are `window` or more positions back.",
                 p.mask(lambda q, k, window: k <= q), family=REALTIME, needs=crossing)
    yield _fault(blocks, f"{side}-window-reset", "Slide the window with each position, not in blocks.",
                 p.mask(lambda q, k, window: (k <= q) & (k // window == q // window)), family=REALTIME, needs=crossing)


def _encoder() -> Iterator[KnownFault]:
    biases = [["q_proj"], ["v_proj"], ["o_proj", "out_proj"], ["fc1"], ["fc2", "down_proj"]]
    yield _fault("enc.block.*", "enc-gelu-tanh", _EXACT_GELU, _TANH_GELU, family=CHUNKED)
    yield _fault("enc.block.*", "enc-bias-dropped", "Add every bias: q, v, the attention output and the FFN.",
                 *(p.weights(torch.zeros_like, *(f"{layer}.bias" for layer in layers)) for layers in biases))
    yield _fault(PROJECTED, "proj-gelu-tanh", _EXACT_GELU, _TANH_GELU)
    yield _fault(PROJECTED, "proj-frame-order", "Join four frames end to end, the earliest first.",
                 p.around(lambda _, run, x: run(_by_token(x).flip(1).reshape(-1, x.shape[1]))),
                 p.around(lambda _, run, x: run(_by_token(x).mT.reshape(-1, x.shape[1]))))


def _decoder() -> Iterator[KnownFault]:
    yield _fault(FUSED, "audio-rounded-to-bf16", "Keep the audio embeddings in float32 when they join the tokens.",
                 p.around(lambda _, run, embedded, audio, ids: run(embedded, audio.bfloat16().float(), ids)),
                 right_in=(Rounding.BF16,))
    yield _fault(FUSED, "audio-spliced", "Add the audio to each token's embedding; do not replace it.",
                 p.around(lambda _, run, embedded, audio, ids: run(0 * embedded, audio, ids)), family=REALTIME)
    yield _fault(FUSED, "audio-in-prefill-only", "Add the next audio embedding at every decoding step too.",
                 p.around(p.audio_in_prompt_only), family=REALTIME)
    yield _fault(_DECODER, "dec-kv-heads-tiled", "Query head h reads KV head h // group, not h % kv_heads.",
                 p.tiled_kv_heads)
    yield _fault(_DECODER, "ada-scale-missing", "Multiply each FFN's input by 1 + ada(time embedding).",
                 p.weights(torch.zeros_like, "linear2.weight"), family=REALTIME)
    yield _fault(_DECODER, "ada-gelu-tanh", _EXACT_GELU, _TANH_GELU, family=REALTIME)
    yield _fault(_DECODER, "ada-sines-first", "The time embedding has its cosines first, then its sines.",
                 p.time_condition(lambda _, condition: condition.roll(condition.shape[-1] // 2, -1)), family=REALTIME)
    yield _fault(_DECODER, "ada-stale-delay", "Compute the ada scales again whenever the delay changes.",
                 p.stale_delay(6), p.stale_delay(30), family=REALTIME)
    yield _fault(ALL_LOGITS, "head-tied", "A 2507 model has a head of its own: dec.output.weight.",
                 p.attributes(table=lambda _: EMBEDDING), family=CHUNKED)
# fmt: on


REPLAYED = [
    *_frontend(),
    *_stem(),
    *_stack("enc", ENCODED, rotary_in=REALTIME),
    *_encoder(),
    *_stack("dec", HIDDEN, rotary_in=None),
    *_decoder(),
]
FORMS = [form for fault in REPLAYED for form in fault.forms]
SKIPPED = {side: KnownFault(f"{side}-block-skipped", "Run every block.", f"{side}.block.*") for side in Side}
_NOTHING_DONE = p.around(lambda _, run, x: x)


def skipping(block: Stage) -> Form:
    """Its value is the block's number."""
    return Form(SKIPPED[block.side], _NOTHING_DONE, block.block, frozenset([block.gate]))
