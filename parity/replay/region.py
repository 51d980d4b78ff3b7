"""The rows of a gate that are compared, and the stages that lead to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from voxgate.model.gates import Gate
from voxgate.parity.reference import Case, Stage


def strided(stride: int, rows: Tensor) -> Tensor:
    """Every `stride`th row, counted back from the last, since faults of position show in late rows."""
    return rows[(len(rows) - 1) % stride :: stride]


def centred(logits: Tensor) -> Tensor:
    """Logits are compared without their mean, since a common shift changes no token and no probability."""
    return logits - logits.mean(-1, keepdim=True)


@dataclass(frozen=True)
class Region:
    """What is compared as one: some rows of a gate, or the logits of several steps as the rows of one tensor."""

    gates: tuple[Gate, ...]
    stage: Stage
    first: int = 0  # these two place the port's rows in the stage's output
    count: int = 0
    has_wrong_length: bool = True  # if so, all of the stage's output is compared
    is_whole: bool = True  # if not, the reference carries the other rows on to the later stages
    since: int = 0  # the span of audio tokens or positions that the rows stand for
    until: float = math.inf

    @classmethod
    def of_logits(cls, case: Case, gates: Sequence[Gate]) -> "Region":
        steps, prompt = [gate.step or 0 for gate in gates], len(case.prompt)
        since, until = prompt - 1 + min(steps), prompt + max(steps)
        return cls(tuple(gates), case.head(steps), 0, len(steps), has_wrong_length=False, since=since, until=until)

    @property
    def gate(self) -> Gate:
        return self.gates[0]

    @property
    def rows(self) -> slice:
        return slice(self.first, None if self.has_wrong_length else self.first + self.count)

    def centred(self, rows: Tensor) -> Tensor:
        return rows if self.gate.is_activation else centred(rows)

    def strided(self, stride: int) -> slice:
        """Of the stage's output, the rows that `strided` takes of the port's."""
        return slice(self.first + (self.count - 1) % stride, self.rows.stop, stride)


@dataclass(frozen=True)
class Segment:
    """The stages that lead to a region, and the values that they start from."""

    origin: tuple[str, ...]
    stages: tuple[Stage, ...]

    @property
    def names(self) -> frozenset[str]:
        return frozenset(stage.gate for stage in self.stages)

    @property
    def blocks(self) -> list[Stage]:
        """One stage for each block that it runs, whole or in part."""
        return list({stage.host: stage for stage in self.stages if stage.stack}.values())

    @property
    def whole_blocks(self) -> list[Stage]:
        return [block for block in self.blocks if not block.part]

    @property
    def hosts(self) -> frozenset[str]:
        return frozenset(stage.host for stage in self.stages)
