"""Rounds each place of a stage to its format."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.arithmetic import BY_WEIGHTS, F32, INT8_TENSOR, Format, Place, Rounding
from voxgate.model.gates import Side
from voxgate.model.hparams import FRAMES_PER_TOKEN
from voxgate.parity.reference import ALL_LOGITS, EMBEDDING, Case, Stage
from voxgate.parity.replay.ggml_imitation import INPUT_FORMATS, product_in_f16_lanes
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.rounding import Rounder, Scaling, Seed, dithered, rounder_for

_LAYERS = F.layer_norm, F.gelu, F.silu
_GROUP = 64  # weights that share a scale in MLX
_ELEMENTWISE = Tensor.add, Tensor.mul, Tensor.masked_scatter


@dataclass(frozen=True)
class Draw:
    """One imitation of one stage."""

    rounding: Rounding
    seed: Seed
    scaling: Scaling
    case: Case
    stage: Stage

    def _by_call(self, rounder: Rounder, x: Tensor) -> Tensor:
        """As a port that runs the prompt in one call, and then each token in another."""
        in_encoder = self.stage.side is Side.ENCODER
        if x.ndim < 2 or (in_encoder and not self.case.rules.token_for_each_audio_row):
            return rounder(x)
        per_token = FRAMES_PER_TOKEN if in_encoder and self.stage.stack else 1
        seams = list(range(per_token * len(self.case.prompt), x.shape[-2], per_token))
        return torch.cat([rounder(part) for part in x.tensor_split(seams, -2)], -2)

    def rounded(self, format: Format, x: Tensor) -> Tensor:
        """In float32 that is the last bit."""
        rounder = rounder_for(format, self.scaling)
        by_call = format == INT8_TENSOR and self.scaling.is_piecewise
        return dithered(self.seed, partial(self._by_call, rounder) if by_call else rounder, x)

    def _rounded_heads(self, format: Format, heads: Tensor) -> Tensor:
        """A row is all the heads of one position."""
        if self.scaling.is_piecewise or not format.is_scaled:
            return self.rounded(format, heads)
        rows = self.rounded(format, heads.transpose(1, 2).flatten(2))
        return rows.unflatten(2, (heads.shape[1], -1)).transpose(1, 2)

    def _result(self, result: Tensor) -> Tensor:
        is_rounded = self.rounding.results != F32 and result.dtype == torch.float32 and result.ndim
        return self.rounded(self.rounding.results, result) if is_rounded else result

    def _operand(self, format: Format, x: Tensor) -> Tensor:
        return self.rounded(self.rounding.storage if format == F32 else format, x)

    def _linear_operands(self, stored: str, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        format = INPUT_FORMATS[stored] if self.rounding.inputs == BY_WEIGHTS else self.rounding.inputs
        return self._operand(format, x), rounder_for(self.rounding.weights)(weight)

    def _convolution_operands(self, stored: str, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
        """A row of its input is one frame, and a row of its kernel is all that one output channel reads."""
        format = self.rounding.conv
        if format == BY_WEIGHTS:
            return self._operand(INPUT_FORMATS[stored], x.mT).mT, kernel
        # Every port holds the same kernel, so a float format moves it in just one way.
        rounder = partial(self.rounded, format) if format.is_scaled else rounder_for(format)
        return self._operand(format, x.mT).mT, rounder(kernel.flatten(1)).reshape(kernel.shape)

    def _multiply(self, stored: str, original: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        operands = self._linear_operands if original is F.linear else self._convolution_operands
        x, weight = operands(stored, x, rounder_for(self.rounding.storage)(weight))
        if self.rounding.sums_in_f16_lanes and stored == "F16":
            original = partial(product_in_f16_lanes, self.seed, original)
        return self._result(original(x, weight, *rest))

    def _attend(self, original: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
        keys, values = (self._rounded_heads(self.rounding.kv, part) for part in (k, v))
        return self._result(original(self.rounded(self.rounding.queries, q), keys, values, **kwargs))

    def _look_up(self, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A quantised row is a level times a scale, which is one result, plus its group's least weight."""
        rows, storage = original(*args, **kwargs), self.case.reference.loader.storage
        if not (storage and storage.is_quantised(EMBEDDING)):
            return self._result(rows)
        groups = rows.unflatten(1, (-1, math.gcd(rows.shape[1], _GROUP)))
        least = groups.amin(2, keepdim=True).expand_as(groups).flatten(1)
        return self._result(self._result(rows - least) + least)

    def _before_the_head(self, run: Rounder, hidden: Tensor) -> Tensor:
        """A port may give its head every position, and they then share one scale."""
        return run(self.rounded(INT8_TENSOR, hidden))

    def patch(self) -> Patch:
        def operate(original: Any, *args: Any, **kwargs: Any) -> Tensor:
            return self._result(original(*args, **kwargs))

        calls: dict[Any, Any] = {F.scaled_dot_product_attention: self._attend}
        if self.rounding.results != F32:
            calls |= dict.fromkeys((*_LAYERS, *_ELEMENTWISE), operate) | {F.embedding: self._look_up}
        if self.stage.gate == ALL_LOGITS and self.rounding.inputs == INT8_TENSOR:
            rest = replace(self, rounding=self.rounding.having(Place.INPUTS, F32))
            return replace(rest.patch(), around=self._before_the_head)
        return Patch(calls=calls, product=self._multiply)
