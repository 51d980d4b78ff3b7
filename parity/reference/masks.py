"""Attention masks that are built a tile at a time. A whole one grows with the square of the clip's length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface

IMPLEMENTATION = "voxgate_tiled"  # HF's own attention and its own rule of what is visible
_TILE = 256  # queries
Visible = Callable[[Tensor, Tensor], Tensor]  # f(a column of query positions, a row of key positions)


def causal(queries: Tensor, keys: Tensor) -> Tensor:
    return keys <= queries


@dataclass(frozen=True)
class Mask:
    """Takes the place of `attn_mask`. Each query must see one run of keys, which moves on as the queries do."""

    visible: Visible
    queries: Tensor  # their positions

    def _tiles(self, key_count: int) -> Iterator[tuple[slice, slice, Tensor]]:
        keys = torch.arange(key_count, device=self.queries.device)
        for start in range(0, len(self.queries), _TILE):
            queries = self.queries[start : start + _TILE, None]
            seen = self.visible(queries[[0, -1]], keys).expand(2, -1).any(0).nonzero()
            reach = slice(int(seen[0]), int(seen[-1]) + 1)
            yield slice(start, start + _TILE), reach, self.visible(queries, keys[reach]).expand(len(queries), -1)

    def equals(self, other: "Mask", key_count: int) -> bool:
        pairs = zip(self._tiles(key_count), other._tiles(key_count), strict=True)
        return all(one[1] == another[1] and torch.equal(one[2], another[2]) for one, another in pairs)

    @classmethod
    def __torch_function__(cls, attention: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        """torch calls this in place of `scaled_dot_product_attention`, after any patches."""
        q, k, v = args
        mixed = torch.empty_like(q)
        for rows, keys, visible in kwargs["attn_mask"]._tiles(k.shape[2]):
            mixed[:, :, rows] = attention(
                q[:, :, rows], k[:, :, keys], v[:, :, keys], **kwargs | {"attn_mask": visible}
            )
        return mixed


def _unbuilt(mask_function: Callable[..., Tensor], q_length: int, device: Any, **kwargs: Any) -> Mask | None:
    one_cell = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    if sdpa_mask(mask_function=lambda *_: one_cell, q_length=q_length, **kwargs) is None:
        return None  # HF leaves it to `is_causal`
    batch = head = torch.tensor(0, device=device)
    return Mask(partial(mask_function, batch, head), torch.arange(q_length, device=device))


AttentionInterface.register(IMPLEMENTATION, sdpa_attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, _unbuilt)
