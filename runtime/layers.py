"""The blocks that both families are made of. Activations are [time, width]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxgate.model.hparams import Stack
from voxgate.runtime.attention import KVCache, Span, attend
from voxgate.runtime.weights import Weights

Part = tuple[Span, KVCache]  # of the rows: those of one causal sequence


class Linear(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.matrix = weights.matrix()
        self.bias = weights.floats("bias") if "bias" in weights else None

    def forward(self, x: Tensor) -> Tensor:
        product = self.matrix.multiply(x)
        return product if self.bias is None else product.add_(self.bias)


class Embedding(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.matrix = weights.matrix()

    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.rows(ids)


class Norm(nn.Module):
    """LayerNorm where the file has a bias, otherwise RMSNorm."""

    def __init__(self, weights: Weights, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weights.floats("weight"), eps
        self.bias = weights.floats("bias") if "bias" in weights else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class Mlp(nn.Module):
    def __init__(self, first: Weights, second: Weights) -> None:
        super().__init__()
        self.first, self.activation, self.second = Linear(first), nn.GELU(), Linear(second)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.activation(self.first(x)))


class SwiGlu(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.gate, self.up, self.down = (Linear(weights / name) for name in ("gate", "up", "down"))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x), inplace=True).mul_(self.up(x)))


class Attention(nn.Module):
    """Causal with RoPE within each part, otherwise over the whole input."""

    def __init__(self, weights: Weights, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        output = "o" if "o.weight" in weights else "out"
        self.q, self.k, self.v, self.out = (Linear(weights / name) for name in ("q", "k", "v", output))
        self.q_rot, self.k_rot = nn.Identity(), nn.Identity()  # for a tap

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self.head_dim).transpose(0, 1)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, part: Part | None) -> Tensor:
        q, k, v = map(self._heads, (q, k, v))
        mask = None
        if part:
            span, cache = part
            q, mask = self.q_rot(span.rotate(q)), span.mask
            k, v = cache.extend(self.k_rot(span.rotate(k)), v)
        return attend(q, k, v, mask).transpose(0, 1).flatten(1)

    def forward(self, x: Tensor, parts: Sequence[Part]) -> Tensor:
        projected = self.q(x), self.k(x), self.v(x)
        if len(parts) <= 1:
            return self.out(self._mix(*projected, parts[0] if parts else None))
        lengths = [len(span.cos) for span, _ in parts]
        pieces = zip(*(rows.split(lengths) for rows in projected), parts, strict=True)
        return self.out(torch.cat([self._mix(*piece) for piece in pieces]))


class Block(nn.Module):
    def __init__(self, weights: Weights, stack: Stack) -> None:
        super().__init__()
        self.norm_attn, self.norm_ffn = Norm(weights / "norm_attn", stack.eps), Norm(weights / "norm_ffn", stack.eps)
        self.attn = Attention(weights / "attn", stack.head_dim)
        ffn = weights / "ffn"
        self.ffn = SwiGlu(ffn) if "gate.weight" in ffn else Mlp(ffn / "fc1", ffn / "fc2")
        if "ada.linear_1.weight" in weights:
            self.ada = Mlp(weights / "ada.linear_1", weights / "ada.linear_2")

    def forward(self, x: Tensor, parts: Sequence[Part] = (), scale: Tensor | None = None) -> Tensor:
        x = x + self.attn(self.norm_attn(x), parts)
        return x + self.ffn(self.norm_ffn(x) if scale is None else self.norm_ffn(x) * scale)


class Stem(nn.Module):
    """Two convolutions of three taps, the second at stride 2."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Linear(weights / str(n)) for n in (0, 1))
        self.activations = nn.ModuleList(nn.GELU() for _ in self.convs)

    def forward(self, x: Tensor, context: dict[int, Tensor] | None = None) -> Tensor:
        """With a `context` it is causal, and keeps there the frames that the next call needs."""
        for stride, (conv, activation) in enumerate(zip(self.convs, self.activations, strict=True), 1):
            if context is None:
                x = F.pad(x, (0, 0, 1, 1))
            else:
                x = torch.cat([context.get(stride, x.new_zeros(3 - stride, x.shape[1])), x])
                context[stride] = x[stride - 3 :].clone()
            x = activation(conv(x.unfold(0, 3, stride).flatten(1)))
        return x
