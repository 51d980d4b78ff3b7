"""Starts llama.cpp's child, and says what the judge must know of its dump."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import torch

from voxgate.engines.engine import CAP_SET_ASIDE, DECODED_TOKENS, Candidate, Job, Transcriber
from voxgate.engines.llama_cpp.builds import find_build
from voxgate.engines.llama_cpp.orders import Orders
from voxgate.engines.worker import WorkerFailed, run_once
from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.files.layouts.llama_cpp import LlamaCppLayout
from voxgate.model.arithmetic import Arithmetic, ggml_preset
from voxgate.model.hparams import SAMPLE_RATE
from voxgate.request import Request
from voxgate.support import cache


class LlamaCpp(Transcriber):
    layout = LlamaCppLayout.name

    def __init__(self, folder: Path | None, flash_attention: bool) -> None:
        self._build, self._flash_attention = find_build(folder), flash_attention
        self._folder = self._build.library.parent

    @cached_property
    def identity(self) -> str:
        folders = {self._folder, self._build.ggml, self._build.backends}
        found = (
            path for name in ("mtmd", "llama", "ggml") for folder in folders for path in folder.glob(f"lib{name}*")
        )
        return cache.digest(cache.digest_files(sorted({path.resolve() for path in found})), self._flash_attention)

    def _run_child(self, job: Job, folder: Path, gates: list[str], most_tokens: int) -> Request:
        """Returns the request as it was run."""
        streams = job.hp.family.streams  # it has no other way to run Realtime
        request = replace(
            job.request, stream=streams, max_tokens=None if streams else job.request.max_tokens or most_tokens
        )
        job.samples.tofile(samples := folder / ".samples")
        orders = Orders(
            llama_lib=str(self._folder),
            gguf=str(job.gguf),
            mmproj=str(job.mmproj),
            samples=str(samples),
            folder=str(folder),
            request=request,
            steps=list(job.steps),
            gates=gates,
            threads=torch.get_num_threads(),
            flash_attention=self._flash_attention,
        )
        try:
            run_once(f"{__package__}.worker", asdict(orders), {"GGML_NO_BACKTRACE": "1"})
        except WorkerFailed as failure:
            raise VoxgateError(f"The llama.cpp in {self._folder} could not run {job.gguf}. {failure.in_full}") from None
        return request

    def run(self, job: Job, folder: Path) -> Candidate:
        request = self._run_child(job, folder, job.names_to_dump, DECODED_TOKENS)
        notes = [f"llama.cpp ran from {self._folder}, with flash attention {'on' if self._flash_attention else 'off'}."]
        if job.hp.family.streams and job.request.max_tokens:
            notes.append(CAP_SET_ASIDE)
        arithmetic = Arithmetic.parse(ggml_preset())
        return Candidate(Dump(folder), request, arithmetic, "llama.cpp's own", tuple(notes))

    def transcribe(self, job: Job, folder: Path) -> str:
        self._run_child(job, folder, [], job.request.token_budget(len(job.samples) / SAMPLE_RATE))
        return Dump(folder).text()
