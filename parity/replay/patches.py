"""The parts that faults and imitated rounding are built from."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from voxgate.model.gates import Side
from voxgate.model.hparams import CHUNK_SAMPLES, HOP, N_FFT, SAMPLE_RATE
from voxgate.parity.reference import Case, Stage
from voxgate.parity.reference.masks import Mask
from voxgate.parity.replay.patch import Patch

MakePatch = Callable[[Case, Stage], Patch]
Change = Callable[[Tensor], Tensor]


def call(function: Any, replacement: Callable[..., Any]) -> MakePatch:
    """Run `replacement(function, *arguments)` where HF calls this torch function."""
    return lambda case, stage: Patch(calls={function: replacement})


def arguments(function: Any, **changed: Any) -> MakePatch:
    return call(function, lambda original, *args, **kwargs: original(*args, **kwargs | changed))


def attributes(**changes: Callable[[Any], Any]) -> MakePatch:
    return lambda case, stage: Patch(attributes=changes)


def around(wrapper: Callable[..., Tensor]) -> MakePatch:
    """Run `wrapper(case, stage's own function, *inputs)` in place of the stage."""
    return lambda case, stage: Patch(around=lambda run, *inputs: wrapper(case, run, *inputs))


def weights(change: Change, *endings: str) -> MakePatch:
    def changed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: change(tensor) for name, tensor in tensors.items() if name.endswith(endings)}

    return lambda case, stage: Patch(weights=changed)


def swapped(*pairs: tuple[str, str]) -> MakePatch:
    """Exchange the weights of two submodules."""
    other = {a: b for pair in pairs for a, b in (pair, pair[::-1])}

    def changed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = (name.rpartition(".") for name in tensors)
        return {f"{owner}.{leaf}": tensors[f"{other[owner]}.{leaf}"] for owner, _, leaf in parts if owner in other}

    return lambda case, stage: Patch(weights=changed)


def filterbank(bins: int | None = None, norm: str | None = "slaney", scale: str = "slaney") -> MakePatch:
    def with_filters(extractor: Any) -> Any:
        changed = copy.copy(extractor)
        with warnings.catch_warnings(action="ignore"):  # HTK's lowest filters are empty
            changed.mel_filters = mel_filter_bank(
                bins or len(extractor.mel_filters), extractor.feature_size, 0, SAMPLE_RATE / 2, SAMPLE_RATE, norm, scale
            )
        return changed

    def stft(original: Any, samples: Tensor, size: int, **kwargs: Any) -> Tensor:
        return original(samples, 2 * (bins - 1) if bins else size, **kwargs | {"win_length": N_FFT})

    return lambda case, stage: Patch(attributes={"extractor": with_filters}, calls={torch.stft: stft})


def stft_512(original: Any, samples: Tensor, size: int, **kwargs: Any) -> Tensor:
    return original(samples, 512, **kwargs | {"win_length": N_FFT})[:, : size // 2 + 1]


def stft_by_chunk(original: Any, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    chunks = [original(chunk, *args, **kwargs) for chunk in samples.split(CHUNK_SAMPLES, -1)]
    return torch.cat([chunk[..., :-1] for chunk in chunks[:-1]] + chunks[-1:], -1)


def floor_by_chunk(maximum: Any, level: Tensor, _: Tensor) -> Tensor:
    return torch.cat([maximum(chunk, chunk.max() - 8) for chunk in level.split(CHUNK_SAMPLES // HOP, -1)], -1)


def zero_tail(case: Case, run: Change, samples: Tensor) -> Tensor:
    mel = run(samples).clone()
    mel[len(case.samples) // HOP :] = 0
    return mel


def respaced_positions(table: Tensor) -> Tensor:
    count, half = len(table), table.shape[1] // 2
    angles = torch.arange(count)[:, None] * 10000.0 ** (-torch.arange(half) / half)
    return torch.cat([angles.sin(), angles.cos()], 1).to(table)


def mask(visible: Callable[[Tensor, Tensor, int], Tensor]) -> MakePatch:
    """Attend where `visible(query position, key position, window)` holds."""

    def make(case: Case, stage: Stage) -> Patch:
        window = stage.stack.window if stage.stack and stage.stack.window else 1 << 40

        def allowed(queries: Tensor, keys: Tensor) -> Tensor:
            if stage.side is Side.ENCODER:
                return visible(queries, keys, window)
            known = keys <= queries.clamp(min=len(case.prompt) - 1)  # no port sees a token that it has yet to generate
            return visible(queries, keys, window) & known

        def attend(original: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
            at = torch.arange(q.shape[2], device=q.device)
            right = Mask(lambda queries, keys: (keys <= queries) & (keys > queries - window), at)
            if Mask(allowed, at).equals(right, len(at)):
                return original(q, k, v, **kwargs)  # to the bit, so that it shows as not exercised
            return original(q, k, v, **kwargs | {"attn_mask": Mask(allowed, at), "is_causal": False})

        return Patch(calls={F.scaled_dot_product_attention: attend})

    return make


def tiled_kv_heads(case: Case, stage: Stage) -> Patch:
    def attend(original: Any, q: Tensor, *kv: Tensor, **kwargs: Any) -> Tensor:
        distinct, heads = case.hp.decoder.kv_heads, kv[0].shape[1]
        tiled = torch.arange(q.shape[1]) % distinct * (heads // distinct)  # HF may have repeated them already
        return original(q, *(part[:, tiled] for part in kv), **kwargs)

    return Patch(calls={F.scaled_dot_product_attention: attend})


def rope(**settings: Any) -> MakePatch:
    return lambda case, stage: Patch(rope=settings)


def time_condition(change: Callable[[Case, Tensor], Tensor]) -> MakePatch:
    return lambda case, stage: Patch(kwargs=lambda kwargs: {"t_cond": change(case, kwargs["t_cond"])})


def stale_delay(delay: float) -> MakePatch:
    return time_condition(lambda case, _: case.reference.time_condition(delay))


def audio_in_prompt_only(
    case: Case, run: Callable[..., Tensor], embedded: Tensor, audio: Tensor, ids: Tensor
) -> Tensor:
    return run(embedded, F.pad(audio[: len(case.prompt)], (0, 0, 0, len(audio) - len(case.prompt))), ids)
