"""A port that has already run, and left a dump folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from voxgate.files.dumps import Dump
from voxgate.model.gates import logits_gate, step_of
from voxgate.parity.engines import transcribe_cpp
from voxgate.parity.engines.engine import Candidate, Job


@dataclass(frozen=True)
class DumpFolder:
    dump: Dump

    def __post_init__(self) -> None:
        self.dump.require_known_format()

    @property
    def steps(self) -> set[int]:
        """Those whose logits it holds."""
        return {step for name in self.dump.names if (step := step_of(name)) is not None}

    def run(self, job: Job, folder: Path) -> Candidate:
        if job.hp.family.streams and any(logits_gate(step, stream=True) in self.dump for step in self.steps):
            job = replace(job, request=replace(job.request, stream=True))
        if transcribe_cpp.wrote(self.dump):
            return transcribe_cpp.adapt(self.dump.folder, job)
        return Candidate(self.dump, job.request)
