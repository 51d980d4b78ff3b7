"""`voxgate check`: prove the file, run the candidate, and judge every gate."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import filter as matching
from pathlib import Path

import numpy as np

from voxgate import api, convert
from voxgate.audio import load_audio
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.plan import Plan
from voxgate.convert.verify import Verification, verify_file
from voxgate.convert.writer import write
from voxgate.errors import VoxgateError, some
from voxgate.files.dumps import REFERENCE, Dump
from voxgate.files.gguf_file import GgufFile
from voxgate.files.layouts.transcribe_cpp import Finding
from voxgate.fixtures.probes import CLIPS, clip_path
from voxgate.model.gates import DEFAULT_STEPS, HIDDEN, Graph, Side
from voxgate.model.hparams import CHUNK_SAMPLES, FRAMES_PER_TOKEN, TOKEN_SAMPLES
from voxgate.parity.arithmetic import Arithmetic
from voxgate.parity.engines.bundled import RUNTIME
from voxgate.parity.engines.engine import Candidate, Engine, Job
from voxgate.parity.engines.folder import DumpFolder
from voxgate.parity.engines.transcribe_cpp import TranscribeCpp
from voxgate.parity.faults.symptoms import FAULTS
from voxgate.parity.judging.assumptions import Assumptions
from voxgate.parity.judging.judge import Judge
from voxgate.parity.judging.prompt import at_another_delay, other_delay_ms
from voxgate.parity.judging.reader import Reader
from voxgate.parity.judging.recomputing import Traces
from voxgate.parity.judging.storage import FileStorage
from voxgate.parity.judging.tolerances import Tolerances
from voxgate.parity.judging.trace import Trace, environment_digest
from voxgate.parity.judging.verdict import conclude
from voxgate.parity.options import Options
from voxgate.parity.reference.model import SAMPLES, Case, Reference
from voxgate.parity.report.merging import merged
from voxgate.parity.report.result import ClipResult, Report
from voxgate.parity.selection import Selection
from voxgate.support import cache
from voxgate.support.devices import prepare_device
from voxgate.support.terminal import log

MAX_SECONDS = 900  # enough to cross the widest window, which takes 655 s
_LOSSY = 1e-5  # a tensor's relative error, above which the cost of its type is reported
_ENGINES: dict[str, Engine] = {"runtime": RUNTIME, "transcribe-cpp": TranscribeCpp()}


def check(options: Options, focus: Collection[str] = ()) -> Report:
    """Compare a port with the reference. Raises `VoxgateError` only if that could not be done.

    With a `focus`, it stops once those gates are judged, and its verdict says nothing of the others.
    """
    options.validate()
    for pattern in options.allow:
        if not matching(FAULTS, pattern):
            raise VoxgateError(f"--allow {pattern} matches no fault's id, such as stem-gelu-tanh or 'padding-*'.")
    prepare_device(options.request.device)
    options.prepare()
    paths = [Path(path) for path in options.audio] or [clip_path(name) for name in CLIPS]
    clips = [(path.name, load_audio(path, MAX_SECONDS)) for path in paths]
    folder = DumpFolder(Dump(Path(options.candidate))) if options.candidate else None
    return _Check(options, api.open_checkpoint(options.source, options.build), folder, focus).run(clips)


def _converted(checkpoint: Checkpoint, build: api.Build) -> Path:
    content = cache.digest_files(checkpoint.files.all())
    converter = cache.digest_code(Path(convert.__file__).parent)
    identity = [source and replace(source, folder=Path()) for source in (checkpoint.source, checkpoint.base)]
    key = cache.digest(environment_digest(), converter, content, identity, build.type.upper(), list(build.type_for))

    def fill(folder: Path) -> None:
        plan = Plan.make(checkpoint, build.type, build.type_for)
        write(plan, folder / plan.file_name)

    return next(cache.entry("gguf", key, fill).glob("*.gguf"))


class _Check:
    def __init__(
        self, options: Options, checkpoint: Checkpoint, folder: DumpFolder | None, focus: Collection[str]
    ) -> None:
        self.options, self.checkpoint, self.hp = options, checkpoint, checkpoint.hp
        options.request.validate(self.hp)
        self.engine = folder or _ENGINES[options.engine]
        cap = None if folder or self.hp.family.streams else options.request.max_tokens
        steps = range(cap) if cap else DEFAULT_STEPS
        self.graph = Graph(self.hp, self.hp.family.streams, {*steps, *(folder.steps if folder else ())})
        self.selection = Selection(self.graph, options.gate, steps, focus)
        self.selection.validate()
        self.tolerances = Tolerances(Path(options.tolerances), self.graph.names) if options.tolerances else None
        self.gguf = Path(options.gguf) if options.gguf else None
        if not self.gguf and (not folder or options.chooses_types):
            self.gguf = _converted(checkpoint, options.build)

    def run(self, clips: list[tuple[str, np.ndarray]]) -> Report:
        file = GgufFile(self.gguf) if self.gguf else None
        verification = verify_file(file, self.checkpoint, self.selection.needed) if file else Verification()
        report = replace(
            self.options.report(),
            order=tuple(self.graph.names),
            file=file.path.name if file else None,
            findings=tuple(verification.findings),
            conversion_error=max(verification.rounded.values(), default=0.0) if file else None,
        )
        if verification.runnable:
            report = self._judge_clips(report, clips, FileStorage(self.checkpoint, file, verification))
        faults = merged((fault for clip in report.clips for fault in clip.faults), report.order, report.findings)
        accepted = merged((fault for clip in report.clips for fault in clip.accepted), report.order)
        return replace(report, faults=faults, accepted=accepted, notes=tuple(dict.fromkeys(report.notes)))

    def _judge_clips(self, report: Report, clips: list[tuple[str, np.ndarray]], storage: FileStorage) -> Report:
        files, request = self.checkpoint.files, self.options.request
        reference = Reference(files, self.hp, request.device, storage)
        exact = Reference(files, self.hp, request.device) if (report.conversion_error or 0) > _LOSSY else None
        longest = 0
        for name, samples in clips:
            with tempfile.TemporaryDirectory(prefix="voxgate-") as folder:
                log.info("Checking %s on %s", report.candidate, name)
                try:
                    job = Job(self.hp, samples, request, self.gguf, self.selection.steps, self.selection.gates)
                    candidate = self.engine.run(job, Path(folder))
                except VoxgateError as error:
                    if not report.findings:
                        raise
                    return replace(report, problems=(f"The file could not be run on {name}: {error}",))
                case = reference.case(samples, candidate.request)
                report = self._with_clip(report, name, candidate, case, exact)
                longest = max(longest, case.audio_tokens)
        return replace(report, notes=(*report.notes, *self._not_exercised(report.clips, longest)))

    def _with_clip(
        self, report: Report, name: str, candidate: Candidate, case: Case, exact: Reference | None
    ) -> Report:
        dump, given = candidate.dump, self.options.arithmetic
        arithmetic = Arithmetic.parse(given) if given else candidate.arithmetic
        notes = [*report.notes, *candidate.notes]
        if strangers := sorted(dump.names - {*self.graph.names, SAMPLES}):
            notes.append(f"Not gates of this model, so left alone: {some(strangers)}.")
        origin = "given with --arithmetic" if given else candidate.arithmetic_origin
        report = replace(report, arithmetic=str(arithmetic), arithmetic_origin=origin, notes=tuple(notes))
        if problem := self._proves_nothing(dump):
            return replace(report, problems=(problem,))
        clip = self._judge(name, candidate, case, exact, arithmetic, report.findings)
        return replace(report, clips=(*report.clips, self.tolerances.apply(clip) if self.tolerances else clip))

    def _judge(
        self,
        name: str,
        candidate: Candidate,
        case: Case,
        exact: Reference | None,
        arithmetic: Arithmetic,
        findings: Sequence[Finding],
    ) -> ClipResult:
        dump, reader = candidate.dump, Reader(candidate.dump, self.graph, self.hp.vocab, case.reference.device)
        if delay_ms := other_delay_ms(case, reader):
            case = case.reference.case(case.samples, replace(candidate.request, delay_ms=delay_ms))
        exact_trace = Trace(replace(case, reference=exact)) if exact else None
        traces = Traces(Trace(case), exact_trace)
        judged = [gate for gate in self.selection.expected(dump, case.streamed) if gate in dump]
        judge = Judge(candidate, reader, judged, Assumptions(arithmetic), traces, self.options.shortcuts)
        judgement = judge.run(self.options.screen, self.selection.focus)
        clip = replace(conclude(name, judgement, self.options.allow, findings), reference_reused=traces.stored.reused)
        return self.selection.complete(at_another_delay(clip, delay_ms) if delay_ms else clip, dump, case.streamed)

    def _proves_nothing(self, dump: Dump) -> str | None:
        if REFERENCE in dump.writers():
            return f"{dump.folder} holds gates that voxgate's own reference wrote. Give a folder with only your port's."
        if not dump.names.intersection(self.graph.names):
            expected = "Dump <gate>.f32 with <gate>.json, or <gate>.npy."
            return f"{dump.folder} holds no gates, so nothing was compared. {expected}"
        return None

    def _not_exercised(self, clips: Sequence[ClipResult], longest_tokens: int) -> Iterator[str]:
        encoder, decoder = self.hp.encoder.window, self.hp.decoder.window
        attended = {gate.name for gate in self.graph if gate.stack and gate.side is Side.DECODER} | {HIDDEN}
        decoded = max((result.rows for clip in clips for result in clip.gates if result.name in attended), default=0)
        if not self.hp.family.streams and longest_tokens * TOKEN_SAMPLES == CHUNK_SAMPLES:
            yield "Not exercised: no clip is over 30 s, so chunking was never used."
        if encoder and longest_tokens * FRAMES_PER_TOKEN <= encoder:
            yield f"Not exercised: no clip crosses the encoder's window of {encoder} frames."
        if decoder and decoded <= decoder:
            yield f"Not exercised: no compared tensor crosses the decoder's window of {decoder} positions."
