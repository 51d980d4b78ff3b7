"""Any program as the port: `--run`."""

import re
import shlex
import signal
from dataclasses import replace
from pathlib import Path

import soundfile

from voxgate.engines.engine import DECODED_TOKENS, Candidate, Engine, Job, Knob, PortFailed
from voxgate.engines.folder import DumpFolder
from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.files.layouts.llama_cpp import LlamaCppLayout
from voxgate.model.gates import LOGITS, Graph, inner_gates, steps_of
from voxgate.model.hparams import SAMPLE_RATE, TOKEN_MS
from voxgate.request import Request
from voxgate.support.children import Child

FIELDS = ("gguf", "mmproj", "model", "audio", "dump", "language", "delay_ms", "feed_samples", "max_tokens")
_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")
_LAST_LINES = 12


class Command(Engine):
    def __init__(self, line: str, timeout: float) -> None:
        try:
            self._words, self._timeout = shlex.split(line), timeout
        except ValueError as error:
            raise VoxgateError(f"--run cannot be split into words: {str(error).lower()}.") from None
        self._fields = {name for word in self._words for name in _FIELD.findall(word)}
        if unknown := sorted(self._fields - set(FIELDS)):
            known = ", ".join(f"{{{name}}}" for name in FIELDS)
            raise VoxgateError(f"--run has no field {{{unknown[0]}}}. It takes {known}.")
        if not self._fields >= {"audio", "dump"}:
            raise VoxgateError("--run needs {audio} and {dump}, as in: --run 'my-port {gguf} {audio} {dump}'.")
        self.reads_gguf = bool(self._fields & {"gguf", "mmproj"})
        self.layout = LlamaCppLayout.name if "mmproj" in self._fields else None
        by_field = {"delay_ms": Knob.DELAY, "feed_samples": Knob.FEED}
        self.knobs = {Knob.LENGTH, Knob.RATE, *(knob for name, knob in by_field.items() if name in self._fields)}

    def _request(self, job: Job) -> Request:
        """A field needs a value, and the port is then judged by it."""
        request = job.request
        if "language" in self._fields and not job.hp.family.streams:
            request = replace(request, language=request.language or "en")
        if "max_tokens" in self._fields:
            default = job.hp.decoder.positions if job.hp.family.streams else DECODED_TOKENS
            request = replace(request, max_tokens=request.max_tokens or default)
        return request

    def _arguments(self, job: Job, audio: Path, dump: Path) -> list[str]:
        values = {
            "gguf": job.gguf and job.gguf.absolute(),
            "mmproj": job.mmproj and job.mmproj.absolute(),
            "model": job.model,
            "audio": audio,
            "dump": dump,
            "language": job.request.language or "en",
            "delay_ms": job.request.delay(job.hp) * TOKEN_MS,
            "feed_samples": job.request.feed_samples,
            "max_tokens": job.request.max_tokens,
        }
        return [_FIELD.sub(lambda field: str(values[field[1]]), word) for word in self._words]

    def _execute(self, arguments: list[str]) -> tuple[int | None, list[str]]:
        """The port's exit status, which is None if it ran out of time, and some of what it printed."""
        try:
            port = Child(arguments)
        except OSError as error:
            raise VoxgateError(f"--run cannot start {arguments[0]}: {error.strerror}.") from None
        return port.wait(self._timeout), port.output()

    def _ending(self, status: int | None) -> str | None:
        """What went wrong, if anything did."""
        if status is None:
            return f"was stopped after {self._timeout:g} s (--timeout sets that)"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}" if status else None

    def run(self, job: Job, folder: Path) -> Candidate:
        job, audio, target = replace(job, request=self._request(job)), folder / "audio.wav", folder / "dump"
        samples, rate = job.as_saved or (job.samples, SAMPLE_RATE)
        soundfile.write(audio, (samples * 32768).astype("int16"), rate)
        target.mkdir()
        status, output = self._execute(self._arguments(job, audio, target))
        ending, names = self._ending(status), Dump(target).names if target.is_dir() else set()
        if ending or not (names & {*Graph(job.hp).names, *inner_gates(job.hp)} or steps_of(names)):
            raise PortFailed(ending or "wrote no gates into {dump}", output[-_LAST_LINES:])
        if LOGITS in names:  # the folder then says whether it streamed
            job = replace(job, request=replace(job.request, stream=False))
        return DumpFolder(Dump(target)).run(job, folder)
