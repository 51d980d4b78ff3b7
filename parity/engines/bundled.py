"""voxgate's own runtime as the port."""

import gc
from dataclasses import replace
from pathlib import Path

from voxgate import runtime
from voxgate.files.dumps import Dump
from voxgate.parity.engines.engine import DECODED_TOKENS, Candidate, Job


class BundledRuntime:
    def run(self, job: Job, folder: Path) -> Candidate:
        assert job.gguf
        cap, notes = job.request.max_tokens, []
        if job.hp.family.streams and cap:
            notes.append("--max-tokens was set aside: a Realtime model is compared at every position.")
        request = replace(job.request, max_tokens=None if job.hp.family.streams else cap or DECODED_TOKENS)
        runtime.transcribe(
            runtime.load(job.gguf, request.device), job.samples, request, dump=folder, dump_steps=job.steps
        )
        gc.collect()  # unmap its weights before the reference reads its own
        return Candidate(Dump(folder), request, arithmetic_origin="the runtime's own", notes=tuple(notes))
