"""voxgate's own runtime as the port. One worker serves every job, since it takes seconds to start."""

import atexit
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from voxgate.engines.engine import CAP_SET_ASIDE, DECODED_TOKENS, Candidate, Engine, Job
from voxgate.engines.worker import Worker, WorkerFailed
from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.model.gates import ENCODED, HIDDEN, PROJECTED, PROMPT, Axis, Gate, Side


def _blocks_up_to(gate: Gate) -> int | None:
    """How many of its side's blocks must run for this gate. None is all."""
    if gate.block is not None:
        return gate.block + 1
    return None if gate.name in (ENCODED, PROJECTED, HIDDEN) else 0


def _extent(job: Job) -> dict[str, Any]:
    """How far the runtime must go for the wanted gates."""
    last = job.gates[-1]
    if last.axis in (Axis.STEP, Axis.SYMBOL) and last.name != PROMPT:
        return {}
    only: dict[str, Any] = {"gates": [gate.name for gate in job.gates], "steps": []}
    if all(gate.side is Side.ENCODER for gate in job.gates):
        return only | {"decodes": False, "encoder_blocks": _blocks_up_to(last)}
    if job.hp.family.streams:  # each position is fed the token before it, which takes the whole model
        return only
    return only | {"decoder_blocks": _blocks_up_to(last) if last.side is Side.DECODER else 0, "max_tokens": 1}


class BundledRuntime(Engine):
    def __init__(self) -> None:
        self._child: Worker | None = None
        self._one_job = threading.RLock()

    def prepare(self) -> Worker:
        """Start the child, if it is not running."""
        with self._one_job:
            if not self._child or self._child.process.poll() is not None:
                self._child = Worker(f"{__name__}_worker")
                atexit.register(self._child.stop)
            return self._child

    def run(self, job: Job, folder: Path) -> Candidate:
        assert job.gguf
        cap, notes, extent = job.request.max_tokens, [], _extent(job)
        if job.hp.family.streams and cap:
            notes.append(CAP_SET_ASIDE)
        cap = None if job.hp.family.streams else extent.pop("max_tokens", cap or DECODED_TOKENS)
        request = replace(job.request, max_tokens=cap)
        job.samples.tofile(samples := folder / ".samples")
        paths = {"gguf": job.gguf, "samples": samples, "folder": folder}
        orders: dict[str, Any] = {name: str(path.absolute()) for name, path in paths.items()}
        orders["mmproj"] = job.mmproj and str(job.mmproj.absolute())
        orders["gates"] = job.names_to_dump
        with self._one_job:
            try:
                self.prepare().run({**orders, "request": asdict(request), "steps": list(job.steps), **extent})
            except WorkerFailed as failure:
                raise VoxgateError(
                    f"The runtime stopped. {failure.in_full}" if failure.crashed else str(failure)
                ) from None
        return Candidate(Dump(folder), request, arithmetic_origin="the runtime's own", notes=tuple(notes))


RUNTIME = BundledRuntime()
