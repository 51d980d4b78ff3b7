"""The one loop over stages. Measuring, replaying, searching and the reference's own pass all go through it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay.loaded import Loaded, loaded
from voxgate.parity.replay.patch import Patch
from voxgate.support.terminal import progress

Variation = Callable[[Case, Stage], list[Patch]]  # one way to run the stages: with some rounding, or some faults


def unchanged(case: Case, stage: Stage) -> list[Patch]:
    return []


def plan(stages: Sequence[Stage], wanted: Collection[str], known: Collection[str]) -> list[Stage]:
    """The stages that lead from the known values to the wanted ones."""
    needed, chosen = set(wanted), []
    for stage in reversed(stages):
        if stage.gate in needed:
            chosen.append(stage)
            needed.update(name for name in stage.inputs if name not in known)
    return chosen[::-1]


class Executor:
    """Carries several variations through the stages side by side, so that each stage's weights are widened once."""

    def __init__(
        self,
        case: Case,
        given: Mapping[str, Tensor],
        variations: Sequence[Variation] = (unchanged,),
        load: Callable[[Stage], Loaded] | None = None,  # in place of the reference's own way
    ) -> None:
        self.case, self.variations, self._load = case, variations, load or partial(loaded, case.reference)
        self.values: dict[str, list[Tensor]] = {}  # by gate, one for each variation
        for name, rows in given.items():
            self.give(name, rows)

    def give(self, name: str, rows: Tensor) -> None:
        self.values[name] = [rows] * len(self.variations)

    def _output(self, loaded: Loaded, variation: Variation, inputs: list[Tensor], rows: slice | None) -> Tensor:
        output = loaded.run(inputs, variation(self.case, loaded.stage), rows)
        return output[rows].clone() if rows else output

    def _outputs(self, stage: Stage, rows: slice | None) -> list[Tensor]:
        loaded = self._load(stage)
        computed: dict[object, Tensor] = {}  # variations that have not parted yet share their work
        outputs = []
        for n, variation in enumerate(self.variations):
            inputs = [self.values[name][n] for name in stage.inputs]
            effective = variation if variation(self.case, stage) else unchanged
            if (key := (effective, *map(id, inputs))) not in computed:
                computed[key] = self._output(loaded, effective, inputs, rows)
            outputs.append(computed[key])
        return outputs

    def run(self, label: str, stages: Sequence[Stage], rows: slice | None = None, bar: bool = True) -> Iterator[Stage]:
        """Yield each stage once its value is there. Of the last one, only `rows` are kept."""
        last_reader = {name: stage for stage in stages for name in stage.inputs}
        with progress(label, len(stages), "stages", bar) as advance:
            for stage in stages:
                self.values[stage.gate] = self._outputs(stage, rows if stage is stages[-1] else None)
                yield stage
                for name in stage.inputs:
                    if last_reader[name] is stage:
                        del self.values[name]
                advance(1)

    def result(self, stages: Sequence[Stage], rows: slice | None = None) -> list[Tensor]:
        """The last stage's value in each variation."""
        *_, last = self.run("Running the reference", stages, rows, bar=False)
        return self.values[last.gate]
