"""Hear every clip with the source and then with each file, and score what the cache then holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from voxgate import api
from voxgate.audio.folders import Recording, find_recordings
from voxgate.errors import VoxgateError
from voxgate.parity.engines.choosing import other_engine
from voxgate.parity.quality import models, rates, store
from voxgate.parity.quality.options import CompareOptions
from voxgate.parity.quality.references import References, find_references
from voxgate.parity.quality.result import Comparison, FileResult
from voxgate.parity.quality.running import Runner, runner
from voxgate.parity.quality.scoring import Clip, Scorer, against_references
from voxgate.parity.quality.tasks import Content, FileTask, Heard, Said, SourceTask, Unheard
from voxgate.support.devices import prepare_device
from voxgate.support.terminal import log, progress


def _recordings(audio: Sequence[Path]) -> list[Recording]:
    """Each once. Two of one name go by their paths."""
    recordings = {found.path.absolute(): found for found in find_recordings(audio)}.values()
    names = Counter(found.name for found in recordings)
    return [replace(found, name=str(found.path)) if names[found.name] > 1 else found for found in recordings]


def _run_missing(label: str, tasks: Sequence[SourceTask | FileTask], run: Runner) -> dict[str, str]:
    """Returns, by key, why some clips could not be heard."""
    missing = [task for key, task in {task.key: task for task in tasks}.items() if not store.has(key)]
    log.info("%s: %d of %d clips to do.", label, len(missing), len(tasks))
    calls = ((task, store.load(Heard, task.first.key)) if isinstance(task, FileTask) else (task,) for task in missing)
    unheard = {}
    with progress(label, len(missing), "clips") as advance:
        for task, result in run(calls):
            if isinstance(result, Unheard):
                unheard[task.key] = result.reason
            else:
                store.keep(task.key, result)
            advance(1)
    return unheard


def _scorer(options: CompareOptions, heard: dict[Recording, SourceTask], references: References) -> Scorer:
    normalise, clips = rates.Normaliser.for_request(options.request), []
    for recording, task in heard.items():
        own, reference = store.load(Heard, task.key), references.texts.get(recording.path)
        clips.append(
            Clip(recording.name, own.seconds, normalise(own.text), own.stop_reason, reference and normalise(reference))
        )
    return Scorer(options, normalise, clips, against_references(clips, [clip.text for clip in clips]))


def _scored(file: Content, tasks: Sequence[FileTask], scorer: Scorer) -> FileResult:
    return scorer.score(models.identities(file), lambda n: store.load(Said, tasks[n].key))


def _told_apart(results: list[FileResult], files: Sequence[Content]) -> list[FileResult]:
    """Two of one name go by their paths."""
    names = Counter(result.name for result in results)
    pairs = zip(results, files, strict=True)
    return [replace(result, name=str(file.paths[0])) if names[result.name] > 1 else result for result, file in pairs]


def compare(options: CompareOptions) -> Comparison:
    """Raises `VoxgateError` only if the comparison could not be made."""
    options.validate()
    audio = list(map(Path, options.audio))
    recordings = _recordings(audio)
    references = find_references(options.references and Path(options.references), audio, recordings)
    clips = {recording: Content.of(recording.path) for recording in recordings}
    engine = other_engine(options.engine, options.llama_lib, options.flash_attn)
    checkpoint = api.open_checkpoint(options.source, options.build)
    options.request.validate(checkpoint.hp)
    if not options.scheduler:
        prepare_device(options.request.device)
    with runner(options.scheduler) as run:
        exact = models.exact_source(checkpoint, options.build)
        opened = list(models.candidates(options, checkpoint, exact, engine.layout if engine else None))
        source, files = models.content_of(exact), list(map(models.content_of, opened))
        tasks = {recording: SourceTask(source, clip, options.request) for recording, clip in clips.items()}
        unheard = _run_missing("The source", list(tasks.values()), run)
        heard = {recording: task for recording, task in tasks.items() if task.key not in unheard}
        if not heard:
            raise VoxgateError(next(iter(unheard.values())))
        scorer, results = _scorer(options, heard, references), []
        for model, file in zip(opened, files, strict=True):  # in turn, so that only one need be in memory
            of_file = [FileTask(task, file, engine) for task in heard.values()]
            _run_missing(file.paths[0].name, of_file, run)
            mismatch = models.mismatch(model, file, checkpoint, source)
            departure = None if engine else next(iter(model.layout.departures()), None)
            results.append(replace(_scored(file, of_file, scorer), mismatch=mismatch, departure=departure))
    errors = scorer.source_errors
    return Comparison(
        source=models.source_name(checkpoint, options.build),
        engine=options.engine,
        normaliser=scorer.normalise.name,
        max_wer=options.max_wer,
        max_kl=options.max_kl,
        clips=len(heard),
        seconds=sum(clip.seconds for clip in scorer.clips),
        words=sum(len(clip.text.split()) for clip in scorer.clips),
        files=sorted(_told_apart(results, files), key=lambda result: -result.bytes),
        reference_files=[path.name for path in references.origins],
        reference_wer=rates.word_rate(errors) if errors else None,
        reference_cer=rates.character_rate(errors) if errors else None,
        clips_without_reference=[clip.name for clip in scorer.clips if references.origins and clip.reference is None],
        references_without_clip=references.unmatched,
        unheard=sorted(unheard.values()),
    )
