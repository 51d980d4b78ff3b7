"""What every view of a comparison says: its sentences, and its table."""

from collections.abc import Iterator
from itertools import islice
from pathlib import PureWindowsPath

from voxgate.comparison.result import Comparison, FileResult, Interval
from voxgate.errors import some

_FEWEST_CLIPS, _FEWEST_WORDS = 20, 300  # under which an interval is itself a guess
_WARNINGS_SHOWN = 5


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def title(found: Comparison) -> str:
    audio = f"{_counted(found.clips, 'clip')} ({_duration(found.seconds)}, {_counted(found.words, 'word')})"
    request = f", with {found.request}" if found.request else ""
    return f"{_counted(len(found.files), 'file')} beside {found.source}, on {audio}{request}"


def _bounds(found: Comparison) -> str:
    bounds = {"--max-wer": found.max_wer, "--max-kl": found.max_kl}
    return " and ".join(f"{option} {most:g}" for option, most in bounds.items() if most is not None)


def headline(found: Comparison) -> str:
    if best := found.recommended:
        why = f"is within {_bounds(found)}" if found.has_bounds else "changes no word"
        extent = " as far as --max-tokens let it be compared" if found.capped_clips else ""
        return f"Recommended: {best.name} ({size(best.bytes)}), the smallest file that {why}{extent}"
    if all(file.mismatch for file in found.files):
        return f"No file is recommended: none is a conversion of {found.source}"
    if found.has_bounds:
        return f"No file is recommended: none of the source's is within {_bounds(found)}"
    return "No file is recommended: each changes some words, and no --max-wer or --max-kl says how much is too much"


def _of_file(file: FileResult, found: Comparison) -> Iterator[str]:
    if file.mismatch:
        yield f"{file.name} is not a conversion of {found.source}, so it is not recommended: {file.mismatch}."
    if file.departure:
        yield f"voxgate's runtime ran {file.name}. In its own engine it may do worse: {file.departure}"
    clips = {"changes": file.changed_clips, "gives no text for": file.empty_clips, "loops on": file.looping_clips}
    facts = [f"is past {' and '.join(file.breaches)}"] if file.breaches else []
    facts += [f"{what} {_counted(len(names), 'clip')} ({some(names)})" for what, names in clips.items() if names]
    if facts:
        yield f"{file.name} {', and '.join(facts)}."
    if found.max_wer and file.wer_interval and file.wer_interval[0] <= found.max_wer < file.wer_interval[1]:
        yield f"There is too little audio to tell whether {file.name} is within --max-wer: its interval spans that."


def _of_the_clips(found: Comparison) -> Iterator[str]:
    if found.capped_clips:
        yield f"--max-tokens cut {_counted(found.capped_clips, 'clip')} short, so the rest of each was not compared."
    if found.unheard:
        yield f"Left out {_counted(len(found.unheard), 'recording')} that could not be heard: {some(found.unheard)}"
    for clip, warnings in islice(found.warnings.items(), _WARNINGS_SHOWN):
        yield f"{clip}: {' '.join(warnings)}"
    if (more := len(found.warnings) - _WARNINGS_SHOWN) > 0:
        yield f"There are warnings about {_counted(more, 'more clip')}. The JSON report lists them all."


def _of_the_references(found: Comparison) -> Iterator[str]:
    if clips := found.clips_without_reference:
        yield f"No reference for {_counted(len(clips), 'clip')}: {some(clips)}."
    if references := [PureWindowsPath(file).name for file in found.references_without_clip]:  # with either slash
        yield f"No recording for {_counted(len(references), 'reference')}: {some(references)}."
    if files := found.unreadable_references:
        yield f"No references could be read from {some(files)}. Name such a file with --references to see why."
    if files := found.generated_references:
        yield f"voxgate itself wrote {_counted(len(files), 'transcript')} ({some(files)}), so none is a reference."
    if found.references_are_the_sources:
        yield "Every reference is the source's own transcript, letter for letter. Check that no model wrote them."


def findings(found: Comparison) -> Iterator[str]:
    if not found.words:
        yield "The source gives no words for these clips, so there is too little audio to tell anything by WER."
    elif found.clips < _FEWEST_CLIPS or found.words < _FEWEST_WORDS:
        yield (
            f"There is too little audio to tell a small difference: a file that changes none of {found.words} words "
            f"may still change {min(1, 3 / found.words):.1%} of others. "
            f"Use {_FEWEST_CLIPS} clips and {_FEWEST_WORDS} words at least."
        )
    for file in found.files:
        yield from _of_file(file, found)
    yield from _of_the_clips(found)
    yield from _of_the_references(found)


def method(found: Comparison) -> Iterator[str]:
    yield (
        f"WER and CER are against the source's own transcripts, after {found.normaliser}. "
        "In brackets is a 95% bootstrap interval over clips."
    )
    yield "KL divergence (in nats) and top-1 agreement are over every step, with each file fed the source's tokens."
    if found.segments:
        yield f"The references' offsets and durations cut {_counted(found.segments, 'clip')} from longer recordings."
    if found.engine != "runtime":
        yield f"The files' transcripts are from {found.engine}. The source's, KL and top-1 are from voxgate's runtime."
    if found.reference_wer is not None:
        yield (
            f"Against the references in {some(found.reference_files)}, the source has a WER of "
            f"{found.reference_wer:.2%} and a CER of {found.reference_cer:.2%}, after {found.reference_normaliser}."
        )


def _rate(rate: float | None, interval: Interval = None, sign: str = "") -> str:
    span = f" ({100 * interval[0]:{sign}.2f} to {100 * interval[1]:{sign}.2f})" if interval else ""
    return "" if rate is None else f"{rate:{sign}.2%}{span}"


def _cells(file: FileResult, found: Comparison) -> dict[str, str]:
    return {
        "file": file.name,
        "size": size(file.bytes),
        "WER": _rate(file.wer, file.wer_interval),
        "CER": _rate(file.cer),
        "ref. WER": _rate(file.reference_wer),
        "its change": _rate(file.reference_wer_change, file.reference_wer_change_interval, "+"),
        "ref. CER": _rate(file.reference_cer),
        "mean KL": f"{file.kl_mean:.1e}",
        "99% KL": f"{file.kl_p99:.1e}",
        "top-1": _rate(file.top1),
        "changed": str(len(file.changed_clips)),
        "empty": str(len(file.empty_clips)),
        "loops": str(len(file.looping_clips)),
        "result": ("pass" if file.passed else "FAIL") if found.has_bounds or not found.passed else "",
    }


def table(found: Comparison) -> tuple[list[str], list[tuple[FileResult, list[str]]]]:
    """The headings, and a row for each file. Empty columns are left out."""
    rows = [(file, _cells(file, found)) for file in found.files]
    headings = [heading for heading, cell in rows[0][1].items() if cell]
    return headings, [(file, [cells[heading] for heading in headings]) for file, cells in rows]


def digests(found: Comparison) -> Iterator[tuple[str, int, str]]:
    """The name, the bytes and the SHA-256 of each file on disk."""
    for file in found.files:
        yield file.name, file.bytes - (file.mmproj.bytes if file.mmproj else 0), file.sha256
        if file.mmproj:
            yield file.mmproj.name, file.mmproj.bytes, file.mmproj.sha256
