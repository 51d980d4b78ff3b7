"""Hyperparameters from a checkpoint's `config.json` or `params.json`. What GGUF cannot express is refused."""

from pathlib import Path

from voxgate.errors import VoxgateError, some
from voxgate.model.family import CHUNKED, FAMILIES, REALTIME, Family
from voxgate.model.hparams import (
    ADA_WIDTH,
    CHUNK_FRAMES,
    CHUNK_SAMPLES,
    DELAYS,
    FRAMES_PER_TOKEN,
    HOP,
    LEFT_PAD_TOKENS,
    N_FFT,
    SAMPLE_RATE,
    TOKEN_MS,
    TOKEN_SAMPLES,
    Hyperparameters,
    Stack,
)
from voxgate.support.settings import Settings
from voxgate.support.terminal import log

# Endings of the settings that have no say in inference.
_INERT = (
    *("dropout", "layerdrop", "initializer_range", "_token_id", "use_cache", "pretraining_tp", "dtype"),
    *("_name_or_path", "architectures", "transformers_version", "vocab_size", "hidden_size"),
    *("tie_word_embeddings", "default_num_delay_tokens"),
)


def _quantiser(declared: object) -> str:
    """The name of a quantisation, as transformers, Mistral or MLX declares it."""
    if not isinstance(declared, dict):
        return str(declared)
    named = declared.get("quant_method") or declared.get("qformat_weight")
    return str(named or ("MLX" if "bits" in declared else "by a method that it does not name"))


def family_of(config: Settings) -> Family:
    """The family that a `config.json` or `params.json` describes, or why it cannot be converted."""
    for key in ("quantization_config", "quantization"):
        if method := config.get(key):
            raise VoxgateError(
                f"{config.file} declares {key}: this checkpoint is already quantised ({_quantiser(method)}). "
                "Bring the BF16, F16 or F32 checkpoint that it was made from."
            )
    if "multimodal" in config.values and "model_type" not in config.values:
        return REALTIME if config.get("ada_rms_norm_t_cond") else CHUNKED
    family = config.get("model_type")
    if str(family) not in FAMILIES:
        kind = f"a {family!r} model" if family else "a model without Voxtral's audio encoder"
        raise VoxgateError(f"{config.file} describes {kind}. Bring a Voxtral 2507 or Realtime 2602 checkpoint.")
    return FAMILIES[family]


def frontend_settings(path: Path) -> Settings:
    settings = Settings.read(path)
    return settings.section("feature_extractor") if path.name == "processor_config.json" else settings


def _rope_theta(stack: Settings) -> float:
    for key in ("rope_scaling", "rope_parameters"):
        if stack.get(key) is not None:
            rope = stack.section(key)
            rope.only(rope_type="default", type="default", partial_rotary_factor=1)
            if "rope_theta" in rope.values:
                if stack.get("rope_theta") not in (None, nested := rope.number("rope_theta"), rope.get("rope_theta")):
                    raise stack.refuse("rope_theta", f"{key} has {nested:g}. Remove whichever is wrong")
                return nested
    return stack.number("rope_theta")


def _whisper(stack: Settings, layers: str, width: str, heads: str, ffn: str) -> Stack:
    count, size = stack.size(heads), stack.size(width)
    if size % count:
        raise stack.refuse(heads, f"it must divide {width}")
    if stack.size(ffn) != FRAMES_PER_TOKEN * size:
        raise stack.refuse(ffn, f"the projector needs {FRAMES_PER_TOKEN} times {width}")
    stack.only(head_dim=size // count, max_source_positions=CHUNK_FRAMES)
    return Stack(stack.size(layers), size, count, count, size // count, stack.size(ffn), CHUNK_FRAMES, 1e-5, None, None)


def _hf_stack(stack: Settings, kv_heads: str, windowed: bool) -> Stack:
    stack.only(hidden_act="silu", attention_bias=False, mlp_bias=False, partial_rotary_factor=1)
    if not windowed:
        stack.only(sliding_window=None)
    sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", kv_heads, "head_dim", "intermediate_size")
    layers, width, heads, kv, head_dim, ffn = map(stack.size, sizes)
    return Stack(
        *(layers, width, heads, kv, head_dim, ffn),
        positions=stack.size("max_position_embeddings"),
        eps=stack.number("rms_norm_eps"),
        rope_theta=_rope_theta(stack),
        window=stack.size("sliding_window") if windowed else None,
    )


def _delay(tekken: Settings, family: Family, mels: int) -> int | None:
    """Check the tokenizer's audio settings. They alone give the default delay, as in transformers."""
    audio = tekken.section("audio")
    audio.only(sampling_rate=SAMPLE_RATE, frame_rate=1000 / TOKEN_MS)
    audio.section("audio_encoding_config").only(num_mel_bins=mels, hop_length=HOP, window_size=N_FFT)
    if not family.streams:
        if audio.get("chunk_length_s") != CHUNK_SAMPLES / SAMPLE_RATE:
            raise audio.refuse("chunk_length_s", "a 2507 model needs 30")
        return None
    if audio.get("transcription_format") != "streaming":
        raise audio.refuse("transcription_format", "a Realtime model needs 'streaming'")
    if audio.get("streaming_n_left_pad_tokens") != LEFT_PAD_TOKENS:
        raise audio.refuse("streaming_n_left_pad_tokens", f"the GGUF format assumes {LEFT_PAD_TOKENS}")
    delay = audio.number("transcription_delay_ms") / TOKEN_MS
    if delay not in DELAYS:
        raise audio.refuse("transcription_delay_ms", "the model takes 80 to 1200 in steps of 80, or 2400")
    return int(delay)


def from_hf(config: Settings, frontend: Settings, tekken: Settings) -> Hyperparameters:
    family = family_of(config)
    audio, text = config.section("audio_config"), config.section("text_config")
    config.only(
        projector_hidden_act="gelu", downsample_factor=FRAMES_PER_TOKEN, audio_length_per_tok=TOKEN_SAMPLES // HOP
    )
    audio.only(model_type=f"{family.architecture}_encoder", activation_function="gelu", scale_embedding=False)
    audio.only(num_key_value_heads=audio.size("num_attention_heads"))
    text.only(model_type="voxtral_realtime_text" if family.streams else "llama")
    if family.streams:
        encoder = _hf_stack(audio, "num_attention_heads", windowed=True)
    else:
        config.only(audio_token_id=24)
        encoder = _whisper(audio, "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    decoder = _hf_stack(text, "num_key_value_heads", windowed=family.streams)

    mels = audio.size("num_mel_bins")
    frontend.only(feature_size=mels, sampling_rate=SAMPLE_RATE, n_fft=N_FFT, win_length=N_FFT, hop_length=HOP)
    frontend.only(dither=0, padding_value=0, chunk_length=CHUNK_SAMPLES // SAMPLE_RATE)
    mel_max = frontend.number("global_log_mel_max") if family.streams else None
    for part in (config, audio, text):
        unread = [key for key, value in part.values.items() if value and key not in part.used]
        if unknown := [part.prefix + key for key in unread if not key.endswith(_INERT)]:
            log.warning("%s: not carried over: %s. `voxgate check` shows if that matters.", config.file, some(unknown))
    delay = _delay(tekken, family, mels)
    if delay and (stated := config.get("default_num_delay_tokens")) not in (None, delay):
        log.warning(
            "%s: default_num_delay_tokens is %r, but the delay is %d: as in transformers, it comes from "
            "transcription_delay_ms in tekken.json.",
            *(config.file, stated, delay),
        )
    return Hyperparameters(family, encoder, decoder, mels, text.size("vocab_size"), delay, mel_max)


def _native_stack(stack: Settings, positions: int, windowed: bool) -> Stack:
    stack.only(causal=True, pos_embed="rope", ffn_type="swiglu", norm_type="rms_norm")
    stack.only(yarn=None, rope_scaling=None, llama_4_scaling=None, moe=None)
    if not windowed:
        stack.only(sliding_window=None)
    layers, width, heads, kv, head_dim, ffn = map(
        stack.size, ("n_layers", "dim", "n_heads", "n_kv_heads", "head_dim", "hidden_dim")
    )
    window = stack.size("sliding_window") if windowed else None
    return Stack(
        layers, width, heads, kv, head_dim, ffn, positions, stack.number("norm_eps"), stack.number("rope_theta"), window
    )


def from_native(params: Settings, tekken: Settings) -> Hyperparameters:
    family = family_of(params)
    whisper = params.section("multimodal").section("whisper_model_args")
    whisper.section("downsample_args").only(downsample_factor=FRAMES_PER_TOKEN)
    params.only(use_biases=False, ada_rms_norm_t_cond_dim=ADA_WIDTH)
    audio = whisper.section("encoder_args")
    audio.only(n_kv_heads=audio.size("n_heads"), use_biases=True)
    frontend = audio.section("audio_encoding_args")
    frontend.only(sampling_rate=SAMPLE_RATE, hop_length=HOP, window_size=N_FFT)
    if family.streams:
        encoder = _native_stack(audio, CHUNK_FRAMES, windowed=True)
    else:
        audio.only(causal=False, sliding_window=None)
        encoder = _whisper(audio, "n_layers", "dim", "n_heads", "hidden_dim")
    context = params.size("model_max_length" if family.streams else "max_position_embeddings")
    mels = frontend.size("num_mel_bins")
    mel_max = frontend.number("global_log_mel_max") if family.streams else None
    decoder = _native_stack(params, context, windowed=family.streams)
    return Hyperparameters(
        family, encoder, decoder, mels, params.size("vocab_size"), _delay(tekken, family, mels), mel_max
    )
