"""The reference's own loader. It shares no table and no transform with the converter, so it can catch one."""

import math
import re
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.parity.reference.tensors import Stored, index
from voxgate.support import cache
from voxgate.support.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CheckpointFiles
from voxgate.support.settings import Settings

EMBEDDING, HEAD, POSITIONS = "embed_tokens.weight", "lm_head.weight", "audio_tower.embed_positions.weight"
EVERY_ROW = slice(None)
LARGE = 1 << 19  # weights, from which on a matrix may be left in its stored type


def short_name(name: str) -> str:
    """Every HF layout comes to the same name without its wrappers: `layers.0...`, `audio_tower...`, `lm_head...`."""
    return re.sub(r"^((base_model|model|language_model)\.)+|base_layer\.", "", name)


def _name_from_native(name: str, realtime: bool) -> str:
    name = re.sub(r"^mm_\w+\.(embedding_module\.)?", "", name)
    encoder = name.startswith("whisper_encoder.")
    whisper = encoder and not realtime
    stem = "embedder." if realtime else ""
    rules = {
        r"^whisper_encoder\.(transformer\.)?": "audio_tower.",
        r"conv_layers\.0(\.conv)?": f"{stem}conv1",
        r"conv_layers\.1(\.conv)?": f"{stem}conv2",
        r"tower\.norm": "tower.layer_norm" if whisper else "tower.norm",
        r"attention\.wo": "self_attn.out_proj" if whisper else "self_attn.o_proj",
        r"attention\.w([qkv])": r"self_attn.\1_proj",
        r"attention_norm": "self_attn_layer_norm" if encoder else "input_layernorm",
        r"ffn_norm": "final_layer_norm" if encoder else "post_attention_layernorm",
        r"feed_forward\.w1": "fc1" if whisper else "mlp.gate_proj",
        r"feed_forward\.w2": "fc2" if whisper else "mlp.down_proj",
        r"feed_forward\.w3": "mlp.up_proj",
        r"_t_cond\.0": ".linear1",
        r"_t_cond\.2": ".linear2",
        r"audio_language_projection\.0": "multi_modal_projector.linear_1",
        r"audio_language_projection\.2": "multi_modal_projector.linear_2",
        r"^tok_embeddings": "embed_tokens",
        r"^output": "lm_head",
    }
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def pairs_to_halves(rows: Tensor, head_dim: int) -> Tensor:
    """Reorder q or k rows so that HF's RoPE on halves does what RoPE on adjacent pairs did."""
    return torch.cat([part for head in rows.split(head_dim) for part in (head[0::2], head[1::2])])


class Storage(Protocol):
    """How the candidate holds the weights."""

    def digest(self, name: str) -> str:
        """Of the weight's type and, where they are not the exact ones, its stored values."""

    def type_of(self, name: str) -> str: ...

    def is_quantised(self, name: str) -> bool: ...

    def is_rounded(self, name: str) -> bool: ...

    def rounding(self, name: str, rows: slice) -> tuple[Tensor, Tensor] | None:
        """The stored values and the exact ones that they stand for, where the two differ."""


class Loader:
    """Float32 tensors on demand. A file is unmapped after each read, so memory does not depend on depth."""

    def __init__(self, files: CheckpointFiles, config: Any, device: str, storage: Storage | None = None) -> None:
        self._config, self._native, self.device, self.storage = config, files.native, device, storage
        self._realtime = config.model_type == "voxtral_realtime"
        rename = (lambda key: _name_from_native(key, self._realtime)) if files.native else short_name
        self._homes = {rename(key): home for key, home in index(files.weights).items()}
        if not self._realtime:
            self._homes.setdefault(HEAD, self._homes[EMBEDDING])
        self._adapter: dict[str, Stored] = {}
        if files.adapter:
            self._lora = Settings.read(files.adapter / ADAPTER_CONFIG).values
            self._adapter = {short_name(key): home for key, home in index([files.adapter / ADAPTER_WEIGHTS]).items()}

    def _source(self, name: str) -> str:
        """Realtime's head is always its embedding, though a port may round the two apart."""
        return EMBEDDING if self._realtime and name == HEAD else name

    def _read(self, home: Stored, rows: slice = EVERY_ROW) -> Tensor:
        return home.floats(rows).to(self.device)

    def digest(self, name: str) -> str:
        """Of all that `load` and `adapter` make this weight from."""
        layer = self._source(name).removesuffix("weight")
        homes = [
            self._homes.get(self._source(name)),
            *(home for key, home in self._adapter.items() if key.startswith(layer)),
        ]
        lora = self._lora if len(homes) > 1 else None
        stored = self.storage.digest(name) if self.storage else None
        return cache.digest([home and home.digest for home in homes], lora, self._native, stored)

    def _base(self, name: str, rows: slice) -> Tensor:
        if name in self._adapter:
            return self._read(self._adapter[name], rows)
        if name == POSITIONS and self._native:
            audio = self._config.audio_config
            rates = torch.logspace(0, -4, audio.hidden_size // 2, dtype=torch.float64)
            angles = torch.arange(audio.max_source_positions)[:, None] * rates
            return torch.cat([angles.sin(), angles.cos()], 1).to(self.device, torch.float32)
        tensor, encoder = self._read(self._homes[name], rows), name.startswith("audio_tower")
        if self._native and re.search(r"\.[qk]_proj\.", name) and (self._realtime or not encoder):
            return pairs_to_halves(
                tensor, (self._config.audio_config if encoder else self._config.text_config).head_dim
            )
        return tensor

    def adapter(self, name: str, rows: slice = EVERY_ROW) -> tuple[Tensor, Tensor, Tensor] | None:
        """For a layer with LoRA: A, the scaled B, and DoRA's factor for each output."""
        layer = self._source(name).removesuffix(".weight")
        if f"{layer}.lora_A.weight" not in self._adapter:
            return None
        home = self._adapter[f"{layer}.lora_A.weight"]
        down, up = self._read(home), self._read(self._adapter[f"{layer}.lora_B.weight"], rows)
        module = home.key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        alphas = (self._lora.get("alpha_pattern") or {}).items()
        alpha = next((a for key, a in alphas if re.search(rf"(^|\.)({key})$", module)), self._lora["lora_alpha"])
        up *= alpha / (math.sqrt(len(down)) if self._lora.get("use_rslora") else len(down))
        factor = up.new_ones(len(up))
        for key in (f"{layer}.lora_magnitude_vector", f"{layer}.lora_magnitude_vector.weight"):
            if key in self._adapter:
                factor = self._read(self._adapter[key], rows) / torch.addmm(
                    self._base(self._source(name), rows), up, down
                ).norm(dim=1)
        return down, up, factor

    def _may_stay_stored(self, name: str) -> bool:
        """Whether it is a large matrix that `load` would only widen."""
        if self._source(name) in self._adapter or self._native or (self.storage and self.storage.is_rounded(name)):
            return False
        shape = self._homes[self._source(name)].shape
        return self.device == "cpu" and len(shape) == 2 and math.prod(shape) >= LARGE

    def load(self, name: str, rows: slice = EVERY_ROW, widened: bool = True) -> Tensor:
        """The tensor, moved by the candidate's rounding of it and by nothing else that the converter did.

        If not `widened`, it may come in its stored type, for `faster_products`.
        """
        if not widened and self._may_stay_stored(name):
            return self._homes[self._source(name)].as_stored(rows)
        tensor = self._base(self._source(name), rows)
        if self.storage and (rounding := self.storage.rounding(name, rows)):
            stored, exact = (part.to(self.device) for part in rounding)
            if adapter := self.adapter(name, rows):
                tensor += (stored - exact) / adapter[2].where(adapter[2] != 0, 1)[:, None]
            else:
                tensor = tensor.sub_(exact).add_(stored)
        return tensor


def adapted(adapter: tuple[Tensor, Tensor, Tensor], x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer's output with its adapter applied beside it, unmerged."""
    down, up, factor = adapter
    offset = 0 if bias is None else bias
    return (y - offset + F.linear(x, down) @ up.T) * factor + offset
