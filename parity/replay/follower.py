"""Carry some variations along a port's gates, but only when one of them is asked for."""

from collections.abc import Sequence
from itertools import takewhile

from torch import Tensor

from voxgate.parity.reference.model import ALL_LOGITS, IDS, SAMPLES
from voxgate.parity.reference.stage import Stage
from voxgate.parity.replay.executor import Executor, Variation, plan
from voxgate.parity.replay.replayer import Scene


class Follower:
    """It goes on from where it last stood, or from a later gate that the port dumped whole."""

    def __init__(self, variations: Sequence[Variation]) -> None:
        self._variations = variations
        self._held: dict[str, list[Tensor]] = {}  # as computed, before the port's rows replace them

    def outputs(self, scene: Scene, stage: Stage) -> list[Tensor]:
        """In each variation, what the stage makes of the port's input to it."""
        if stage.gate in self._held:
            return self._held[stage.gate]
        whole = {name for name, anchor in scene.anchors.items() if anchor.whole}
        known = {SAMPLES, IDS, *whole, *self._held}
        stages = [*plan(scene.case.stages, set(stage.inputs) - known, known), stage]
        executor = Executor(scene.case, {}, self._variations)
        for name in {name for step in stages for name in step.inputs} & known:
            if name in self._held:
                executor.values[name] = self._held[name]
                scene.anchor(executor, name)
            else:
                executor.give(name, scene.given(name))
        for done in executor.run("Recomputing", stages, bar=False):
            if done.gate != ALL_LOGITS:  # which stands for any steps
                self._hold(scene, done.gate, executor.values[done.gate])
            if done is not stage:
                scene.anchor(executor, done.gate)
        return executor.values[stage.gate]

    def _hold(self, scene: Scene, gate: str, values: list[Tensor]) -> None:
        """And let go of what no later stage reads."""
        later = takewhile(lambda stage: stage.gate != gate, reversed(scene.case.stages))
        needed = {name for stage in later for name in stage.inputs}
        self._held = {name: held for name, held in self._held.items() if name in needed} | {gate: values}

    def values(self, scene: Scene, name: str) -> list[Tensor]:
        """What the next stage reads: the port's rows where it dumped them."""
        if name in scene.anchors and scene.anchors[name].whole:
            return [scene.given(name)] * len(self._variations)
        return [scene.anchored(name, rows) for rows in self.outputs(scene, scene.whole(name).stage)]
