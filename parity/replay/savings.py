"""Three ways to get the same numbers from HF's code sooner."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxgate.parity.reference.masks import Mask, causal
from voxgate.parity.reference.weights import LARGE
from voxgate.parity.replay.overrides import Overrides

_TILE = 1 << 20
_FEW_ROWS = 4
_MOST_KEPT = 1 << 23  # values in a product's input
# A block's layers from which on, and up to which, each row depends only on itself.
_ROWWISE_FROM = ("o_proj", "out_proj", "fc1", "gate_proj", "up_proj")
_ROWWISE_TO = ("o_proj", "out_proj", "fc2", "down_proj")


def faster_products() -> Overrides:
    """In float32 as before, by oneDNN. On AMD's processors that is over twice as fast as torch's default."""

    def with_stored(original: Any, x: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == torch.bfloat16 and x.shape[:-1].numel() <= _FEW_ROWS:
            from voxgate.parity.replay.bfloat16 import multiply  # numba, which only a large model's decoding needs

            return multiply(x, weight)
        tiles = weight.split(max(1, _TILE // weight.shape[1]))  # each is widened in the processor's cache
        return torch.cat([linear(original, x, tile.float()) for tile in tiles], -1)

    def linear(original: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dtype != x.dtype:
            product = with_stored(original, x, weight)
            return product if bias is None else product + bias
        if weight.numel() < LARGE or not (x.numel() and x.is_cpu and torch.backends.mkldnn.is_available()):
            return original(x, weight, bias)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    return Overrides({F.linear: linear})


@dataclass
class _Product:
    x: Tensor
    bias: Tensor | None
    rest: tuple[Any, ...]  # a convolution's stride and padding
    result: Tensor
    versions: tuple[int, int]  # which torch raises at any change in place
    hits: int = 0

    def is_for(self, x: Tensor, bias: Tensor | None, rest: tuple[Any, ...]) -> bool:
        is_intact = self.versions == (self.x._version, self.result._version)
        return is_intact and bias is self.bias and rest == self.rest and torch.equal(x, self.x)


class EarlierProducts:
    """Most faults leave a stage's first layers as they are, so a search meets the same products again and again."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._kept: dict[int, list[_Product]] = {id(weight): [] for weight in weights if weight.numel() >= LARGE}

    def _multiply(self, original: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any) -> Tensor:
        kept = self._kept.get(id(weight))
        if kept is None or x.numel() > _MOST_KEPT:
            return original(x, weight, bias, *rest)
        for product in kept:
            if product.is_for(x, bias, rest):
                product.hits += 1
                return product.result.clone()
        result = original(x, weight, bias, *rest)
        most_used = sorted(kept, key=lambda product: -product.hits)[:1]
        kept[:] = [*most_used, _Product(x, bias, rest, result, (x._version, result._version))]
        return result

    def overrides(self) -> Overrides:
        return Overrides(dict.fromkeys((F.linear, F.conv1d), self._multiply))


class SomeRows:
    """Computes a block's output in the chosen rows only. The others are left as they came in."""

    def __init__(self, rows: slice, like: Tensor) -> None:
        self._remaining = torch.zeros(len(like), dtype=torch.bool, device=like.device)
        self._remaining[rows] = True

    def _start(self, block: nn.Module, inputs: tuple[Tensor]) -> None:
        """A 2507 encoder's block is called once for each chunk."""
        self._count = inputs[0].shape[1]
        self._rows = self._remaining[: self._count].nonzero().flatten()
        self._remaining = self._remaining[self._count :]

    def _pick(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0][:, self._rows]

    def _spread(self, layer: nn.Module | None, inputs: object, output: Tensor) -> Tensor:
        whole = output.new_zeros(*output.shape[:-2], self._count, output.shape[-1])
        return whole.index_copy_(-2, self._rows, output)

    def _attend(self, original: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
        if mask := kwargs.get("attn_mask"):
            kwargs["attn_mask"] = Mask(mask.visible, self._rows)
        elif kwargs.pop("is_causal", False):
            kwargs["attn_mask"] = Mask(causal, self._rows)
        return self._spread(None, None, original(q[:, :, self._rows], k, v, **kwargs))

    @contextmanager
    def applied_to(self, block: nn.Module) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(block.register_forward_pre_hook(self._start))
            for name, layer in block.named_modules():
                if name.endswith(_ROWWISE_FROM):
                    undo.enter_context(layer.register_forward_pre_hook(self._pick))
                if name.endswith(_ROWWISE_TO):
                    undo.enter_context(layer.register_forward_hook(self._spread))
            undo.enter_context(Overrides({F.scaled_dot_product_attention: self._attend}))
            yield
