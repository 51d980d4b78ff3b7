"""The adapter for transcribe.cpp. All of that engine's quirks live here."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.model.gates import STREAM_LOGITS
from voxgate.model.hparams import DELAYS, LEFT_PAD_TOKENS, RIGHT_PAD_TOKENS, TOKEN_MS, TOKEN_SAMPLES, Hyperparameters
from voxgate.parity.judging.reader import Candidate
from voxgate.request import Request

WRITER = "cpp"  # `source.kind` in its sidecars
_OFFLINE_DELAY_MS = 2400  # whatever the file says


class _EngineDump(Dump):
    def __init__(self, folder: Path, width: int) -> None:
        super().__init__(folder)
        self._width = width

    def read(self, gate: str) -> np.ndarray:
        array = super().read(gate)
        # When it streams, it lists this shape backwards, though the data is in order.
        backwards = gate == "proj.out" and STREAM_LOGITS in self and array.shape[:-1] == (self._width,)
        return array.reshape(-1, self._width) if backwards else array


def adapt(folder: Path, hp: Hyperparameters, samples: np.ndarray, request: Request) -> Candidate:
    """A folder that the engine dumped, with the delay that its length shows."""
    dump = _EngineDump(folder, hp.decoder.width)
    if hp.family.streams and request.delay_ms is None and (raw := folder / "proj.out.f32").exists():
        unpadded = LEFT_PAD_TOKENS + math.ceil(len(samples) / TOKEN_SAMPLES) + RIGHT_PAD_TOKENS
        if (delay := raw.stat().st_size // (4 * hp.decoder.width) - unpadded) in DELAYS:
            request = replace(request, delay_ms=delay * TOKEN_MS)
    return Candidate(dump, request, "ggml", dumps_a_second_pass=hp.family.streams)


def _run_options(request: Request) -> dict[str, object]:
    if request.prompt is not None:
        return {"task": "instruct", "prompt": request.prompt}
    if request.instruction is not None:
        return {"task": "translate", "target_language": request.target_language or "en"}
    return {"language": request.language, "spec_k_drafts": 0}  # drafts would round differently from the dumped pass


def run(gguf: Path, hp: Hyperparameters, samples: np.ndarray, request: Request, folder: Path) -> Candidate:
    if hp.family.streams and not request.stream and request.delay_ms not in (None, _OFFLINE_DELAY_MS):
        raise VoxgateError(
            f"Offline, transcribe.cpp always uses a delay of {_OFFLINE_DELAY_MS} ms. Add --stream for another."
        )
    samples.tofile(folder / ".samples")
    job = {
        "gguf": str(gguf),
        "samples": str(folder / ".samples"),
        "threads": torch.get_num_threads(),
        "feed": request.feed_samples if request.stream else None,
        "delay": request.delay(hp),
        "run": _run_options(request),
    }
    done = subprocess.run(
        [sys.executable, "-P", "-m", "voxgate.parity.engines.transcribe_cpp_worker", json.dumps(job)],
        env=os.environ | {"TRANSCRIBE_DUMP_DIR": str(folder), "TRANSCRIBE_NO_REPETITION_GUARD": "1"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise VoxgateError(f"transcribe.cpp could not run {gguf}: {last}")
    return adapt(folder, hp, samples, request)
