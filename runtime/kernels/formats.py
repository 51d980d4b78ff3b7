"""How each stored type unpacks: a block's weights in order, sixteen at a time.

Each is written once against `Block`. `simd` turns it into machine code, and `TorchBlocks` runs it on any device.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from voxgate.files.ggml import TensorType

LANES = 16
_UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of the IQ4 types
Lanes = Any  # a few numbers of each block, with arithmetic, `.float()`, and `[:, j, None]` for one of them


class Block(Protocol):
    def unsigned(self, offset: int, count: int = LANES) -> Lanes: ...
    def signed(self, offset: int) -> Lanes: ...
    def bits(self, offset: int) -> Lanes: ...
    def half(self, offset: int) -> Lanes: ...
    def look_up(self, table: Sequence[int], indices: Lanes) -> Lanes: ...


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


def _two_bits(block: Block, at: int, group: int) -> Lanes:
    """Each run of 32 bytes holds 128 weights, the lowest two bits first."""
    return block.unsigned(at + group // 8 * 32 + group % 2 * 16) >> group // 2 % 4 * 2 & 3


def _q2_k(block: Block) -> Iterator[Lanes]:
    both = block.unsigned(0)
    scales, minimums = (both & 15).float() * block.half(80), (both >> 4).float() * block.half(82)
    for group in range(16):
        yield _two_bits(block, 16, group).float() * scales[:, group, None] - minimums[:, group, None]


def _q3_k(block: Block) -> Iterator[Lanes]:
    # Sixteen six-bit scales: their low halves in eight bytes, then their high bits in four.
    for quarter in range(4):
        low = block.unsigned(96 + quarter % 2 * 4, 4) >> quarter // 2 * 4 & 15
        high = block.unsigned(104, 4) >> 2 * quarter & 3
        scales = ((low | high << 4) - 32).float() * block.half(108)
        for group in range(4 * quarter, 4 * quarter + 4):
            third_bit = block.unsigned(group % 2 * 16) >> group // 2 & 1
            yield ((_two_bits(block, 32, group) | third_bit << 2) - 4).float() * scales[:, group % 4, None]


def _uneven_levels(block: Block, at: int, scale: Lanes) -> Iterator[Lanes]:
    packed = block.unsigned(at)
    for indices in (packed & 15, packed >> 4):
        yield block.look_up(_UNEVEN_LEVELS, indices) * scale


def _iq4_nl(block: Block) -> Iterator[Lanes]:
    return _uneven_levels(block, 2, block.half(0))


def _iq4_xs(block: Block) -> Iterator[Lanes]:
    for group in range(8):
        low = block.unsigned(4 + group // 2, 1) >> group % 2 * 4 & 15
        high = block.unsigned(2 + group // 4, 1) >> group % 4 * 2 & 3
        yield from _uneven_levels(block, 8 + 16 * group, ((low | high << 4) - 32).float() * block.half(0))


UNPACK: dict[str, Callable[[Block], Iterator[Lanes]]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_q4_or_q5, fifth_bit=False, minimum=False),
    "Q4_1": partial(_q4_or_q5, fifth_bit=False, minimum=True),
    "Q5_0": partial(_q4_or_q5, fifth_bit=True, minimum=False),
    "Q5_1": partial(_q4_or_q5, fifth_bit=True, minimum=True),
    "Q4_K": partial(_q4_or_q5_k, fifth_bit=False),
    "Q5_K": partial(_q4_or_q5_k, fifth_bit=True),
    "Q6_K": _q6_k,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}


def can_unpack(kind: TensorType) -> bool:
    """Any other type is left to ggml's own, slower code."""
    return kind.name in UNPACK or not kind.quantised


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

    def look_up(self, table: Sequence[int], indices: torch.Tensor) -> torch.Tensor:
        return torch.tensor(table, dtype=torch.float32, device=self.data.device)[indices.long()]


def widen_with_torch(packed: torch.Tensor, kind: TensorType) -> torch.Tensor:
    """[rows, row bytes] to float32 [rows, columns]."""
    if not kind.quantised:
        return packed.view({"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind.name]).float()
    blocks = TorchBlocks(packed.reshape(-1, kind.block_bytes))
    return torch.cat(list(UNPACK[kind.name](blocks)), dim=1).view(len(packed), -1)
