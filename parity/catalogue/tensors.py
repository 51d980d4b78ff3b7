"""The faults that are one wrong weight. Their forms are made for each tensor of a stage."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.arithmetic import BF16, F16, TF32
from voxgate.model.catalog import catalog
from voxgate.model.hparams import Hyperparameters
from voxgate.parity.reference import ALL_LOGITS, Case, Stage
from voxgate.parity.reference.weights import EMBEDDING, HEAD, pairs_to_halves, short_name
from voxgate.parity.replay import Form, KnownFault, Number, Patch
from voxgate.parity.replay.patches import Change, MakePatch

BIAS_DROPPED = KnownFault("enc-bias-dropped", "Add every bias: q, v, the attention output, the FFN and a LayerNorm.")
DROPPED = KnownFault("weight-dropped", "Load this tensor, and use it.")
SCALED = KnownFault("weight-scaled", "Use this tensor as it is stored, with no factor.")
TRANSPOSED = KnownFault("weight-transposed", "Read this tensor as [outputs, inputs], with the last axis fastest.")
HALVED = KnownFault("weight-16-bit", "Keep this tensor as it is stored.", right_in=(TF32, F16, BF16))
REORDERED = KnownFault("weight-heads-reordered", "Keep its heads in order, and q and k in the same RoPE order.")
OTHER_BLOCK = KnownFault(
    "weight-from-other-block", "Load each block's own tensors: the number is that of the one used."
)
SIBLING = KnownFault("weight-from-sibling", "Another tensor of the same shape is used in its place: check the names.")
OF_WEIGHTS = [BIAS_DROPPED, DROPPED, SCALED, TRANSPOSED, HALVED, REORDERED, OTHER_BLOCK, SIBLING]


@cache
def _file_names(hp: Hyperparameters) -> dict[str, str]:
    """By the reference's name."""
    named = {short_name(entry.hf): entry.name for entry in catalog(hp) if entry.hf}
    named.setdefault(HEAD, named[EMBEDDING])
    return {hf: re.sub(r"(?<=blocks\.)\d+", "{block}", name) for hf, name in named.items()}


def _prefix(stage: Stage, block: int) -> str:
    return re.sub(r"\d+", str(block), stage.prefix)


@dataclass(frozen=True)
class Weight:
    """One of a stage's tensors. Its forms apply to that tensor in every block of the stack."""

    hp: Hyperparameters
    stage: Stage
    key: str  # within the stage's module
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return _file_names(self.hp)[self.stage.table or self.stage.prefix + self.key]

    @property
    def _stages(self) -> str:
        return f"{self.stage.side}.block.*" if self.stage.stack else self.stage.host

    def _form(self, fault: KnownFault, make: MakePatch, value: float | None = None) -> Form:
        return Form(fault, make, value, stages=self._stages, weight=self.name)

    def _changed(self, change: Change) -> MakePatch:
        def on_slices(original: Any, x: Tensor, rows: Tensor, **kwargs: Any) -> Tensor:
            return original(x, change(rows), **kwargs)

        if self.stage.table:
            return lambda case, stage: Patch(calls={F.linear if stage.gate == ALL_LOGITS else F.embedding: on_slices})
        return lambda case, stage: Patch(weights=lambda tensors: {self.key: change(tensors[self.key])})

    @property
    def _is_gain(self) -> bool:
        return len(self.shape) == 1 and self.key.endswith("weight")

    @cached_property
    def scale(self) -> Number:
        def scaled(factor: float) -> MakePatch:
            return self._changed(lambda tensor: tensor * factor)

        dropped = BIAS_DROPPED if self.stage.stack and self.key.endswith("bias") else DROPPED
        return Number(SCALED, scaled, 1, named={0: dropped}, stages=self._stages, weight=self.name)

    @cached_property
    def dropped(self) -> Form:
        return self._form(DROPPED, self._changed(torch.ones_like)) if self._is_gain else self.scale.at(0)

    def misread(self, siblings: Sequence["Weight"]) -> Iterator[Form]:
        """In 16 bits, with its axes mixed up, or as a sibling."""
        for dtype in (torch.float16, torch.bfloat16):
            yield self._form(HALVED, self._changed(lambda tensor, dtype=dtype: tensor.to(dtype).float()))  # type: ignore[misc]
        if self.stage.table:
            return
        for change in _transpositions(self.shape):
            yield self._form(TRANSPOSED, self._changed(change))
        for other in siblings:
            if other.shape == self.shape and other.key != self.key:
                yield self._form(SIBLING, self._taken_from(other.key))

    def _taken_from(self, key: str) -> MakePatch:
        return lambda case, stage: Patch(weights=lambda tensors: {self.key: tensors[key].clone()})

    def from_other_blocks(self) -> Iterator[Form]:
        for source in range(self.stage.stack.layers if self.stage.stack else 0):
            if source != self.stage.block:
                yield self._form(OTHER_BLOCK, _borrowed(self.stage, source, [self.key]), source)

    @property
    def heads(self) -> int:
        """How many it has rows or columns for; 0 if it is no part of the attention."""
        if not (self.stage.stack and re.search(r"[qkv]_proj|(o|out)_proj.weight", self.key)):
            return 0
        return self.shape[self._axis] // self.stage.stack.head_dim

    @property
    def _axis(self) -> int:
        return 0 if re.search("[qkv]_proj", self.key) else 1

    def by_head(self, change: Change) -> Form:
        """`change` gets the tensor with its heads along the first axis."""
        axis = self._axis

        def changed(tensor: Tensor) -> Tensor:
            heads = tensor.movedim(axis, 0).unflatten(0, (self.heads, -1))
            return change(heads).flatten(0, 1).movedim(0, axis).contiguous()

        return self._form(REORDERED, self._changed(changed))

    def in_order(self, order: Sequence[int]) -> Form:
        return self.by_head(lambda heads: heads[list(order)])

    def reordered(self) -> Iterator[Form]:
        stack, heads = self.stage.stack, torch.arange(self.heads)
        if not (stack and self.heads):
            return
        interleaved = [
            heads.reshape(groups, -1).T.flatten() for groups in range(2, len(heads)) if not len(heads) % groups
        ]
        orders = [heads.flip(0), *interleaved, *(heads.roll(shift) for shift in range(1, len(heads)))]
        yield from map(self.in_order, dict.fromkeys(tuple(order.tolist()) for order in orders))
        if stack.rope_theta and re.search("[qk]_proj", self.key):
            to_halves = pairs_to_halves(torch.arange(stack.head_dim), stack.head_dim)
            for order in (to_halves, to_halves.argsort()):
                yield self.by_head(lambda heads, order=order: heads[:, order])  # type: ignore[misc]


def _transpositions(shape: tuple[int, ...]) -> Iterator[Callable[[Tensor], Tensor]]:
    """Any two axes exchanged in memory, either way round."""
    for one, other in {2: [(0, 1)], 3: [(0, 1), (1, 2), (0, 2)]}.get(len(shape), []):

        def written(tensor: Tensor, axes: tuple[int, int] = (one, other)) -> Tensor:
            return tensor.transpose(*axes).reshape(shape)

        def read(tensor: Tensor, axes: tuple[int, int] = (one, other)) -> Tensor:
            return tensor.reshape(tensor.transpose(*axes).shape).transpose(*axes).contiguous()

        yield from (written,) if shape[one] == shape[other] and len(shape) == 2 else (written, read)


def _borrowed(own: Stage, source: int, keys: Sequence[str]) -> MakePatch:
    """A neighbour's tensors stand for a count that is off by one, and so for each block's neighbour."""
    assert own.block is not None
    step = source - own.block

    def make(case: Case, stage: Stage) -> Patch:
        assert stage.stack and stage.block is not None
        block = (stage.block + step) % stage.stack.layers if abs(step) == 1 else source
        return Patch(weights=lambda _: {key: case.reference.loader.load(_prefix(stage, block) + key) for key in keys})

    return make


def weights_of(hp: Hyperparameters, stage: Stage) -> list[Weight]:
    shapes = {stage.table: ()} if stage.table else {key: tuple(t.shape) for key, t in stage.module.named_parameters()}
    return [Weight(hp, stage, key, shape) for key, shape in shapes.items()]


def whole_block_borrowed(hp: Hyperparameters, stage: Stage) -> Iterator[Form]:
    """From a neighbour, or from the first."""
    if not stage.stack or stage.block is None:
        return
    keys = [weight.key for weight in weights_of(hp, stage)]
    for source in sorted({0, stage.block - 1, stage.block + 1} & set(range(stage.stack.layers)) - {stage.block}):
        yield Form(OTHER_BLOCK, _borrowed(stage, source, keys), source, stages=f"{stage.side}.block.*")
