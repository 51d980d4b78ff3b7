"""The faults that ports are known to have made, for which every check is screened. Most leave a plausible text."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from voxgate.model.arithmetic import BF16, F16, TF32
from voxgate.model.family import CHUNKED, REALTIME, Family
from voxgate.model.gates import FUSED, MEL, PROJECTED, STEM
from voxgate.model.hparams import FRAMES_PER_TOKEN
from voxgate.parity.catalogue.numbers import numbers
from voxgate.parity.catalogue.structure import CHOICE_FORMS
from voxgate.parity.catalogue.tensors import weights_of
from voxgate.parity.reference import ALL_LOGITS, EMBEDDING, WHISPER_STEM, Case
from voxgate.parity.replay import Form, KnownFault
from voxgate.parity.replay import patches as p


def _fault(stages: str, id: str, remedy: str, *patches: p.MakePatch, **more: Any) -> KnownFault:
    return KnownFault(id, remedy, stages, patches, **more)


def _by_token(frames: torch.Tensor) -> torch.Tensor:
    return frames.unfold(0, FRAMES_PER_TOKEN, FRAMES_PER_TOKEN).mT


STEMS, _DECODER = f"{WHISPER_STEM} {STEM}", "dec.block.*"


def _held_as(change: p.Change) -> p.MakePatch:
    return p.call(torch.stft, lambda stft, samples, *args, **kwargs: stft(change(samples), *args, **kwargs))


# fmt: off
BOTH_SIDES = _fault(STEMS, "stem-padded-both-sides", "Pad the convolutions on the left only: two frames, then one.",
                    p.call(F.pad, lambda pad, x, *_, **__: pad(x, (1, 1))), family=REALTIME)


def _frontend() -> Iterator[KnownFault]:
    yield _fault(MEL, "samples-16-bit", "Keep the samples in float32 until the mel is computed.",
                 _held_as(lambda x: x.bfloat16().float()), _held_as(lambda x: x.half().float()),
                 _held_as(lambda x: (x * 32768).round() / 32768), _held_as(lambda x: (x * 32767).trunc() / 32768))
    yield _fault(MEL, "mel-window-symmetric", "Use the periodic Hann window in frontend.window.",
                 p.arguments(torch.hann_window, periodic=False))
    yield _fault(MEL, "mel-fft-512", "Use a true 400-point FFT; padding to 512 moves every bin.",
                 p.call(torch.stft, p.stft_512), p.filterbank(bins=257))
    yield _fault(MEL, "mel-filterbank-htk", "Use Slaney's mel scale, as in frontend.mel_filterbank.",
                 p.filterbank(scale="htk"))
    yield _fault(MEL, "mel-filterbank-htk-unnormalised", "Use Slaney's mel scale, and normalise the filters' areas.",
                 p.filterbank(scale="htk", norm=None))
    yield _fault(MEL, "mel-filterbank-unnormalised", "Normalise the filters' areas, as in frontend.mel_filterbank.",
                 p.filterbank(norm=None))
    yield _fault(MEL, "mel-natural-log", "Take log10 of the mel energies.",
                 p.call(torch.Tensor.log10, lambda _, energies: energies.log()))
    yield _fault(MEL, "mel-edges-zero-padded", "Reflect 200 samples at each end for the centred STFT.",
                 p.arguments(torch.stft, pad_mode="constant"), family=CHUNKED, needs="sound at the first sample")
    yield _fault(MEL, "mel-maximum-per-chunk", "Take one maximum over the whole clip, then cut the mel into chunks.",
                 p.call(torch.maximum, p.floor_by_chunk), family=CHUNKED, needs="two chunks of unequal loudness")
    yield _fault(MEL, "mel-chunks-padded-alone", "Run one STFT over the whole clip, so that windows cross the seams.",
                 p.call(torch.stft, p.stft_by_chunk), family=CHUNKED, needs="speech across 30 s")
    yield _fault(MEL, "mel-floor-from-data", "Floor the log-mel at global_log_mel_max - 8 for any audio.",
                 p.call(torch.maximum, lambda maximum, level, _: maximum(level, level.max() - 8)), family=REALTIME)
    yield _fault(MEL, "mel-padded-with-zeros", "Pad the samples with zeros, not the mel.",
                 p.around(p.zero_tail), family=CHUNKED, needs="a last chunk that is not full")
    yield _fault(MEL, "mel-axes-swapped", "Lay the mel out as its shape says, with the last axis fastest.",
                 p.around(lambda case, run, samples: run(samples).reshape(case.hp.mels, -1).T))


def _stem() -> Iterator[KnownFault]:
    added, table = WHISPER_STEM, "embed_positions.weight"
    yield BOTH_SIDES
    yield _fault(added, "enc-positions-missing", "Add enc.pos_emb.weight after the stem.",
                 p.weights(torch.zeros_like, table))
    yield _fault(added, "enc-positions-interleaved", "Read enc.pos_emb.weight: all sines come first, then all cosines.",
                 p.weights(lambda rows: rows.unflatten(1, (2, -1)).mT.flatten(1), table))
    yield _fault(added, "enc-positions-misspaced", "Read enc.pos_emb.weight: its exponents divide by width / 2 - 1.",
                 p.weights(p.respaced_positions, table))
    yield _fault(added, "enc-positions-16-bit", "Keep enc.pos_emb.weight in float32, as it is stored.",
                 p.weights(lambda rows: rows.half().float(), table),
                 p.weights(lambda rows: rows.bfloat16().float(), table), right_in=(TF32, F16, BF16))


def _stack(side: str, rotary_in: Family | None) -> Iterator[KnownFault]:
    blocks = f"{side}.block.*"
    crossing = {"family": REALTIME, "needs": f"a clip longer than the {side}oder's window", "in_few_rows": True}
    yield _fault(blocks, f"{side}-norms-swapped", "norm_attn goes before attention, norm_ffn before the FFN.",
                 p.swapped(("self_attn_layer_norm", "final_layer_norm"),
                           ("input_layernorm", "post_attention_layernorm")))
    yield _fault(blocks, f"{side}-gate-up-swapped", "SiLU goes on ffn.gate (w1), and ffn.up (w3) multiplies it.",
                 p.swapped(("mlp.gate_proj", "mlp.up_proj")), family=rotary_in)
    yield _fault(blocks, f"{side}-rope-adjacent",
                 "Rotate halves (NEOX) if q and k are in HF's order, and adjacent pairs if they are in Mistral's own.",
                 p.rope(reordered=1), p.rope(reordered=-1), family=rotary_in)
    yield _fault(blocks, f"{side}-rope-frequencies-16-bit", "Keep the RoPE frequencies in float32.",
                 p.rope(frequencies=torch.bfloat16), p.rope(frequencies=torch.float16), family=rotary_in)
    yield _fault(blocks, f"{side}-rope-positions-16-bit", "Keep the RoPE positions in float32.",
                 p.rope(positions=torch.bfloat16), family=rotary_in, needs="over 256 positions")
    yield _fault(blocks, f"{side}-mask-not-causal", "Mask the positions after each query.",
                 p.mask(lambda q, k, window: q - k < window), family=rotary_in)
    yield _fault(blocks, f"{side}-window-ignored", "Mask the keys that are `window` or more positions back.",
                 p.mask(lambda q, k, window: k <= q), **crossing)
    yield _fault(blocks, f"{side}-window-reset", "Slide the window with each position, not in blocks.",
                 p.mask(lambda q, k, window: (k <= q) & (k // window == q // window)), **crossing)


def _projector() -> Iterator[KnownFault]:
    yield _fault(PROJECTED, "proj-frame-order", "Join four frames end to end, the earliest first.",
                 p.around(lambda _, run, x: run(_by_token(x).flip(1).reshape(-1, x.shape[1]))),
                 p.around(lambda _, run, x: run(_by_token(x).mT.reshape(-1, x.shape[1]))))


def _decoder() -> Iterator[KnownFault]:
    yield _fault(FUSED, "audio-rounded-to-bf16", "Keep the audio embeddings in float32 when they join the tokens.",
                 p.around(lambda _, run, embedded, audio, ids: run(embedded, audio.bfloat16().float(), ids)),
                 right_in=(BF16,))
    yield _fault(FUSED, "audio-spliced", "Add the audio to each token's embedding; do not replace it.",
                 p.around(lambda _, run, embedded, audio, ids: run(0 * embedded, audio, ids)), family=REALTIME)
    yield _fault(FUSED, "audio-in-prefill-only", "Add the next audio embedding at every decoding step too.",
                 p.around(p.audio_in_prompt_only), family=REALTIME)
    yield _fault(_DECODER, "dec-kv-heads-tiled", "Query head h reads KV head h // group, not h % kv_heads.",
                 p.tiled_kv_heads)
    yield _fault(_DECODER, "ada-scale-missing", "Multiply each FFN's input by 1 + ada(time embedding).",
                 p.weights(torch.zeros_like, "linear2.weight"), family=REALTIME)
    yield _fault(_DECODER, "ada-sines-first", "The time embedding has its cosines first, then its sines.",
                 p.time_condition(lambda _, condition: condition.roll(condition.shape[-1] // 2, -1)), family=REALTIME)
    yield _fault(ALL_LOGITS, "head-tied", "A 2507 model has a head of its own: dec.output.weight.",
                 p.attributes(table=lambda _: EMBEDDING), family=CHUNKED)
# fmt: on


REPLAYED = [
    *_frontend(),
    *_stem(),
    *_stack("enc", rotary_in=REALTIME),
    *_projector(),
    *_stack("dec", rotary_in=None),
    *_decoder(),
]
_FORMS = [form for fault in REPLAYED for form in fault.forms]


def listed(case: Case) -> list[Form]:
    """With the usual wrong choices, numbers and weights."""
    hp = case.hp
    tanh = [f"{place}-gelu-tanh" for place in ("stem", "proj", "ada" if case.rules.has_delay else "enc")]
    choices = [form for form in CHOICE_FORMS if form.fault.id in tanh]
    usual = [number.at(value) for number in numbers(case) for value in number.usual if value != number.right]
    block = next(stage for stage in case.stages if stage.stack)
    biases = [weight for weight in weights_of(hp, block) if weight.key.endswith("bias") and "norm" not in weight.key]
    return [*_FORMS, *choices, *usual, *(bias.dropped for bias in biases)]
