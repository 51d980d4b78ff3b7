"""The reference's gates for a clip, cached by content."""

from collections.abc import Iterator, Sequence
from functools import cache as remembered
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from voxgate.files.dumps import REFERENCE, Dump, DumpWriter
from voxgate.model.gates import MEL
from voxgate.parity.reference.model import AUDIO, IDS, SAMPLES, STEM, Case, Reference
from voxgate.parity.reference.stage import Loaded, Stage
from voxgate.support import cache
from voxgate.support.terminal import progress

_LIBRARIES = ("torch", "transformers", "mistral-common", "numpy", "safetensors", "transcribe-cpp")


@remembered
def environment_digest() -> str:
    return cache.digest(cache.digest_code(Path(__file__).parent), [version(name) for name in _LIBRARIES])


def run_stages(
    reference: Reference, stages: Sequence[Stage], values: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    with progress("Reference", len(stages), "stages") as advance:
        for stage in stages:
            inputs = [values[name] if name == IDS else values.pop(name) for name in stage.inputs]
            values[stage.gate] = Loaded(stage, reference.weights).run(inputs)
            advance(1)
            yield stage.gate, values[stage.gate]


class Trace:
    """The reference's own pass, with nothing from a candidate but the ids that it is fed."""

    def __init__(self, case: Case, checkpoint_digest: str) -> None:
        self.case, self.reference = case, case.reference
        storage, heard = self.reference.weights.storage, xxhash.xxh3_128_hexdigest(case.padded.cpu().numpy().data)
        self._key = cache.digest(
            environment_digest(), checkpoint_digest, storage and storage.key, self.reference.device, heard
        )
        self.reused = True
        self._dumps = [self._cached(self._key, self.reference.encoder_stages(case), {SAMPLES: case.padded})]

    def _cached(self, key: str, stages: Sequence[Stage], values: dict[str, Tensor]) -> Dump:
        def build(folder: Path) -> None:
            self.reused = False
            with DumpWriter(folder, REFERENCE) as writer:
                for gate, rows in run_stages(self.reference, stages, values):
                    if gate != STEM:
                        writer.append(gate, rows.cpu().numpy())

        return Dump(cache.entry("reference", key, build))

    def decode(self, ids: list[int], steps: Sequence[int]) -> None:
        """Add the decoder's gates when it is fed `ids`, and the logits of these steps."""
        head = self.reference.head_stage([len(self.case.prompt) - 1 + step for step in steps])
        stages = self.reference.decoder_stages(self.case, len(ids)) + [head] * bool(steps)
        values = {IDS: torch.tensor(ids, device=self.reference.device), AUDIO: self[AUDIO]}
        self._dumps.append(self._cached(cache.digest(self._key, self.case.prompt, ids, list(steps)), stages, values))

    def __getitem__(self, gate: str) -> Tensor:
        rows = next(dump for dump in self._dumps if gate in dump).read(gate)
        return torch.from_numpy(np.ascontiguousarray(rows.T) if gate == MEL else rows).to(self.reference.device)
