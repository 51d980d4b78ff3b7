"""`voxgate check`: prove the file, run the candidate, and judge every gate."""

import gc
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxgate import api, convert, runtime
from voxgate.audio import load_audio
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.plan import Plan
from voxgate.convert.verify import verify_file
from voxgate.convert.writer import write
from voxgate.errors import VoxgateError, some
from voxgate.files.dumps import REFERENCE, Dump
from voxgate.files.gguf_file import GgufFile
from voxgate.fixtures.probes import CLIPS, clip_path
from voxgate.model import gates
from voxgate.model.hparams import CHUNK_SAMPLES, FRAMES_PER_TOKEN, TOKEN_SAMPLES
from voxgate.parity.engines import transcribe_cpp
from voxgate.parity.faults.symptoms import FAULTS
from voxgate.parity.judging.judge import Judge
from voxgate.parity.judging.reader import Candidate, Reader, matches
from voxgate.parity.judging.storage import FileStorage
from voxgate.parity.judging.tolerances import Tolerances
from voxgate.parity.options import Options
from voxgate.parity.reference.model import Case, Reference
from voxgate.parity.reference.trace import Trace, environment_digest
from voxgate.parity.report.result import ClipResult, GateResult, Report, Status
from voxgate.support import cache
from voxgate.support.devices import prepare_device
from voxgate.support.terminal import log

MAX_SECONDS = 900  # the reference's masks grow with the square of the length; the widest window takes 655 s
DECODED_TOKENS = 32  # of a 2507 model, unless --max-tokens says otherwise
_LOSSY = 1e-5  # a tensor's relative error, above which the cost of its type is reported


def check(options: Options) -> Report:
    """Compare a port with the reference. Raises `VoxgateError` only if that could not be done."""
    options.validate()
    prepare_device(options.request.device)
    paths = [Path(path) for path in options.audio] or [clip_path(name) for name in CLIPS]
    clips = [(path.name, load_audio(path, MAX_SECONDS)) for path in paths]
    dump = Dump(Path(options.candidate)) if options.candidate else None
    return _Check(options, api.open_checkpoint(options.source, options.build), dump).run(clips)


def _converted(checkpoint: Checkpoint, build: api.Build, content: str) -> Path:
    converter = cache.digest_code(Path(convert.__file__).parent)
    identity = [source and replace(source, folder=Path()) for source in (checkpoint.source, checkpoint.base)]
    key = cache.digest(environment_digest(), converter, content, identity, build.type.upper(), list(build.type_for))

    def fill(folder: Path) -> None:
        plan = Plan.make(checkpoint, build.type, build.type_for)
        write(plan, folder / plan.file_name)

    return next(cache.entry("gguf", key, fill).glob("*.gguf"))


class _Check:
    def __init__(self, options: Options, checkpoint: Checkpoint, dump: Dump | None) -> None:
        self.options, self.checkpoint, self.hp, self.dump = options, checkpoint, checkpoint.hp, dump
        options.request.validate(self.hp)
        dumped_steps = {step for name in dump.names if (step := gates.step_of(name))} if dump else set()
        capped = options.request.max_tokens and not self.hp.family.streams and not dump
        self.steps = range(options.request.max_tokens or 0) if capped else gates.DEFAULT_STEPS
        order = gates.gate_names(self.hp, self.hp.family.streams, {*self.steps, *dumped_steps})
        for pattern in options.gate:
            if not any(matches(gate, pattern) for gate in order):
                raise VoxgateError(
                    f"--gate {pattern} matches no gate of this model, such as enc.block.0.out or 'dec.*'."
                )
        self.tolerances = Tolerances(Path(options.tolerances), order) if options.tolerances else None
        name = str(options.candidate) if dump else options.engine
        self.report = Report(str(options.source), name, options.arithmetic or "f32", options.command(), order)
        self.content = cache.digest_files(checkpoint.files.all())
        self.gguf = Path(options.gguf) if options.gguf else None
        if not self.gguf and (not dump or options.chooses_types):
            self.gguf = _converted(checkpoint, options.build, self.content)

    def run(self, clips: list[tuple[str, np.ndarray]]) -> Report:
        report, device = self.report, self.options.request.device
        file = GgufFile(self.gguf) if self.gguf else None
        verification = verify_file(file, self.checkpoint) if file else None
        if file and verification:
            report.file, report.findings = file.path.name, verification.findings
            report.conversion_error = max(verification.rounded.values(), default=0.0)
            if not verification.runnable:
                return report
        self.reference = Reference(
            self.checkpoint.files, self.hp, device, FileStorage(self.checkpoint, file, verification)
        )
        self.exact = (
            Reference(self.checkpoint.files, self.hp, device) if (report.conversion_error or 0) > _LOSSY else None
        )
        longest = 0
        for name, samples in clips:
            with tempfile.TemporaryDirectory(prefix="voxgate-") as folder:
                try:
                    candidate = self._candidate(name, samples, Path(folder))
                except VoxgateError as error:
                    if not report.findings:
                        raise
                    report.problems.append(f"The file could not be run: {error}")
                    return report
                gc.collect()  # unmap the candidate's weights before the reference reads its own
                case = self.reference.case(samples, candidate.request)
                self._judge(name, candidate, case)
                longest = max(longest, case.audio_tokens)
        named = (
            fault for clip in report.clips for result in clip.gates for fault in "|".join(result.causes).split("|")
        )
        report.remedies = {fault: FAULTS[fault].remedy for fault in named if fault}
        report.notes = list(dict.fromkeys([*report.notes, *self._not_exercised(longest)]))
        return report

    def _candidate(self, name: str, samples: np.ndarray, folder: Path) -> Candidate:
        request = self.options.request
        if self.dump:
            if self.hp.family.streams and any(gate.startswith("stream.") for gate in self.dump.names):
                request = replace(request, stream=True)
            if transcribe_cpp.WRITER in self.dump.writers():
                return transcribe_cpp.adapt(self.dump.folder, self.hp, samples, request)
            return Candidate(self.dump, request)
        assert self.gguf
        log.info("Running %s on %s", self.options.engine, name)
        if self.options.engine != "runtime":
            return transcribe_cpp.run(self.gguf, self.hp, samples, request, folder)
        if self.hp.family.streams and request.max_tokens:
            self.report.notes.append("--max-tokens was set aside: a Realtime model is compared at every position.")
        request = replace(request, max_tokens=None if self.hp.family.streams else request.max_tokens or DECODED_TOKENS)
        runtime.transcribe(
            runtime.load(self.gguf, request.device), samples, request, dump=folder, dump_steps=self.steps
        )
        return Candidate(Dump(folder), request)

    def _expected(self, dump: Dump, streamed: bool) -> list[str]:
        """The gates to report on."""
        generated = next((n + 1 for n in self.steps if dump.sidecar(gates.TOKENS).get("shape") == [n + 1]), None)
        usual = set(gates.gate_names(self.hp, streamed, self.steps[:generated])) | dump.names
        selected: set[str] = set()
        for pattern in self.options.gate or ["*"]:
            matching = {gate for gate in self.report.order if matches(gate, pattern)}
            selected |= matching & usual or matching
        return [gate for gate in self.report.order if gate in selected]

    def _judge(self, name: str, candidate: Candidate, case: Case) -> None:
        report, options, dump = self.report, self.options, candidate.dump
        report.arithmetic = options.arithmetic or candidate.arithmetic
        expected = self._expected(dump, case.streamed)
        reader = Reader(dump, case, [gate for gate in expected if gate in dump])
        clip, results = ClipResult(name, []), {}
        if problem := self._proves_nothing(reader):
            report.problems.append(problem)
        else:
            exact = Trace(replace(case, reference=self.exact), self.content) if self.exact else None
            judge = Judge(candidate, reader, report.arithmetic, options.screen, Trace(case, self.content), exact)
            judge.run()
            results, clip.screened, clip.reference_reused = judge.results, judge.screened, judge.trace.reused
            report.notes += judge.notes
            if not options.gate and (required := gates.logits_gate(0, case.streamed)) not in dump:
                message = "Is missing, so nothing shows the port right from end to end. For a part of it, use --gate."
                results[required] = GateResult(required, Status.FAIL, message)
            for pattern in options.gate:
                selected = [gate for gate in expected if matches(gate, pattern)]
                if not results.keys() & selected:
                    message = f"Is missing, and the port dumped no other gate for --gate {pattern}."
                    results[selected[0]] = GateResult(selected[0], Status.FAIL, message)
        clip.gates = [results.get(gate) or GateResult(gate, Status.ABSENT) for gate in expected]
        if self.tolerances:
            self.tolerances.apply(clip.gates)
        if strangers := sorted(dump.names - {*report.order, "samples"}):
            report.notes.append(f"Not gates of this model, so left alone: {some(strangers)}.")
        if self.hp.family.streams and case.delay != options.request.delay(self.hp):
            report.notes.append(f"The engine chose a delay of {candidate.request.delay_ms} ms, and was judged at that.")
        report.clips.append(clip)

    def _proves_nothing(self, reader: Reader) -> str | None:
        folder = reader.dump.folder
        if REFERENCE in reader.dump.writers():
            return f"{folder} holds gates that voxgate's own reference wrote. Give a folder with only your port's."
        if not reader.dump.names & set(self.report.order):
            return f"{folder} holds no gates, so nothing was compared. Dump <gate>.f32 with <gate>.json, or <gate>.npy."
        return None

    def _not_exercised(self, longest_tokens: int) -> Iterator[str]:
        encoder, decoder = self.hp.encoder.window, self.hp.decoder.window
        results = [result for clip in self.report.clips for result in clip.gates]
        decoded = max((r.rows for r in results if r.name.startswith(("dec.block", "dec.out"))), default=0)
        if not self.hp.family.streams and longest_tokens * TOKEN_SAMPLES == CHUNK_SAMPLES:
            yield "Not exercised: no clip is over 30 s, so chunking was never used."
        if encoder and longest_tokens * FRAMES_PER_TOKEN <= encoder:
            yield f"Not exercised: no clip crosses the encoder's window of {encoder} frames."
        if decoder and decoded <= decoder:
            yield f"Not exercised: no compared tensor crosses the decoder's window of {decoder} positions."
