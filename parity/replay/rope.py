"""RoPE with other settings than the model's."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.parity.reference.weights import pairs_to_halves
from voxgate.parity.replay.patch import Patch


@dataclass(frozen=True)
class Rope:
    """The fields are the keys of `Patch.rope`."""

    theta: float
    size: int  # of a head
    exact: bool = False  # HF's float32 angles lose digits at late positions
    frequencies: torch.dtype = torch.float32  # in which these two are held
    positions: torch.dtype = torch.float32
    scale: float = 1
    offset: tuple[int, float] = (0, 0)  # from a row on, what is added to the positions
    restart: int = 1 << 40  # the rows after which they begin again
    query_offset: float = 0
    reordered: int = 0  # 1: rows in HF's order are turned in adjacent pairs. -1: rows in pairs are turned in halves.

    def _tables(self, count: int, like: Tensor, shift: float = 0) -> tuple[Tensor, Tensor]:
        working, rows = torch.float64 if self.exact else torch.float32, torch.arange(count)
        at = (rows % self.restart + (rows >= self.offset[0]) * self.offset[1] + shift).to(self.positions).to(working)
        rates = 1 / self.theta ** (torch.arange(0, self.size, 2).to(working) / self.size)
        rates = rates if self.frequencies is torch.float32 else rates.to(self.frequencies).to(working)
        angles = torch.outer(at, rates * self.scale).repeat(1, 1, 2)
        return angles.cos().to(like), angles.sin().to(like)

    def _turned(self, heads: Tensor, shift: float) -> Tensor:
        order = pairs_to_halves(torch.arange(self.size), self.size)
        order = {0: torch.arange(self.size), 1: order, -1: order.argsort()}[self.reordered]
        with torch._C.DisableTorchFunction():
            cos, sin = self._tables(heads.shape[2], heads, shift)
        first, second = heads[..., order].chunk(2, -1)
        turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
        return turned[..., order.argsort()]

    def patch(self) -> Patch:
        """HF applies the tables where it can. Otherwise it is given some that turn nothing."""
        by_itself = bool(self.reordered or self.query_offset)

        def tables(kwargs: dict[str, Any]) -> dict[str, Any]:
            like = kwargs["position_embeddings"][0]
            with torch._C.DisableTorchFunction():  # imitated rounding is not meant for the angles
                idle = torch.ones_like(like), torch.zeros_like(like)
                return {"position_embeddings": idle if by_itself else self._tables(like.shape[1], like)}

        def attend(original: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
            return original(self._turned(q, self.query_offset), self._turned(k, 0), v, **kwargs)

        return Patch(calls={F.scaled_dot_product_attention: attend} if by_itself else {}, kwargs=tables)
