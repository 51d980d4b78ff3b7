"""A file's keys."""

import math
from collections.abc import Mapping
from typing import Any

import xxhash

from voxgate.convert.checkpoint.card import Card
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.tekken import vocabulary_keys
from voxgate.files import ggml, stamps
from voxgate.files.gguf_file import Keys, TensorInfo
from voxgate.files.layouts.layout import Holder, Layout
from voxgate.model import vocabulary
from voxgate.model.catalog import catalog
from voxgate.support.hub import PUBLISHED

_GENERAL, _TOKENIZER = Keys.General, Keys.Tokenizer


def _size_label(checkpoint: Checkpoint) -> str:
    count = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"


def _audio_side_digest(checkpoint: Checkpoint) -> str:
    """Of each tensor's first row in the source, so it is the same in every type. It pairs a model's two files."""
    hasher = xxhash.xxh3_128()
    for entry in catalog(checkpoint.hp):
        tensor = checkpoint.tensors[entry.name]
        if entry.native and entry.is_audio and tensor.has_data:
            hasher.update(tensor.rows(0, 1).astype(ggml.float_dtype("BF16")).tobytes())
    return hasher.hexdigest()


def _card_keys(card: Card) -> dict[str, Any]:
    keys: dict[str, Any] = {
        _GENERAL.LICENSE: card.license,
        _GENERAL.LICENSE_NAME: card.license_name,
        _GENERAL.LICENSE_LINK: card.license_link,
        _GENERAL.BASE_MODEL_COUNT: len(card.base_models) or None,
    }
    for n, repo in enumerate(card.base_models):
        organization, _, name = repo.partition("/")
        keys[_GENERAL.BASE_MODEL_NAME.format(id=n)] = name
        keys[_GENERAL.BASE_MODEL_ORGANIZATION.format(id=n)] = organization
        keys[_GENERAL.BASE_MODEL_REPO_URL.format(id=n)] = f"https://huggingface.co/{repo}"
    return keys


def identity_keys(
    checkpoint: Checkpoint, layout: Layout, holder: Holder, tensors: Mapping[str, TensorInfo]
) -> dict[str, Any]:
    """Whose model this is. Only Mistral's own repos get Mistral's name, and no local path is kept."""
    source, base, hp = checkpoint.source, checkpoint.base, checkpoint.hp
    languages = list(checkpoint.card.languages or hp.family.languages)
    keys = {
        _GENERAL.NAME: source.name,
        _GENERAL.BASENAME: hp.family.architecture,
        _GENERAL.SIZE_LABEL: _size_label(checkpoint),
        _GENERAL.ORGANIZATION: source.repo and source.repo.partition("/")[0],
        _GENERAL.REPO_URL: source.repo and f"https://huggingface.co/{source.repo}",
        _GENERAL.LANGUAGES: languages,
        **layout.labels(source.name, holder, tensors),
        stamps.VERSION_KEY: stamps.FORMAT_VERSION,
        stamps.AUDIO_SIDE_KEY: _audio_side_digest(checkpoint) if Holder.MMPROJ in layout.holders else None,
        "voxgate.source": source.repo or source.name,
        "voxgate.revision": source.revision,
        "voxgate.base_source": base and (base.repo or base.name),
        "voxgate.base_revision": base and base.revision,
    }
    if source.repo in PUBLISHED and source.repo.endswith(f"/{source.name}"):
        name, _, version = source.name.rpartition("-")
        keys |= {_GENERAL.NAME: name.replace("-", " "), _GENERAL.VERSION: version, _GENERAL.AUTHOR: "Mistral AI"}
    keys |= _card_keys(checkpoint.card)
    return {key: value for key, value in keys.items() if value is not None}


def model_keys(checkpoint: Checkpoint, layout: Layout, holder: Holder) -> dict[str, Any]:
    """The keys that decide what the model computes. The long arrays come last, so the rest is cheap to read."""
    own = layout.model_keys(checkpoint.hp, holder)
    if holder is not Holder.MAIN:
        return own
    return {
        _TOKENIZER.MODEL: "gpt2",
        _TOKENIZER.PRE: "tekken",
        _TOKENIZER.BOS_ID: vocabulary.BOS,
        _TOKENIZER.EOS_ID: vocabulary.EOS,
        _TOKENIZER.UNK_ID: vocabulary.UNK,
        _TOKENIZER.PAD_ID: vocabulary.PAD,
        _TOKENIZER.ADD_BOS: True,
        _TOKENIZER.ADD_EOS: False,
        **own,
        **vocabulary_keys(checkpoint.tekken, checkpoint.hp),
    }
