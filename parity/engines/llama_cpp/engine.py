"""Starts llama.cpp's child, and says what the judge must know of its dump."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.files.layouts.llama_cpp import LlamaCppLayout
from voxgate.model.gates import Graph
from voxgate.parity.arithmetic import Arithmetic, ggml_rounding
from voxgate.parity.engines.engine import DECODED_TOKENS, Candidate, Engine, Job
from voxgate.parity.engines.llama_cpp.builds import find_build
from voxgate.parity.engines.llama_cpp.orders import Orders

_LINES_SHOWN = 3


def _failure(done: subprocess.CompletedProcess[str]) -> str:
    """The child prints only errors, and the first is the cause."""
    lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
    shown = list(dict.fromkeys([*lines[: _LINES_SHOWN - 1], *lines[-1:]]))
    if done.returncode < 0:
        shown.insert(0, f"It was killed by signal {-done.returncode} ({signal.strsignal(-done.returncode)})")
    return " ".join(line.rstrip(".") + "." for line in shown)


class LlamaCpp(Engine):
    layout = LlamaCppLayout.name

    def __init__(self, folder: Path | None, flash_attention: bool) -> None:
        self._build, self._flash_attention = find_build(folder), flash_attention

    def run(self, job: Job, folder: Path) -> Candidate:
        streams = job.hp.family.streams
        cap = None if streams else job.request.max_tokens or DECODED_TOKENS
        request = replace(job.request, stream=streams, max_tokens=cap)  # it has no other way to run Realtime
        job.samples.tofile(samples := folder / ".samples")
        orders = Orders(
            llama_lib=str(self._build.library.parent),
            gguf=str(job.gguf),
            mmproj=str(job.mmproj),
            samples=str(samples),
            folder=str(folder),
            request=request,
            steps=list(job.steps),
            gates=[*Graph(job.hp).names, *(gate.name for gate in job.gates if gate.part)],
            threads=torch.get_num_threads(),
            flash_attention=self._flash_attention,
        )
        done = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.worker", json.dumps(asdict(orders))],
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise VoxgateError(f"The llama.cpp in {orders.llama_lib} could not run {job.gguf}. {_failure(done)}")
        notes = [
            f"llama.cpp ran from {orders.llama_lib}, with flash attention {'on' if orders.flash_attention else 'off'}."
        ]
        if streams and job.request.max_tokens:
            notes.append("--max-tokens was set aside: a Realtime model is compared at every position.")
        arithmetic = Arithmetic(ggml_rounding(), ggml_rounding())
        return Candidate(Dump(folder), request, arithmetic, "llama.cpp's own", tuple(notes))
