"""transcribe.cpp as the port. All of that engine's quirks live here."""

import math
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from voxgate.engines.engine import DECODED_TOKENS, Candidate, Job, Transcriber
from voxgate.engines.worker import WorkerFailed, run_once
from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.files.layouts.transcribe_cpp import TranscribeCppLayout
from voxgate.model.arithmetic import Arithmetic, ggml_preset
from voxgate.model.gates import PROJECTED, STREAM_LOGITS, TEXT
from voxgate.model.hparams import CHUNK_SAMPLES, DELAYS, LEFT_PAD_TOKENS, RIGHT_PAD_TOKENS, TOKEN_MS, TOKEN_SAMPLES
from voxgate.request import Request

_SIDECAR_KEYS = {"name", "stage", "shape", "dtype", "layout", "min", "max", "mean", "source"}
_SMALL_WIDTH = 1024  # of a decoder that follows a whole stream's text, token by token, in seconds
_RESERVED_TOKENS, _SPARE_TOKENS = 448, 64  # it refuses a context with less room than the first
_OFFLINE_DELAY_MS = 2400  # whatever the file says


class _EngineDump(Dump):
    def __init__(self, folder: Path, width: int) -> None:
        super().__init__(folder)
        self._width = width

    def read(self, gate: str) -> np.ndarray:
        array = super().read(gate)
        # When it streams, it lists this shape backwards, though the data is in order.
        backwards = gate == PROJECTED and STREAM_LOGITS in self and array.shape[:-1] == (self._width,)
        return array.reshape(-1, self._width) if backwards else array


def wrote(dump: Dump) -> bool:
    """Any C++ port might call itself `cpp`, so every sidecar must have all of this engine's keys."""
    sidecars = [sidecar for name in dump.names - {TEXT} if (sidecar := dump.sidecar(name))]
    own = [sidecar.keys() == _SIDECAR_KEYS and sidecar["source"] == {"kind": "cpp"} for sidecar in sidecars]
    return bool(own) and all(own)


def _delay_ms(folder: Path, job: Job) -> int | None:
    """The delay that the dump's length shows."""
    if not (raw := folder / f"{PROJECTED}.f32").exists():
        return None
    unpadded = LEFT_PAD_TOKENS + math.ceil(len(job.samples) / TOKEN_SAMPLES) + RIGHT_PAD_TOKENS
    delay = raw.stat().st_size // (4 * job.hp.decoder.width) - unpadded
    return delay * TOKEN_MS if delay in DELAYS else None


def adapt(folder: Path, job: Job, preset: str = "ggml") -> Candidate:
    """A folder that the engine dumped."""
    request, streams, notes = job.request, job.hp.family.streams, []
    if streams and request.delay_ms is None:
        request = replace(request, delay_ms=_delay_ms(folder, job))
    if request.delay(job.hp) != job.request.delay(job.hp):
        notes.append(f"The engine chose a delay of {request.delay_ms} ms, and was judged at that.")
    return Candidate(
        _EngineDump(folder, job.hp.decoder.width),
        request,
        Arithmetic.parse(preset),
        "transcribe.cpp's own",
        tuple(notes),
        logits_chose_tokens=request.stream or not streams,
        text_tokens=request.max_tokens
        or (None if streams and job.hp.decoder.width <= _SMALL_WIDTH else DECODED_TOKENS),
    )


def _run_options(request: Request) -> dict[str, object]:
    if request.prompt is not None:
        return {"task": "instruct", "prompt": request.prompt}
    if request.instruction is not None:
        return {"task": "translate", "target_language": request.target_language or "en"}
    return {"language": request.language, "spec_k_drafts": 0}  # drafts would round differently from the dumped pass


def _context(job: Job) -> int:
    """The engine answers a prompt until its context is full, which takes hours if no EOS comes. 0 is the file's."""
    if job.request.prompt is None:
        return 0
    audio_tokens = math.ceil(len(job.samples) / CHUNK_SAMPLES) * CHUNK_SAMPLES // TOKEN_SAMPLES
    answer = max(job.request.max_tokens or 0, _RESERVED_TOKENS)
    return min(audio_tokens + len(job.request.prompt.encode()) + answer + _SPARE_TOKENS, job.hp.decoder.positions)


def _run_child(job: Job, folder: Path, environment: dict[str, str]) -> None:
    request = job.request
    if job.hp.family.streams and not request.stream and request.delay_ms not in (None, _OFFLINE_DELAY_MS):
        raise VoxgateError(
            f"Offline, transcribe.cpp always uses a delay of {_OFFLINE_DELAY_MS} ms. Add --stream for another."
        )
    job.samples.tofile(folder / ".samples")
    orders = {
        "gguf": str(job.gguf),
        "folder": str(folder),
        "samples": str(folder / ".samples"),
        "threads": torch.get_num_threads(),
        "feed": request.feed_samples if request.stream else None,
        "delay": request.delay(job.hp),
        "context": _context(job),
        "run": _run_options(request),
    }
    try:
        run_once(f"{__name__}_worker", orders, environment)
    except WorkerFailed as failure:
        reason = failure.in_full if failure.crashed else failure
        raise VoxgateError(f"transcribe.cpp could not run {job.gguf}: {reason}") from None


class TranscribeCpp(Transcriber):
    layout = TranscribeCppLayout.name

    @property
    def identity(self) -> str:
        return f"transcribe.cpp {version('transcribe-cpp')}"

    def run(self, job: Job, folder: Path) -> Candidate:
        _run_child(job, folder, {"TRANSCRIBE_DUMP_DIR": str(folder), "TRANSCRIBE_NO_REPETITION_GUARD": "1"})
        return adapt(folder, job, ggml_preset())

    def transcribe(self, job: Job, folder: Path) -> str:
        _run_child(job, folder, {})
        return Dump(folder).text()
