"""The clips of a comparison: each recording, or the segments of it that a manifest lists."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from voxgate.audio.folders import Found, find_recordings
from voxgate.comparison.content import Content
from voxgate.comparison.references import References, find_references
from voxgate.comparison.segments import WHOLE, Segment
from voxgate.errors import VoxgateError


@dataclass(frozen=True)
class Clip:
    name: str
    recording: Content
    segment: Segment
    reference: str | None


@dataclass(frozen=True)
class ClipSet:
    clips: list[Clip]
    references: References
    unreadable: list[str]  # each such recording's name, and why


def distinct_names(names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Namesakes get as many of their folders as tell them apart. A whole path would show in a model card."""
    distinct, parts = list(names), [path.absolute().parts[1:] for path in paths]
    for depth in range(2, max(map(len, parts), default=0) + 1):
        counts = Counter(distinct)
        for n, name in enumerate(distinct):
            if counts[name] > 1 and depth > name.count("/") + 1:
                distinct[n] = "/".join(parts[n][-depth:])
    return distinct


def _recordings(audio: Sequence[Path]) -> list[Found]:
    once = list({found.path.absolute(): found for found in find_recordings(audio)}.values())
    names = distinct_names([found.name for found in once], [found.path for found in once])
    return [replace(found, name=name) for found, name in zip(once, names, strict=True)]


def _clips_of(recording: Found, references: References) -> list[Clip]:
    content, texts = Content.of(recording.path), references.texts.get(recording.path)
    if not texts:
        return [Clip(recording.name, content, WHOLE, None)]
    return [
        Clip(recording.name + (f" at {segment.offset or 0:g} s" if len(texts) > 1 else ""), content, segment, text)
        for segment, text in texts.items()
    ]


def find_clips(audio: Sequence[Path], given_references: Path | None) -> ClipSet:
    recordings = _recordings(audio)
    references = find_references(given_references, audio, [found.path for found in recordings])
    clips, unreadable = [], []
    for recording in recordings:
        try:
            clips += [] if recording.problem else _clips_of(recording, references)
        except OSError as error:
            recording = replace(recording, problem=error.strerror)
        if recording.problem:
            unreadable.append(f"{recording.name}: {recording.problem}")
    if not clips:
        raise VoxgateError(unreadable[0])
    return ClipSet(clips, references, unreadable)
