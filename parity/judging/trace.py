"""The reference's gates for a clip, cached by content."""

from collections.abc import Sequence
from functools import cache as remembered
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from voxgate.files.dumps import REFERENCE, Dump, DumpWriter
from voxgate.model.gates import HIDDEN, MEL, PROJECTED
from voxgate.parity import judging, reference
from voxgate.parity.judging.executor import Executor, plan
from voxgate.parity.reference.model import IDS, SAMPLES, WHISPER_STEM, Case
from voxgate.parity.reference.stage import Stage
from voxgate.support import cache

_LIBRARIES = ("torch", "transformers", "mistral-common", "numpy", "safetensors", "transcribe-cpp")


@remembered
def environment_digest() -> str:
    code = cache.digest_code(Path(reference.__file__).parent, Path(judging.__file__).parent)
    return cache.digest(code, [version(name) for name in _LIBRARIES])


class Trace:
    """The reference's own pass, with nothing from a candidate but the ids that it is fed."""

    def __init__(self, case: Case, checkpoint_digest: str) -> None:
        self.case, self._device = case, case.reference.device
        storage, heard = case.reference.loader.storage, xxhash.xxh3_128_hexdigest(case.padded.cpu().numpy().data)
        self._key = cache.digest(environment_digest(), checkpoint_digest, storage and storage.key, self._device, heard)
        self.reused = True
        self._dumps = [self._cached(self._key, plan(case.stages, [PROJECTED], ()), {SAMPLES: case.padded})]

    def _cached(self, key: str, stages: Sequence[Stage], given: dict[str, Tensor]) -> Dump:
        def build(folder: Path) -> None:
            self.reused = False
            executor = Executor(self.case, given)
            with DumpWriter(folder, REFERENCE) as writer:
                for stage in executor.run("Reference", stages):
                    if stage.gate != WHISPER_STEM:
                        writer.append(stage.gate, executor.values[stage.gate][0].cpu().numpy())

        return Dump(cache.entry("reference", key, build))

    def decode(self, tokens: list[int], steps: Sequence[int]) -> None:
        """Add the decoder's gates when it is fed these tokens after the prompt, and the logits of these steps."""
        case = self.case
        stages = plan(case.stages, [HIDDEN], [PROJECTED]) + [case.head(steps)] * bool(steps)
        given = {IDS: torch.tensor(case.prompt + tokens, device=self._device), PROJECTED: self[PROJECTED]}
        self._dumps.append(self._cached(cache.digest(self._key, case.prompt, tokens, list(steps)), stages, given))

    def __getitem__(self, gate: str) -> Tensor:
        rows = next(dump for dump in self._dumps if gate in dump).read(gate)
        return torch.from_numpy(np.ascontiguousarray(rows.T) if gate == MEL else rows).to(self._device)
