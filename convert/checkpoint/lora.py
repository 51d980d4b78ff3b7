"""Merge a PEFT LoRA adapter, a few rows at a time. Every adapter tensor is applied, or the adapter is refused."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxgate.convert.checkpoint.naming import check_shape, no_weights, published_name, unwrapped
from voxgate.convert.checkpoint.tensors import SourceTensor, read_safetensors
from voxgate.errors import VoxgateError
from voxgate.model.catalog import EMBEDDING, HEAD, HF_HEAD, Entry, Role
from voxgate.support.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from voxgate.support.settings import Settings

_PART = re.compile(r"(.+)\.(lora_A|lora_B|lora_magnitude_vector)(?:\.weight)?")
_OTHER_METHODS = (
    *("fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters"),
    *("trainable_token_indices", "arrow_config", "use_bdlora"),
)


def _read_config(folder: Path) -> Settings:
    config = Settings.read(folder / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise config.refuse("peft_type", "voxgate merges only LORA. Merge it with peft, and convert the result")
    for key in _OTHER_METHODS:
        if config.get(key):
            raise config.refuse(key, "voxgate cannot merge that. Merge it with peft, and convert the result")
    if config.get("init_lora_weights") not in (None, True, False, "gaussian", "eva", "orthogonal"):
        raise config.refuse("init_lora_weights", "that method also changes the base weights. Merge it with peft")
    return config


def _setting_for(module: str, config: Settings, key: str, overrides: str) -> float:
    if config.get(overrides):
        patterns = config.section(overrides)
        for pattern in patterns.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns.number(pattern)
            except re.error:
                raise patterns.refuse(pattern, "that name is no regular expression") from None
    return config.number(key)


def _merged(base: SourceTensor, module: str, parts: dict[str, SourceTensor], config: Settings) -> SourceTensor:
    rank = int(_setting_for(module, config, "r", "rank_pattern"))
    outputs, inputs = base.shape
    shapes: dict[str, tuple[int, ...]] = {"lora_A": (rank, inputs), "lora_B": (outputs, rank)}
    if config.get("use_dora"):
        shapes["lora_magnitude_vector"] = (outputs,)
    if (found := {part: tensor.shape for part, tensor in parts.items()}) != shapes:
        raise VoxgateError(f"The adapter has {found} for {module}, but {config.file} and the base model need {shapes}.")
    alpha = _setting_for(module, config, "lora_alpha", "alpha_pattern")
    scale = np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))

    def rows(start: int, stop: int) -> np.ndarray:
        update = parts["lora_B"].rows(start, stop).astype(np.float32) @ parts["lora_A"].whole().astype(np.float32)
        with np.errstate(all="ignore"):  # the writer names a tensor that is not finite
            merged = base.rows(start, stop).astype(np.float32) + update * scale
            if magnitude := parts.get("lora_magnitude_vector"):
                merged *= (magnitude.rows(start, stop).astype(np.float32) / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    return replace(base, rows=rows).transformed("LoRA merged")


def apply_adapter(folder: Path, tensors: dict[str, SourceTensor], entries: list[Entry]) -> dict[str, SourceTensor]:
    config, path = _read_config(folder), folder / ADAPTER_WEIGHTS
    if not path.exists():
        raise no_weights(folder)
    known = {entry.hf: entry for entry in entries}
    tied_head = replace(next(entry for entry in entries if entry.name == EMBEDDING), name=HEAD)
    adapted = dict(tensors)
    modules: dict[str, dict[str, SourceTensor]] = defaultdict(dict)
    for tensor in read_safetensors(path):
        name = unwrapped(tensor.name).removeprefix("base_model.model.").replace(".base_layer.", ".")
        if part := _PART.fullmatch(name):
            modules[part[1]][part[2]] = tensor
        elif entry := ({HF_HEAD: tied_head} | known).get(published_name(name)):
            check_shape(tensor, entry, path)
            adapted[entry.name] = replace(tensor, transform="from the adapter")
        else:
            raise VoxgateError(
                f"{path}: cannot apply {tensor.name}. Merge the adapter with peft, and convert the result."
            )
    if not modules:
        raise VoxgateError(f"{path} holds no LoRA tensors. Save the adapter again.")
    merged = set()
    for module, parts in modules.items():
        entry = known.get(published_name(f"{module}.weight"))
        if entry is None or entry.role not in (Role.LINEAR, Role.ATTENTION_OUTPUT) or entry.name in merged:
            raise VoxgateError(
                f"{path}: cannot apply {module}, which is no linear layer of its own in this base model."
            )
        merged.add(entry.name)
        adapted[entry.name] = _merged(adapted[entry.name], module, parts, config)
    return adapted
