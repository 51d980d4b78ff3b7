"""The `stt.*` keys in which transcribe.cpp's layout carries a model's hyperparameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from voxgate.model.family import FAMILIES, Family
from voxgate.model.hparams import (
    ADA_WIDTH,
    CHUNK_FRAMES,
    CHUNK_SAMPLES,
    FRAMES_PER_TOKEN,
    HOP,
    N_FFT,
    SAMPLE_RATE,
    TIME_THETA,
    TOKEN_SAMPLES,
    Hyperparameters,
    Stack,
)
from voxgate.support.settings import Settings


@dataclass(frozen=True)
class _Field:
    path: str


def _layout(family: Family) -> dict[str, Any]:
    """Each key of the family, with the field that it holds or with its only value."""
    own = {
        "encoder.n_layers": _Field("encoder.layers"),
        "encoder.d_model": _Field("encoder.width"),
        "encoder.n_heads": _Field("encoder.heads"),
        "encoder.head_dim": _Field("encoder.head_dim"),
        "encoder.ffn_dim": _Field("encoder.ffn"),
        "encoder.num_mel_bins": _Field("mels"),
        "projector.downsample_factor": FRAMES_PER_TOKEN,
        "projector.input_dim": _Field("stacked_width"),
        "projector.hidden_act": "gelu",
        "decoder.n_layers": _Field("decoder.layers"),
        "decoder.hidden_size": _Field("decoder.width"),
        "decoder.intermediate_size": _Field("decoder.ffn"),
        "decoder.n_heads": _Field("decoder.heads"),
        "decoder.n_kv_heads": _Field("decoder.kv_heads"),
        "decoder.head_dim": _Field("decoder.head_dim"),
        "decoder.hidden_act": "silu",
        "decoder.rms_norm_eps": _Field("decoder.eps"),
        "decoder.rope_theta": _Field("decoder.rope_theta"),
        "decoder.max_position_embeddings": _Field("decoder.positions"),
        "decoder.tie_word_embeddings": family.tied_head,
        "decoder.vocab_size": _Field("vocab"),
    }
    frontend = {
        "type": "mel",
        "num_mels": _Field("mels"),
        "sample_rate": SAMPLE_RATE,
        "n_fft": N_FFT,
        "win_length": N_FFT,
        "hop_length": HOP,
        "window": "hann_periodic",
        "dither": 0.0,
        "pre_emphasis": 0.0,
        "f_min": 0.0,
        "f_max": 8000.0,
        "pad_mode": "reflect",
        "center": True,
        "mel_norm": "slaney",
    }
    if family.streams:
        own |= {
            "streaming_pad_token_id": 32,
            "encoder.n_kv_heads": _Field("encoder.kv_heads"),
            "encoder.max_position_embeddings": _Field("encoder.positions"),
            "encoder.sliding_window": _Field("encoder.window"),
            "encoder.rope_theta": _Field("encoder.rope_theta"),
            "encoder.rms_norm_eps": _Field("encoder.eps"),
            "encoder.hidden_act": "silu",
            "projector.audio_length_per_tok": TOKEN_SAMPLES // HOP,
            "decoder.sliding_window": _Field("decoder.window"),
            "time.default_num_delay_tokens": _Field("delay"),
            "time.embed_theta": TIME_THETA,
            "time.embed_dim": _Field("decoder.width"),
            "time.ada_hidden": ADA_WIDTH,
        }
        frontend |= {"normalize": "global", "global_log_mel_max": _Field("mel_max")}
    else:
        own |= {"encoder.max_source_positions": CHUNK_FRAMES, "encoder.activation": "gelu", "audio_token_id": 24}
        frontend |= {
            "normalize": "per_utterance",
            "chunk_length": CHUNK_SAMPLES // SAMPLE_RATE,
            "n_samples": CHUNK_SAMPLES,
            "nb_max_frames": CHUNK_SAMPLES // HOP,
        }
    return {f"stt.{family.architecture}.{key}": value for key, value in own.items()} | {
        f"stt.frontend.{key}": value for key, value in frontend.items()
    }


def to_keys(hp: Hyperparameters) -> dict[str, Any]:
    return {
        key: attrgetter(value.path)(hp) if isinstance(value, _Field) else value
        for key, value in _layout(hp.family).items()
    }


def from_keys(keys: Mapping[str, Any], file: object) -> Hyperparameters:
    family, settings = FAMILIES[keys["general.architecture"]], Settings(keys, file)
    fields: dict[str, Any] = {}
    for key, value in _layout(family).items():
        if isinstance(value, _Field):
            fractional = value.path.endswith(("eps", "theta", "mel_max"))
            fields.setdefault(value.path, settings.number(key) if fractional else settings.size(key))

    def stack(side: str) -> Stack:
        # The format has no keys for these in Whisper's encoder, and no window in the 2507 decoder.
        whisper: Any = {"kv_heads": fields[f"{side}.heads"], "positions": CHUNK_FRAMES, "eps": 1e-5}
        return Stack(*(fields.get(f"{side}.{name}", whisper.get(name)) for name in Stack.__annotations__))

    hp = Hyperparameters(
        family,
        stack("encoder"),
        stack("decoder"),
        fields["mels"],
        fields["vocab"],
        fields.get("delay"),
        fields.get("mel_max"),
    )
    settings.require(to_keys(hp))
    return hp
