"""The keys in which llama.cpp's text model and mmproj carry a model's hyperparameters."""

from typing import Any

import numpy as np

from voxgate.files.gguf_file import Keys
from voxgate.model.family import Family
from voxgate.model.hparams import CHUNK_FRAMES, FRAMES_PER_TOKEN, Hyperparameters, Stack
from voxgate.support.settings import Settings

ENCODER_THETA, MEL_MAX = 1e6, 1.5  # Realtime's, which llama.cpp has in its code
_PUBLISHED_WINDOW = 8192  # llama.cpp's own converter writes none

_LLM, _ATTENTION, _AUDIO = Keys.LLM, Keys.Attention, Keys.ClipAudio
# The `gguf` package lacks Realtime's keys.
DELAY = "{arch}.realtime_delay_tokens"
_AUDIO_HEAD_DIM, _AUDIO_WINDOW = "clip.audio.attention.head_dim", "clip.audio.window_size"
# With another value, llama.cpp computes another model.
_NEUTRAL = {
    Keys.Rope.SCALING_TYPE: "none",
    Keys.Rope.SCALING_FACTOR: 1.0,
    _ATTENTION.SCALE: 0.0,
    _ATTENTION.TEMPERATURE_SCALE: 0.0,
}


def text_architecture(family: Family) -> str:
    return "mistral3" if family.streams else "llama"


def _prefixed(keys: dict[str, Any], family: Family) -> dict[str, Any]:
    return {key.format(arch=text_architecture(family)): value for key, value in keys.items()}


def text_keys(hp: Hyperparameters) -> dict[str, Any]:
    stack = hp.decoder
    keys = {
        _LLM.BLOCK_COUNT: stack.layers,
        _LLM.CONTEXT_LENGTH: stack.positions,
        _LLM.EMBEDDING_LENGTH: stack.width,
        _LLM.FEED_FORWARD_LENGTH: stack.ffn,
        _LLM.VOCAB_SIZE: hp.vocab,
        _ATTENTION.HEAD_COUNT: stack.heads,
        _ATTENTION.HEAD_COUNT_KV: stack.kv_heads,
        _ATTENTION.KEY_LENGTH: stack.head_dim,
        _ATTENTION.VALUE_LENGTH: stack.head_dim,
        _ATTENTION.LAYERNORM_RMS_EPS: stack.eps,
        Keys.Rope.DIMENSION_COUNT: stack.head_dim,
        Keys.Rope.FREQ_BASE: stack.rope_theta,
    }
    if hp.family.streams:
        keys |= {_ATTENTION.SLIDING_WINDOW: stack.window, DELAY: hp.delay}
    return _prefixed(keys, hp.family)


def audio_keys(hp: Hyperparameters) -> dict[str, Any]:
    stack = hp.encoder
    keys = {
        Keys.Clip.HAS_AUDIO_ENCODER: True,
        _AUDIO.BLOCK_COUNT: stack.layers,
        _AUDIO.EMBEDDING_LENGTH: stack.width,
        _AUDIO.FEED_FORWARD_LENGTH: stack.ffn,
        _AUDIO.PROJECTION_DIM: hp.decoder.width,
        _AUDIO.NUM_MEL_BINS: hp.mels,
        _AUDIO.Attention.HEAD_COUNT: stack.heads,
        _AUDIO.Attention.LAYERNORM_EPS: float(np.float32(stack.eps)),
        _AUDIO.Projector.STACK_FACTOR: FRAMES_PER_TOKEN,
    }
    return keys | ({_AUDIO_HEAD_DIM: stack.head_dim, _AUDIO_WINDOW: stack.window} if hp.family.streams else {})


def assumed_text_keys(family: Family) -> dict[str, Any]:
    return _prefixed({_ATTENTION.SLIDING_WINDOW: _PUBLISHED_WINDOW}, family)


def _decoder(family: Family, text: Settings) -> Stack:
    def size(key: str) -> int:
        return text.size(key.format(arch=text_architecture(family)))

    def number(key: str) -> float:
        return text.number(key.format(arch=text_architecture(family)))

    return Stack(
        layers=size(_LLM.BLOCK_COUNT),
        width=size(_LLM.EMBEDDING_LENGTH),
        heads=size(_ATTENTION.HEAD_COUNT),
        kv_heads=size(_ATTENTION.HEAD_COUNT_KV),
        head_dim=size(_ATTENTION.KEY_LENGTH),
        ffn=size(_LLM.FEED_FORWARD_LENGTH),
        positions=size(_LLM.CONTEXT_LENGTH),
        eps=number(_ATTENTION.LAYERNORM_RMS_EPS),
        rope_theta=number(Keys.Rope.FREQ_BASE),
        window=size(_ATTENTION.SLIDING_WINDOW) if family.streams else None,
    )


def _encoder(family: Family, audio: Settings) -> Stack:
    width, heads = audio.size(_AUDIO.EMBEDDING_LENGTH), audio.size(_AUDIO.Attention.HEAD_COUNT)
    return Stack(
        layers=audio.size(_AUDIO.BLOCK_COUNT),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=audio.size(_AUDIO_HEAD_DIM) if family.streams else width // heads,
        ffn=audio.size(_AUDIO.FEED_FORWARD_LENGTH),
        positions=CHUNK_FRAMES,
        eps=audio.number(_AUDIO.Attention.LAYERNORM_EPS),
        rope_theta=ENCODER_THETA if family.streams else None,
        window=audio.size(_AUDIO_WINDOW) if family.streams else None,
    )


def require_plain_attention(family: Family, text: Settings) -> None:
    text.only(**_prefixed(_NEUTRAL, family))


def from_keys(family: Family, text: Settings, audio: Settings) -> Hyperparameters:
    prefix = text_architecture(family)
    vocab = text.size(_LLM.VOCAB_SIZE.format(arch=prefix))
    delay, mel_max = (text.size(DELAY.format(arch=prefix)), MEL_MAX) if family.streams else (None, None)
    stacks = _encoder(family, audio), _decoder(family, text)
    hp = Hyperparameters(family, *stacks, audio.size(_AUDIO.NUM_MEL_BINS), vocab, delay, mel_max)
    text.require(text_keys(hp))
    audio.require(audio_keys(hp))
    return hp
