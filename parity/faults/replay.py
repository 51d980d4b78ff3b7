"""Recompute a gate from the candidate's last gates before it, in many variations at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from voxgate.parity.reference.model import IDS, Case
from voxgate.parity.reference.stage import Loaded, Patch, Stage
from voxgate.support.terminal import progress

Variation = Callable[[Case, Stage], list[Patch]]


def combined(*variations: Variation) -> Variation:
    return lambda case, stage: [patch for variation in variations for patch in variation(case, stage)]


@dataclass(frozen=True)
class Segment:
    """The stages that lead to a gate, and the values that they start from."""

    origin: dict[str, Tensor]
    stages: tuple[Stage, ...] = ()

    @property
    def blocks(self) -> int:
        return sum(stage.stack is not None for stage in self.stages)

    def replay(self, case: Case, variations: Sequence[Variation], rows: slice) -> list[Tensor]:
        """Those rows of the gate under each variation. Stages are the outer loop, so each is widened once."""
        clean = dict(self.origin)
        diverged: list[dict[str, Tensor]] = [{} for _ in variations]
        with progress("Replaying faults", len(self.stages), "stages", bar=False) as advance:
            for stage in self.stages:
                loaded, last = Loaded(stage, case.reference.weights), stage is self.stages[-1]
                inputs = [clean[name] if name == IDS else clean.pop(name) for name in stage.inputs]
                clean[stage.gate] = loaded.run(inputs)
                for variation, values in zip(variations, diverged, strict=True):
                    patches = variation(case, stage)
                    if patches or any(name in values for name in stage.inputs):
                        own = [values.pop(name, shared) for name, shared in zip(stage.inputs, inputs, strict=True)]
                        output = loaded.run(own, patches)
                        values[stage.gate] = output[rows].clone() if last else output
                advance(1)
        gate = self.stages[-1].gate
        return [values.get(gate, clean[gate][rows]) for values in diverged]
