"""Attention over [heads, time, head size], with RoPE and a sliding KV cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.hparams import Stack
from voxgate.runtime.kernels import products


class KVCache:
    """One block's keys and values. With a window, it keeps only what the next positions can see."""

    def __init__(self, window: int | None) -> None:
        self.window, self.length = window, 0
        self.store = torch.empty(2, 0, 0, 0)  # [keys and values, heads, room, head size]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        heads, added, size = keys.shape
        kept = min(self.length, self.window - 1) if self.window else self.length
        if self.length + added > self.store.shape[2]:
            # Spare room in proportion, so that each position is moved a bounded number of times.
            roomier = keys.new_empty(2, heads, (kept + added) * 9 // 8 + 64, size)
            if kept:
                roomier[:, :, :kept] = self.store[:, :, self.length - kept : self.length]
            self.store, self.length = roomier, kept
        self.length += added
        keys_seen, values_seen = self.store[:, :, self.length - added - kept : self.length]
        keys_seen[:, kept:], values_seen[:, kept:] = keys, values
        return keys_seen, values_seen


@dataclass(frozen=True)
class Span:
    """What every block needs to know about the positions in one piece of a causal sequence."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None  # to add to the scores; None where every key is visible

    def rotate(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)


class Past:
    """The state of one run through a causal stack."""

    def __init__(self, stack: Stack, device: str) -> None:
        assert stack.rope_theta
        self.window, self.position = stack.window, 0
        self.caches = [KVCache(stack.window) for _ in range(stack.layers)]
        self.frequencies = (1 / stack.rope_theta ** (torch.arange(0, stack.head_dim, 2) / stack.head_dim)).to(device)

    def advance(self, count: int) -> Span:
        start, self.position = self.position, self.position + count
        positions = torch.arange(start, self.position, device=self.frequencies.device)
        angles = torch.outer(positions.float(), self.frequencies)
        cos, sin = angles.cos(), angles.sin()
        return Span(
            torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1), self._mask(start, count) if count > 1 else None
        )

    def rewind(self, count: int) -> None:
        """Forget the last positions of the last piece."""
        self.position -= count
        for cache in self.caches:
            cache.length -= count

    def _mask(self, start: int, count: int) -> Tensor:
        kept = min(start, self.window - 1) if self.window else start
        visible = torch.ones(count, kept + count, dtype=torch.bool, device=self.frequencies.device).tril_(kept)
        if self.window:
            visible.triu_(kept - self.window + 1)
        return torch.where(visible, 0.0, -torch.inf)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    heads, time, size = queries.shape
    if mask is None and queries.is_cpu and time > 1 and keys.shape == queries.shape:
        return torch.from_numpy(products.attend_unmasked(queries.numpy(), keys.numpy(), values.numpy()))
    if time == 1:  # the queries that share a KV head go as one run, which reads the cache once
        queries = queries.view(len(keys), -1, size)
    mixed = F.scaled_dot_product_attention(queries[None], keys[None], values[None], mask, enable_gqa=True)
    return mixed.reshape(heads, time, size)
