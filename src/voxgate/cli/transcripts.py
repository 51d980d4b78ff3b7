"""A transcript as text, and the file that `--output-dir` gives it."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from voxgate.audio.folders import Recording
from voxgate.errors import VoxgateError, some
from voxgate.runtime import Transcript
from voxgate.runtime.text.subtitles import subtitles
from voxgate.support.terminal import log

_JSON_FIELDS = ("text", "tokens", "stop_reason", "seconds", "warnings")


def render(transcript: Transcript, file: str, form: str) -> str:
    if form == "text":
        return transcript.text
    if form != "json":
        return subtitles(transcript.words or [], form)
    fields = {"file": file} | {name: getattr(transcript, name) for name in _JSON_FIELDS}
    if transcript.words is not None:
        fields["words"] = [asdict(word) | {"text": word.text.strip()} for word in transcript.words]
    return json.dumps(fields)


def to_write(recordings: Sequence[Recording], folder: Path, form: str, skip_existing: bool) -> dict[Path, Recording]:
    """By its output. Nothing tells an earlier transcript from one that somebody has corrected, so none is replaced."""
    taken: dict[str, tuple[Path, Recording]] = {}
    for recording in recordings:
        path = (folder / recording.name).with_suffix(".txt" if form == "text" else f".{form}")
        _, first = taken.setdefault(str(path).casefold(), (path, recording))
        if first.path != recording.path:
            raise VoxgateError(
                f"{first.path} and {recording.path} would both go to {path}. Rename one, or run them apart."
            )
    existing = [str(path) for path, _ in taken.values() if path.exists()]
    if existing and not skip_existing:
        raise VoxgateError(f"{some(existing)} would be replaced. Pass --skip-existing, or give another --output-dir.")
    if existing:
        log.info("Skipping %d of %d recordings, which have a transcript already.", len(existing), len(taken))
    return {path: recording for path, recording in taken.values() if not path.exists()}
