"""The reference's own pass over a clip: computed as far as it is asked for, and cached stage by stage."""

from collections.abc import Sequence
from functools import cache as remembered
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from voxgate.model.gates import Side
from voxgate.parity.reference import IDS, SAMPLES, Case, Stage
from voxgate.parity.replay.executor import Executor, plan
from voxgate.support import cache
from voxgate.support.terminal import progress

_LIBRARIES = ("torch", "transformers", "mistral-common", "numpy", "transcribe-cpp")
_CODE = ("reference", "replay", "measure", "family_rules.py", "policy.py", "result.py")  # that cached results come from
_ROWS = "rows.npy"


@remembered
def environment_digest() -> str:
    parity = Path(__file__).parents[1]
    code = cache.digest_code(*(parity / name for name in _CODE))
    return cache.digest(code, [version(name) for name in _LIBRARIES])


def digest_rows(rows: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(rows.cpu().contiguous().numpy().data)


class Trace:
    """It takes nothing from a candidate but the ids that it is fed."""

    def __init__(self, case: Case) -> None:
        self.case, self._device = case, case.reference.device
        self.reused = True  # so far
        self._stages = self._before_head = [stage.by_itself for stage in case.stages]
        self._given = {SAMPLES: case.padded}
        self._steps: Sequence[int] = ()
        self._keys: dict[str, str] = {}
        self._folders: dict[str, Path] = {}

    def decode(self, tokens: list[int], steps: Sequence[int]) -> None:
        """Feed the decoder these tokens after the prompt, and have the logits be those of these steps."""
        self._given[IDS] = torch.tensor(self.case.prompt + tokens, device=self._device)
        self._stages, self._steps = [*self._before_head, self.case.head(steps)], steps
        for stage in self._stages:
            if stage.side is Side.DECODER:
                self._keys.pop(stage.gate, None)
                self._folders.pop(stage.gate, None)

    def key(self, gate: str) -> str:
        """A digest of all that the gate's value depends on: the stage's weights and settings, and its inputs."""
        if gate in self._given:
            return digest_rows(self._given[gate])
        for stage in plan(self._stages, {gate} - self._keys.keys(), self._keys):
            inputs = [self.key(name) for name in stage.inputs]
            asked = (self.case.delay, len(self.case.prompt), list(self._steps)) if stage.table else self.case.delay
            own = self.case.reference.digest(stage), asked if stage.side is Side.DECODER else None
            self._keys[stage.gate] = cache.digest(environment_digest(), stage.gate, own, inputs)
        return self._keys[gate]

    def _compute(self, stage: Stage, folder: Path) -> None:
        self.reused = False
        (rows,) = Executor(self.case, {name: self[name] for name in stage.inputs}).result([stage])
        np.save(folder / _ROWS, rows.cpu().contiguous().numpy())

    def __getitem__(self, gate: str) -> Tensor:
        if gate in self._given:
            return self._given[gate]
        stages = plan(self._stages, {gate} - self._folders.keys(), self._folders)
        with progress("Reference", len(stages), "stages", bar=False) as advance:
            for stage in stages:
                self._folders[stage.gate] = cache.entry("stages", self.key(stage.gate), partial(self._compute, stage))
                advance(1)
        return torch.from_numpy(np.load(self._folders[gate] / _ROWS)).to(self._device)
