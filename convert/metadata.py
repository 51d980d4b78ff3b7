"""A file's keys."""

import math
from typing import Any

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.tekken import vocabulary_keys
from voxgate.files.layouts.transcribe_cpp import FORMAT_VERSION, VERSION_KEY
from voxgate.files.layouts.transcribe_cpp_keys import to_keys
from voxgate.model import vocabulary
from voxgate.support.hub import PUBLISHED


def _size_label(checkpoint: Checkpoint) -> str:
    count = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"


def identity_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """Whose model this is. Only Mistral's own repos get Mistral's name and licence, and no local path is kept."""
    source, base, hp = checkpoint.source, checkpoint.base, checkpoint.hp
    keys = {
        "general.name": source.name,
        "general.basename": hp.family.architecture,
        "general.size_label": _size_label(checkpoint),
        "general.organization": source.repo and source.repo.partition("/")[0],
        "general.repo_url": source.repo and f"https://huggingface.co/{source.repo}",
        "general.languages": list(hp.family.languages),
        "stt.variant": source.name.lower(),
        "stt.capability.lang_detect": True,
        "stt.capability.translate": hp.family.translates,
        "stt.capability.streaming": hp.family.streams or None,
        "stt.translation.target_languages": list(hp.family.languages) if hp.family.translates else None,
        VERSION_KEY: FORMAT_VERSION,
        "voxgate.source": source.repo or source.name,
        "voxgate.revision": source.revision,
        "voxgate.base_source": base and (base.repo or base.name),
        "voxgate.base_revision": base and base.revision,
    }
    if source.repo in PUBLISHED:
        name, _, version = source.name.rpartition("-")
        keys |= {
            "general.name": name.replace("-", " "),
            "general.version": version,
            "general.author": "Mistral AI",
            "general.license": "apache-2.0",
            "general.license.name": "Apache License 2.0",
            "general.license.link": "https://www.apache.org/licenses/LICENSE-2.0",
        }
    return {key: value for key, value in keys.items() if value is not None}


def model_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys that decide what the model computes. The long arrays come last, so the rest is cheap to read."""
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "tekken",
        "tokenizer.ggml.bos_token_id": vocabulary.BOS,
        "tokenizer.ggml.eos_token_id": vocabulary.EOS,
        "tokenizer.ggml.unknown_token_id": vocabulary.UNK,
        "tokenizer.ggml.padding_token_id": vocabulary.PAD,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_eos_token": False,
        **to_keys(checkpoint.hp),
        **vocabulary_keys(checkpoint.tekken, checkpoint.hp),
    }
