"""Hear every clip with the source and then with each file, and score what the cache then holds."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from voxgate.comparison import models, normalising, rates, store
from voxgate.comparison.clips import Clip, ClipSet, distinct_names, find_clips
from voxgate.comparison.content import Content, holding
from voxgate.comparison.options import CompareOptions
from voxgate.comparison.result import Comparison, FileResult
from voxgate.comparison.running import Runner, runner
from voxgate.comparison.scoring import Scorer
from voxgate.comparison.tasks import FileTask, Heard, Said, SourceTask, Unheard
from voxgate.conversions import open_for_converting
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.engines.choosing import other_engine
from voxgate.engines.engine import Transcriber
from voxgate.errors import VoxgateError
from voxgate.files.model_files import ModelFiles
from voxgate.support.devices import prepare_device
from voxgate.support.options import flags
from voxgate.support.snapshots import reading
from voxgate.support.terminal import log, progress


def _run_missing(label: str, tasks: Mapping[Clip, SourceTask | FileTask], run: Runner) -> dict[Clip, str]:
    """Returns why some clips could not be heard."""
    missing = [task for key, task in {task.key: task for task in tasks.values()}.items() if not store.has(key)]
    log.info("%s: %d of %d clips to do.", label, len(missing), len(tasks))
    calls = ((task, store.load(Heard, task.first.key)) if isinstance(task, FileTask) else (task,) for task in missing)
    reasons = {}
    with progress(label, len(missing), "clips") as advance:
        for task, result in run(calls):
            if isinstance(result, Unheard):
                reasons[task.key] = result.reason
            else:
                store.keep(task.key, result)
            advance(1)
    return {clip: reasons[task.key] for clip, task in tasks.items() if task.key in reasons}


class _Run:
    """A clip that one model cannot hear is left out for all, so that their figures are of the same audio."""

    def __init__(self, options: CompareOptions, clip_set: ClipSet, source: Content, engine: Transcriber | None) -> None:
        self.options, self.references, self.source, self.engine = options, clip_set.references, source, engine
        self.tasks = {
            clip: SourceTask(source, clip.recording, clip.segment, options.request) for clip in clip_set.clips
        }
        self.unheard = list(clip_set.unreadable)

    def _tasks_of(self, file: Content) -> dict[Clip, FileTask]:
        return {clip: FileTask(task, file, self.engine) for clip, task in self.tasks.items()}

    def _leave_out(self, reasons: Mapping[Clip, str]) -> None:
        for clip, reason in reasons.items():
            self.unheard.append(f"{clip.name}: {reason}")
            del self.tasks[clip]
        if not self.tasks:
            raise VoxgateError(self.unheard[-1])

    def hear(self, files: Sequence[Content], run: Runner) -> None:
        self._leave_out(_run_missing("The source", self.tasks, run))
        for file in files:  # in turn, so that only one need be in memory
            self._leave_out(_run_missing(file.paths[0].name, self._tasks_of(file), run))

    def _result(self, file: Content, scorer: Scorer, checkpoint: Checkpoint) -> FileResult:
        model = ModelFiles.open(*file.paths)
        said = (store.load(Said, task.key) for task in self._tasks_of(file).values())
        return replace(
            scorer.score(models.identities(file), said),
            mismatch=models.mismatch(model, file, checkpoint, self.source),
            departure=None if self.engine else next(iter(model.layout.departures()), None),
        )

    def comparison(self, files: Sequence[Content], checkpoint: Checkpoint) -> Comparison:
        options, references = self.options, self.references
        heard = {clip: store.load(Heard, task.key, arrays=False) for clip, task in self.tasks.items()}
        scorer = Scorer(options, heard)
        results = [self._result(file, scorer, checkpoint) for file in files]
        names = distinct_names([result.name for result in results], [file.paths[0] for file in files])
        results = [replace(result, name=name) for result, name in zip(results, names, strict=True)]
        referenced = [(clip.reference, own.text) for clip, own in heard.items() if clip.reference is not None]
        errors = scorer.source_errors
        return Comparison(
            source=models.source_name(checkpoint, options.build),
            engine=options.engine,
            request=shlex.join(flags(options.request)),
            normaliser=normalising.AGAINST_SOURCE.name,
            max_wer=options.max_wer,
            max_kl=options.max_kl,
            clips=len(heard),
            segments=sum(own.is_segment for own in heard.values()),
            capped_clips=sum(own.stop_reason == "max_tokens" for own in heard.values()),
            seconds=sum(own.seconds for own in heard.values()),
            words=sum(normalising.word_count(own.text) for own in heard.values()),
            files=sorted(results, key=lambda result: -result.bytes),
            reference_files=[path.name for path in references.origins],
            reference_normaliser=scorer.reference_normaliser.name if errors else None,
            reference_wer=rates.word_rate(errors) if errors else None,
            reference_cer=rates.character_rate(errors) if errors else None,
            references_are_the_sources=bool(errors) and all(true.strip() == own for true, own in referenced),
            clips_without_reference=[clip.name for clip in heard if references.origins and clip.reference is None],
            references_without_clip=references.unmatched,
            unreadable_references=[path.name for path in references.unreadable],
            generated_references=[path.name for path in references.generated],
            warnings={clip.name: own.warnings for clip, own in heard.items() if own.warnings},
            unheard=sorted(self.unheard),
        )


def compare(options: CompareOptions) -> Comparison:
    """Raises `VoxgateError` only if the comparison could not be made."""
    options.validate()
    clip_set = find_clips(list(map(Path, options.audio)), options.references)
    engine = other_engine(options)
    layout = engine.layout if engine else None
    to_convert = [models.unrounded(options.build), *models.builds(options, layout)]
    checkpoint = open_for_converting(options.source, options.build, to_convert)
    options.request.validate(checkpoint.hp)
    if not options.scheduler:
        prepare_device(options.request.device)
    with runner(options.scheduler) as run, reading(checkpoint.files.all()):
        exact = models.exact_source(checkpoint, options.build)
        source, files = Content.of(*exact.paths), list(models.candidates(options, checkpoint, exact, layout))
        with holding(source, *files):
            comparing = _Run(options, clip_set, source, engine)
            comparing.hear(files, run)
            return comparing.comparison(files, checkpoint)
