"""Inner gates: values that are read from HF's own forward as it runs, or put into it."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxgate.model.gates import Part
from voxgate.model.hparams import Stack
from voxgate.parity.replay.patch import Patch

# HF's names for a block's modules, in any of its four kinds of block.
ATTENTION_NORM, FFN_NORM = "self_attn_layer_norm|input_layernorm", "final_layer_norm|post_attention_layernorm"
_LAYERS = {  # the parts that go in, and come out
    ATTENTION_NORM: (None, Part.ATTN_IN),
    "self_attn.q_proj": (None, Part.Q),
    "self_attn.k_proj": (None, Part.K),
    "self_attn.v_proj": (None, Part.V),
    "self_attn.(o|out)_proj": (Part.MIXED, Part.ATTN_OUT),
    "fc1|mlp": (Part.FFN_IN, None),
    "fc2|mlp.down_proj": (Part.FFN_HIDDEN, Part.FFN_OUT),
}


class Taps:
    """For one run of a stage. The `given` parts replace HF's own, and the `wanted` one is returned for its output."""

    def __init__(self, stack: Stack | None, given: Mapping[Part, Tensor], wanted: Part | None) -> None:
        self._stack, self._given, self._wanted = stack, given, wanted
        self._rows_passed = Counter[Part]()  # a 2507 encoder is called once for each chunk
        self._read: list[Tensor] = []
        self._convolutions = cycle((Part.CONV_0, Part.CONV_1))

    def _replace(self, part: Part | None, own: Tensor) -> Tensor:
        """Both are [1, time, channels]."""
        if part is None or part not in self._given:
            return own
        start, count = self._rows_passed[part], own.shape[1]
        self._rows_passed[part] += count
        given = self._given[part][start : start + count]
        return torch.cat([given, own[0, len(given) :]])[None]

    def _pass(self, part: Part | None, own: Tensor) -> Tensor:
        if part and part is self._wanted:
            self._read.append(own[0])
        return self._replace(part, own)

    def _layer(self, parts: tuple[Part | None, Part | None], _: nn.Module, forward: Any, x: Tensor) -> Tensor:
        return self._pass(parts[1], forward(self._pass(parts[0], x)))

    def _after_gelu(self, gelu: Any, x: Tensor, **kwargs: Any) -> Tensor:
        return self._pass(next(self._convolutions), gelu(x, **kwargs).mT).mT

    def _rotated(self, tap: Callable[..., Tensor], attention: Any, q: Tensor, k: Tensor, v: Tensor, **more: Any) -> Any:
        assert self._stack
        repeats = k.shape[1] // self._stack.kv_heads  # HF may have repeated the KV heads already

        def tapped(part: Part, heads: Tensor) -> Tensor:
            rows = tap(part, heads.transpose(1, 2).flatten(2))
            return rows.unflatten(2, (heads.shape[1], -1)).transpose(1, 2)

        keys = tapped(Part.K_ROT, k[:, ::repeats]).repeat_interleave(repeats, 1)
        return attention(tapped(Part.Q_ROT, q), keys, v, **more)

    def _read_rotated(self, part: Part, own: Tensor) -> Tensor:
        if part is self._wanted:
            self._read.append(own[0])
        return own

    def _output(self, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self._rows_passed.clear()
        self._read.clear()
        output = run(x)
        if not self._wanted:
            return output
        count = len(x) // 2 if self._wanted is Part.CONV_1 else len(x)  # less those that fill a chunk
        never_reached = x.new_full((count, 1), torch.nan)  # as when a patch leaves a sub-layer out
        return torch.cat(self._read or [never_reached])[:count]

    def around(self, patches: list[Patch]) -> list[Patch]:
        """Rotated q and k are given before the patches see them, and read afterwards: a port may round them."""
        if not self._stack:
            return [Patch(around=self._output), *patches, Patch(calls={F.gelu: self._after_gelu})]
        reading, giving = (partial(self._rotated, tap) for tap in (self._read_rotated, self._replace))
        layers = {names: partial(self._layer, parts) for names, parts in _LAYERS.items()}
        return [
            Patch(calls={F.scaled_dot_product_attention: reading}, around=self._output),
            *patches,
            Patch(calls={F.scaled_dot_product_attention: giving}, modules=layers),
        ]
