"""A port that has already run, and left a dump folder."""

from dataclasses import replace
from pathlib import Path

from voxgate.engines import transcribe_cpp
from voxgate.engines.engine import Candidate, Engine, Job
from voxgate.files.dumps import Dump
from voxgate.model.gates import logits_gate, steps_of


class DumpFolder(Engine):
    knobs = ()
    reads_gguf = False

    def __init__(self, dump: Dump) -> None:
        dump.require_known_format()
        self.dump = dump

    def run(self, job: Job, folder: Path) -> Candidate:
        if job.hp.family.streams and any(
            logits_gate(step, stream=True) in self.dump for step in steps_of(self.dump.names)
        ):
            job = replace(job, request=replace(job.request, stream=True))
        if transcribe_cpp.wrote(self.dump):
            return transcribe_cpp.adapt(self.dump.folder, job)
        return Candidate(self.dump, job.request)
