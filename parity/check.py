"""`voxgate check`: prove the file, run the candidate, and judge every gate."""

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from voxgate import api
from voxgate.conversions import converted, open_for_converting, require_layout
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.matching.proving import prove
from voxgate.convert.matching.stored import weight_files
from voxgate.convert.verify import verify_files
from voxgate.engines.bundled import RUNTIME
from voxgate.engines.choosing import other_engine
from voxgate.engines.command import Command
from voxgate.engines.engine import Candidate, Engine, Job, Knob, PortFailed
from voxgate.engines.folder import DumpFolder
from voxgate.engines.full_disk import needing_room
from voxgate.errors import VoxgateError, some
from voxgate.files.dumps import REFERENCE, Dump
from voxgate.files.dumps import RUNTIME as RUNTIME_WRITER
from voxgate.files.model_files import ModelFiles
from voxgate.model.arithmetic import Arithmetic
from voxgate.model.gates import DEFAULT_STEPS, MEL, TEXT, Graph
from voxgate.parity import coverage, decide, precision
from voxgate.parity.allowances import Allowances
from voxgate.parity.catalogue.registry import FAULTS
from voxgate.parity.family_rules import rules_for
from voxgate.parity.judge import Judge
from voxgate.parity.measure.tolerances import Tolerances
from voxgate.parity.options import Options
from voxgate.parity.probes import Probe, given_probes, thorough_probes
from voxgate.parity.reference import SAMPLES, Reference
from voxgate.parity.replay import Hypothesis, Reader, Replayer, Trace
from voxgate.parity.replay.storage import FileStorage, MatchedStorage, PortStorage
from voxgate.parity.report.merging import merged
from voxgate.parity.result import Report, Screened
from voxgate.parity.selection import Selection
from voxgate.parity.symbols.prompt import other_delay_ms
from voxgate.support.devices import prepare_device
from voxgate.support.snapshots import reading
from voxgate.support.terminal import log

_LOSSY = 1e-5  # a tensor's relative error, above which the cost of its type is reported


def check(options: Options, focus: Collection[str] = ()) -> Report:
    """Compare a port with the reference. Raises `VoxgateError` only if that could not be done.

    With a `focus`, it stops once those gates are judged, and its verdict says nothing of the others.
    """
    options.validate()
    Allowances(options.allow).validate(FAULTS)
    prepare_device(options.request.device)
    options.prepare()
    probes, engine = given_probes(options.audio, options.request, bool(options.candidate)), _engine(options)
    build = _build_to_convert(options, engine)
    checkpoint = open_for_converting(options.source, options.build, [build] if build else [])
    with reading(checkpoint.files.all()):
        report = _Check(options, checkpoint, engine, focus).run(probes)
    if focus and Screened.CANNOT_TELL in report.screened.values():  # later gates may show a fault of these
        return check(options)
    return replace(report, verdict=decide.verdict(report))


def _engine(options: Options) -> Engine:
    if options.candidate:
        return DumpFolder(Dump(options.candidate))
    if options.run is not None:
        return Command(options.run, options.timeout)
    return other_engine(options) or RUNTIME


def _build_to_convert(options: Options, engine: Engine) -> api.Build | None:
    """How to convert the file that the port reads, unless it was given or none is needed."""
    if options.gguf or not (engine.reads_gguf or options.describes_a_file):
        return None
    return replace(options.build, layout=options.build.layout or engine.layout)


def _model_files(options: Options, checkpoint: Checkpoint, engine: Engine) -> ModelFiles | None:
    if options.gguf:
        files = ModelFiles.open(options.gguf, options.mmproj)
    elif build := _build_to_convert(options, engine):
        files = converted(checkpoint, build)
    else:
        return None
    return require_layout(files, engine.layout)


class _Check:
    def __init__(self, options: Options, checkpoint: Checkpoint, engine: Engine, focus: Collection[str]) -> None:
        self.options, self.checkpoint, self.hp, self.engine = options, checkpoint, checkpoint.hp, engine
        options.request.validate(self.hp)
        self.rules = rules_for(self.hp)
        is_users = bool(options.candidate or options.run)
        cap = None if is_users or self.rules.token_for_each_audio_row else options.request.max_tokens
        steps = range(cap) if cap else DEFAULT_STEPS
        self.asked = Selection(self.hp, options.gate, steps, focus, options.inner, options.allow_gate)
        if isinstance(engine, DumpFolder):
            self.asked = self.asked.with_dumped(engine.dump.names)
        self.asked.validate()
        if options.run and "{model}" in options.run and checkpoint.files.adapter:
            raise VoxgateError("With a LoRA adapter, no folder holds the merged model. Use {gguf}, not {model}.")
        self.tolerances = Tolerances(options.tolerances, self.hp) if options.tolerances else None
        self.files = _model_files(options, checkpoint, engine)
        self.knobs = {knob for knob in engine.knobs if options.thorough and knob.applies_to(self.hp)}

    def run(self, probes: list[Probe]) -> Report:
        weights = self.options.weights
        with reading(self.files.paths if self.files else weight_files(weights) if weights else []):
            return self._run(probes)

    def _storage(self) -> PortStorage:
        if self.options.weights:
            return MatchedStorage(self.checkpoint, prove(self.options.weights, self.checkpoint))
        # Only the decoder can show that a Realtime port's encoder was right to stop early.
        needed = None if self.rules.token_for_each_audio_row and self.engine is not RUNTIME else self.asked.needed
        verification = verify_files(self.files, self.checkpoint, needed) if self.files else None
        return FileStorage(self.checkpoint, self.files, verification)

    def _run(self, probes: list[Probe]) -> Report:
        storage, source = self._storage(), self.files or self.options.weights
        verification = storage.verification
        report = replace(
            self.options.report(),
            order=tuple(self.asked.graph.names),
            file=source.name if source else None,
            findings=tuple(verification.findings),
            conversion_error=max(verification.rounded.values(), default=0.0) if source else None,
        )
        if verification.runnable:
            probes = [*probes, *thorough_probes(self.options.request, self.knobs)] if self.knobs else probes
            report = self._judge_probes(report, probes, storage)
        faults = merged((fault for clip in report.clips for fault in clip.faults), report.order, report.findings)
        accepted = merged((fault for clip in report.clips for fault in clip.accepted), report.order)
        report = replace(report, faults=faults, accepted=accepted, notes=tuple(dict.fromkeys(report.notes)))
        if isinstance(self.engine, DumpFolder) and not faults:
            return replace(report, problems=(*report.problems, *_leftovers(self.engine.dump, report.order)))
        return report

    def _judge_probes(self, report: Report, probes: list[Probe], storage: PortStorage) -> Report:
        files, device = self.checkpoint.files, self.options.request.device
        references = [Reference(files, self.hp, device, storage)]
        if (report.conversion_error or 0) > _LOSSY:
            references.append(Reference(files, self.hp, device))
        for probe in probes:
            probe = probe.for_a_wav_file() if self.options.run else probe
            with tempfile.TemporaryDirectory(prefix="voxgate-") as folder:
                log.info("Checking %s on %s", report.candidate, probe.name)
                try:
                    with needing_room(Path(folder)):
                        candidate = self.engine.run(self._job(probe), Path(folder))
                except PortFailed as failure:
                    return replace(report, problems=failure.lines(probe.name))
                except VoxgateError as error:
                    if not report.findings:
                        raise
                    return replace(report, problems=(f"The file could not be run on {probe.name}: {error}",))
                report = self._with_clip(report, probe, candidate, references)
        report = replace(report, clips=decide.across_clips(report.clips))
        return replace(report, notes=(*report.notes, *self._notes(report, storage)))

    def _notes(self, report: Report, storage: PortStorage) -> Iterator[str]:
        arithmetic = Arithmetic.parse(report.arithmetic)
        yield from (note for clip in report.clips for note in clip.notes)
        yield from coverage.not_exercised(self.hp, report.clips, self.knobs)
        if self.options.arithmetic:
            yield from precision.finer_than_declared(arithmetic, report.gates)
        yield from precision.ggml_on_float_weights(arithmetic, storage.matrix_types)

    def _job(self, probe: Probe) -> Job:
        asked, folder = self.asked, self.checkpoint.files.config.parent.absolute()
        gguf, mmproj = (self.files.main.path, self.files.mmproj) if self.files else (None, None)
        return Job(
            self.hp, probe.samples, probe.request, gguf, asked.steps, asked.gates, folder, probe.as_saved, mmproj
        )

    def _with_clip(self, report: Report, probe: Probe, candidate: Candidate, references: list[Reference]) -> Report:
        dump, given = candidate.dump, self.options.arithmetic
        selection = self.asked.with_dumped(dump.names)
        arithmetic = Arithmetic.parse(given) if given else candidate.arithmetic
        notes = [*report.notes, *candidate.notes]
        if strangers := sorted(dump.names - {*selection.graph.names, SAMPLES}):
            notes.append(f"Not gates of this model, so left alone: {some(strangers)}.")
        origin = "given with --arithmetic" if given else candidate.arithmetic_origin
        order = tuple(selection.with_dumped(report.order).graph.names)
        report = replace(report, arithmetic=str(arithmetic), arithmetic_origin=origin, notes=tuple(notes), order=order)
        if problem := _proves_nothing(dump, selection.graph) or selection.problem_with(dump.names):
            return replace(report, problems=(problem,))
        if probe.tests_only_resampling:
            selection = replace(selection, focus=[MEL])
            if not (selection.gates and MEL in dump):
                self.knobs.remove(Knob.RATE)
                return report
        judge = self._judge(probe, candidate, selection, references, Hypothesis(arithmetic, probe.conventions), report)
        if probe.tests_only_resampling:
            judge = replace(judge, options=replace(self.options, screen=False), tolerances=None)
        return replace(report, clips=(*report.clips, judge.result(probe.name)))

    def _judge(
        self,
        probe: Probe,
        candidate: Candidate,
        selection: Selection,
        references: list[Reference],
        declared: Hypothesis,
        report: Report,
    ) -> Judge:
        dump, (reference, *exact) = candidate.dump, references
        reader = Reader(dump, selection.graph, self.hp.vocab, reference.device)
        case = probe.case(reference, candidate.request)
        if delay_ms := other_delay_ms(case, reader):
            case = probe.case(reference, replace(candidate.request, delay_ms=delay_ms))
        judged = [gate for gate in selection.expected(dump.names, case.streamed) if gate in dump]
        taken = selection.graph.with_ancestors(judged) & dump.names
        case = replace(case, inner=[gate for gate in selection.graph if gate.part and gate.name in taken])
        checkpoint_trace = Trace(replace(case, reference=exact[0])) if exact else None
        replayer = Replayer(case, reader, declared, Trace(case), checkpoint_trace, self.options.shortcuts)
        return Judge(self.options, candidate, replayer, selection, judged, report.findings, self.tolerances, delay_ms)


def _leftovers(dump: Dump, gates: Collection[str]) -> list[str]:
    """Gates that `transcribe --dump` left beside a port's would pass for the port's own."""
    tensors = [gate for gate in gates if gate in dump and gate != TEXT]
    ours = [gate for gate in tensors if dump.writer(gate) == RUNTIME_WRITER]
    if len(ours) in (0, len(tensors)):
        return []
    return [
        f"Beside the port's gates, {dump.folder} holds some that voxgate's own runtime wrote: {some(ours)}. "
        "Run the port again, into an empty folder."
    ]


def _proves_nothing(dump: Dump, graph: Graph) -> str | None:
    if REFERENCE in dump.writers():
        return f"{dump.folder} holds gates that voxgate's own reference wrote. Give a folder with only your port's."
    if not dump.names.intersection(graph.names):
        expected = "Dump <gate>.f32 with <gate>.json, or <gate>.npy."
        return f"{dump.folder} holds no gates, so nothing was compared. {expected}"
    return None
