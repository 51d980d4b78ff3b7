"""How each stored type unpacks: a block's weights in order, sixteen at a time.

Each is written once against `Block`. `simd` turns it into machine code, and `TorchBlocks` runs it on any device.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch

from voxgate.files.ggml import TensorType

LANES = 16
Lanes = Any  # a few numbers of each block, with arithmetic, `.float()`, and `[:, j, None]` for one of them


class Block(Protocol):
    def unsigned(self, offset: int, count: int = LANES) -> Lanes: ...
    def signed(self, offset: int) -> Lanes: ...
    def bits(self, offset: int) -> Lanes: ...
    def half(self, offset: int) -> Lanes: ...


def _q8_0(block: Block) -> Iterator[Lanes]:
    scale = block.half(0)
    for offset in (2, 18):
        yield block.signed(offset).float() * scale


def _q4_or_q5(block: Block, fifth_bit: bool, minimum: bool) -> Iterator[Lanes]:
    scale, at = block.half(0), 4 if minimum else 2
    offset = block.half(2) if minimum else scale * (-16 if fifth_bit else -8)
    packed = block.unsigned(at + 4 * fifth_bit)
    for half, levels in enumerate((packed & 15, packed >> 4)):
        if fifth_bit:
            levels = levels | block.bits(at + 2 * half) << 4
        yield levels.float() * scale + offset


def _q4_or_q5_k(block: Block, fifth_bit: bool) -> Iterator[Lanes]:
    # Eight groups of 32 weights, whose six-bit scales and minimums are packed into twelve bytes.
    first, second, rest = (block.unsigned(offset, 4) for offset in (4, 8, 12))
    scales = [six.float() * block.half(0) for six in (first & 63, rest & 15 | first >> 6 << 4)]
    minimums = [six.float() * block.half(2) for six in (second & 63, rest >> 4 | second >> 6 << 4)]
    for group in range(8):
        scale, minimum = (values[group // 4][:, group % 4, None] for values in (scales, minimums))
        for lane in (0, 16):
            packed = block.unsigned(16 + 32 * fifth_bit + group // 2 * 32 + lane)
            levels = packed >> 4 if group % 2 else packed & 15
            if fifth_bit:
                levels = levels | (block.unsigned(16 + lane) >> group & 1) << 4
            yield levels.float() * scale - minimum


def _q6_k(block: Block) -> Iterator[Lanes]:
    scales = block.signed(192).float() * block.half(208)
    for group in range(16):
        half, quarter, lane = group // 8, group // 2 % 4, group % 2 * 16
        low = block.unsigned(64 * half + quarter % 2 * 32 + lane) >> quarter // 2 * 4 & 15
        high = block.unsigned(128 + 32 * half + lane) >> 2 * quarter & 3
        yield ((low | high << 4) - 32).float() * scales[:, group, None]


UNPACK: dict[str, Callable[[Block], Iterator[Lanes]]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_q4_or_q5, fifth_bit=False, minimum=False),
    "Q4_1": partial(_q4_or_q5, fifth_bit=False, minimum=True),
    "Q5_0": partial(_q4_or_q5, fifth_bit=True, minimum=False),
    "Q5_1": partial(_q4_or_q5, fifth_bit=True, minimum=True),
    "Q4_K": partial(_q4_or_q5_k, fifth_bit=False),
    "Q5_K": partial(_q4_or_q5_k, fifth_bit=True),
    "Q6_K": _q6_k,
}


class TorchBlocks:
    """Many blocks at once, as the rows of a byte tensor."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data

    def unsigned(self, offset: int, count: int = LANES) -> torch.Tensor:
        return self.data[:, offset : offset + count].short()

    def signed(self, offset: int) -> torch.Tensor:
        return self.data[:, offset : offset + LANES].view(torch.int8)

    def bits(self, offset: int) -> torch.Tensor:
        return (self.unsigned(offset, 2)[..., None] >> torch.arange(8, device=self.data.device) & 1).flatten(1)

    def half(self, offset: int) -> torch.Tensor:
        return self.data[:, offset : offset + 2].view(torch.float16).float()


def widen_with_torch(packed: torch.Tensor, kind: TensorType) -> torch.Tensor:
    """[rows, row bytes] to float32 [rows, columns]."""
    if not kind.quantised:
        return packed.view({"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind.name]).float()
    blocks = TorchBlocks(packed.reshape(-1, kind.block_bytes))
    return torch.cat(list(UNPACK[kind.name](blocks)), dim=1).view(len(packed), -1)
