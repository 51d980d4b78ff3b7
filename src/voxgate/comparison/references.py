"""Find the true transcripts of some recordings."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from voxgate.audio.folders import found_within
from voxgate.comparison.matching import Reference, match, stem
from voxgate.comparison.segments import Segment
from voxgate.comparison.tables import LIBRISPEECH_SUFFIX, Line, read_lines, read_text
from voxgate.errors import VoxgateError, could_not_run
from voxgate.files.transcript_log import TranscriptLogs
from voxgate.support.terminal import log

_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_NO_TEXT = re.compile(r"|#N/A|#[A-Z/0]+[!?]")  # a spreadsheet's error, such as #NAME?
Files = dict[Path, Path]  # each with the folder in which it was found


@dataclass
class References:
    origins: list[Path] = field(default_factory=list)
    texts: dict[Path, dict[Segment, str]] = field(default_factory=dict)  # by recording
    unmatched: list[str] = field(default_factory=list)  # the files that they name, and that were not given
    unreadable: list[Path] = field(default_factory=list)  # files that lie with the recordings, and were passed over
    generated: list[Path] = field(default_factory=list)  # likewise, since voxgate itself wrote them


def _is_list(path: Path) -> bool:
    return path.name.lower() in _TABLES or path.name.lower().endswith(LIBRISPEECH_SUFFIX)


def _read(path: Path, top: Path, is_list: bool = True) -> list[Reference]:
    lines = read_lines(path) if is_list else [Line(path.stem, read_text(path))]
    return [Reference(line, path, top) for line in lines if not _NO_TEXT.fullmatch(line.text.strip())]


def _files_within(folder: Path) -> Files:
    return {found.path: folder for found in found_within(folder) if not found.problem}


def _text_files(files: Files, recordings: Sequence[Path]) -> list[Path]:
    """Those that bear a recording's name."""
    stems = set(map(stem, recordings))
    return [path for path in files if path.suffix.lower() == ".txt" and stem(path.with_suffix("")) in stems]


def _given(path: Path, recordings: Sequence[Path]) -> list[Reference]:
    if not path.is_dir():
        return _read(path, path.parent)
    files = _files_within(path)
    chosen = list(filter(_is_list, files)) or _text_files(files, recordings)
    return [reference for file in chosen for reference in _read(file, path, _is_list(file))]


def _lying_with(audio: Sequence[Path]) -> Files:
    files: Files = {}
    for path in audio:
        if os.path.isdir(path):
            files |= _files_within(path)
        elif path.name:
            beside = (path.with_suffix(".txt"), path.with_name(f"{path.name}.txt"))
            files |= dict.fromkeys(filter(os.path.isfile, beside), path.parent)
    return files


def _readable(paths: Iterable[Path], files: Files, found: References) -> list[Reference]:
    """Nobody asked for these files, so one that is about something else stops nothing."""
    references = []
    for path in paths:
        try:
            references += _read(path, files[path], _is_list(path))
        except (VoxgateError, OSError) as error:
            log.warning("Not used as references: %s", could_not_run(error))
            found.unreadable.append(path)
    return references


def _unasked(audio: Sequence[Path], recordings: Sequence[Path], found: References) -> list[Reference]:
    """From the lists or, if those name none of the recordings, from the `.txt` file beside each."""
    files, stems = _lying_with(audio), set(map(stem, recordings))
    listed = _readable(filter(_is_list, files), files, found)
    if any(stem(reference.path) in stems for reference in listed):
        return listed
    places, logs = {(path.parent, stem(path)) for path in recordings}, TranscriptLogs()
    beside = [path for path in _text_files(files, recordings) if (path.parent, stem(path.with_suffix(""))) in places]
    found.generated = list(filter(logs.is_unedited, beside))
    return _readable(sorted(set(beside) - set(found.generated)), files, found) or listed


def find_references(given: Path | None, audio: Sequence[Path], recordings: Sequence[Path]) -> References:
    """`given` is a list, or a folder to look in. Without it, any are taken that lie with the `audio`."""
    found = References()
    references = _given(given, recordings) if given else _unasked(audio, recordings, found)
    matched = match(references, recordings, may_move=given is not None)
    texts = defaultdict[Path, dict[Segment, str]](dict)
    for reference, recording in matched.items():
        line = reference.line
        if texts[recording].setdefault(line.segment, line.text).split() != line.text.split():
            raise VoxgateError(f"{recording} has two different references, one in {reference.origin}. Keep one.")
    if given and not texts:
        named = f", such as {references[0].path}," if references else ""
        raise VoxgateError(f"No reference in {given}{named} is for one of the recordings, such as {recordings[0]}.")
    found.texts = dict(texts)
    found.origins = list(dict.fromkeys(reference.origin for reference in references))
    found.unmatched = [reference.line.file for reference in references if reference not in matched]
    return found
