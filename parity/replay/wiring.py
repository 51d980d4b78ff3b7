"""Patches that connect a block's own modules in another way, or put another function in the place of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxgate.parity.replay.inner import ATTENTION_NORM, FFN_NORM
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.patches import Change, MakePatch


@dataclass(frozen=True)
class Parts:
    """Each maps [1, time, width] to the same."""

    attention_norm: Change
    attention: Change
    ffn_norm: Change
    ada_scale: Change
    ffn: Change

    def attended(self, x: Tensor) -> Tensor:
        return self.attention(self.attention_norm(x))

    def fed(self, x: Tensor) -> Tensor:
        return self.ffn(self.ada_scale(self.ffn_norm(x)))

    def first_half(self, x: Tensor) -> Tensor:
        return x + self.attended(x)

    def second_half(self, x: Tensor) -> Tensor:
        return x + self.fed(x)


Wiring = Callable[[Parts, Tensor], Tensor]


def rewired(wiring: Wiring) -> MakePatch:
    def forward(block: Any, _: object, x: Tensor, t_cond: Tensor | None = None, **kwargs: Any) -> Tensor:
        in_decoder = hasattr(block, "input_layernorm")
        parts = Parts(
            block.input_layernorm if in_decoder else block.self_attn_layer_norm,
            lambda x: block.self_attn(hidden_states=x, **kwargs)[0],
            block.post_attention_layernorm if in_decoder else block.final_layer_norm,
            lambda x: x if t_cond is None else x * (1 + block.ada_rms_norm(t_cond)),
            block.mlp if hasattr(block, "mlp") else lambda x: block.fc2(block.activation_fn(block.fc1(x))),
        )
        return wiring(parts, x)

    return lambda case, stage: Patch(modules={"": forward})


def _norm(centred: bool | None = None, added: float = 0, fewer: int = 0) -> MakePatch:
    """By default `centred` is as the module has it. The squares' sum is divided by `fewer` less than their count."""

    def forward(norm: Any, _: object, x: Tensor) -> Tensor:
        is_layer_norm = isinstance(norm, nn.LayerNorm)
        if is_layer_norm if centred is None else centred:
            x = x - x.mean(-1, keepdim=True)
        variance = x.square().sum(-1, keepdim=True) / (x.shape[-1] - fewer)
        normed = x * torch.rsqrt(variance + (norm.eps if is_layer_norm else norm.variance_epsilon))
        return normed * (norm.weight + added) + (norm.bias if is_layer_norm else 0)

    return lambda case, stage: Patch(modules={f"{ATTENTION_NORM}|{FFN_NORM}" if stage.stack else "": forward})


RMS_NORM, LAYER_NORM, PLUS_ONE, UNBIASED = _norm(centred=False), _norm(centred=True), _norm(added=1), _norm(fewer=1)


def activation(function: Change, *replaced: Any) -> MakePatch:
    return lambda case, stage: Patch(calls=dict.fromkeys(replaced, lambda _, x, **__: function(x)))


ACTIVATIONS: dict[str, Change] = {
    "gelu-exact": F.gelu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "gelu-quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
}
