"""The HF configuration and feature extractor of a checkpoint."""

from typing import Any

import transformers

from voxgate.model.gates import Side
from voxgate.parity.reference import masks
from voxgate.support import cache
from voxgate.support.hub import CheckpointFiles
from voxgate.support.settings import Settings

_LABELS = ("_name_or_path", "transformers_version", "dtype", "use_cache")
_NATIVE_SETTINGS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
    "vocab_size": "vocab_size",
}


def _from_params(params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    encoder = params["multimodal"]["whisper_model_args"]["encoder_args"]
    audio, text = (
        {hf: part[native] for native, hf in _NATIVE_SETTINGS.items() if part.get(native)} for part in (encoder, params)
    )
    spectrogram = encoder["audio_encoding_args"]
    audio["num_mel_bins"] = spectrogram["num_mel_bins"]
    frontend = {
        "feature_size": spectrogram["num_mel_bins"],
        "global_log_mel_max": spectrogram.get("global_log_mel_max"),
    }
    family = "voxtral_realtime" if params.get("ada_rms_norm_t_cond") else "voxtral"
    return {"model_type": family, "audio_config": audio, "text_config": text, "audio_token_id": 24}, frontend


def load_config(files: CheckpointFiles) -> tuple[Any, Any]:
    """Both are built from classes named here, never from ones that the checkpoint names."""
    config = dict(Settings.read(files.config).values)
    if files.frontend:
        frontend = dict(Settings.read(files.frontend).values)
        frontend = frontend.get("feature_extractor", frontend)
    else:
        config, frontend = _from_params(config)
    for part in (config, config["audio_config"], config["text_config"]):
        for key in ("attn_implementation", "_attn_implementation", "auto_map"):  # these can name code on the hub
            part.pop(key, None)
    if config["model_type"] == "voxtral_realtime":
        classes = transformers.VoxtralRealtimeConfig, transformers.VoxtralRealtimeFeatureExtractor
    else:
        classes = transformers.VoxtralConfig, transformers.WhisperFeatureExtractor
    return classes[0].from_dict(config, attn_implementation=masks.IMPLEMENTATION), classes[1].from_dict(frontend)


def _without_labels(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in sorted(settings.items()) if key not in _LABELS}


def side_settings(config: Any, extractor: Any) -> dict[Side, str]:
    """A digest of the settings that each side computes by. Saving a model again changes neither."""
    common = config.to_dict()
    audio, text = (_without_labels(common.pop(name)) for name in ("audio_config", "text_config"))
    common = _without_labels(common)
    encoder = cache.digest(common, audio, _without_labels(extractor.to_dict()))
    return {Side.ENCODER: encoder, Side.DECODER: cache.digest(common, text)}
