"""One step of the model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from voxgate.model.gates import Part, Side
from voxgate.model.hparams import Stack


@dataclass(frozen=True, eq=False)
class Stage:
    """The step from some gates to the next. Inputs and output are [time, width]."""

    gate: str
    inputs: tuple[str, ...]
    side: Side
    module: nn.Module  # on the meta device
    prefix: str  # of its weights' names
    call: Callable[..., Tensor]  # f(module's forward, *inputs): fits the shapes to what HF takes and gives
    kwargs: Callable[[int], Mapping[str, Any]] | None = None  # what HF passes a block for so many rows
    stack: Stack | None = None  # these two, if it is a transformer block
    block: int | None = None
    table: str | None = None  # the name of its weight, if that is read in slices
    part: Part | None = None  # these two, if its gate lies inside another stage
    within: str | None = None
    given: tuple[Part, ...] = ()  # the inner gates that are its last inputs

    @property
    def host(self) -> str:
        """The gate of the whole stage."""
        return self.within or self.gate

    @property
    def by_itself(self) -> "Stage":
        """The same, but computing its inner gates by itself."""
        return replace(self, inputs=self.inputs[:1], given=()) if self.given else self

    def opened(self, inner: Mapping[str, Part]) -> Iterator["Stage"]:
        """A stage for each of these gates inside it, and then itself. Each takes those before it as inputs."""
        stage = self
        for gate, part in inner.items():
            yield replace(stage, gate=gate, part=part, within=self.gate)
            stage = replace(stage, inputs=(*stage.inputs, gate), given=(*stage.given, part))
        yield stage

    @property
    def weights(self) -> list[str]:
        return [self.table] if self.table else [self.prefix + name for name, _ in self.module.named_parameters()]
