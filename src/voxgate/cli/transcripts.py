"""A transcript as text, and the file that `--output-dir` gives it."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from voxgate.audio.folders import Found
from voxgate.errors import VoxgateError, some
from voxgate.files.transcript_log import TranscriptLogs, record
from voxgate.runtime import Transcript
from voxgate.runtime.text.subtitles import subtitles
from voxgate.support.outputs import replacing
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


def _by_output(recordings: Sequence[Found], folder: Path, form: str) -> dict[Path, Found]:
    taken: dict[str, tuple[Path, Found]] = {}
    for recording in recordings:
        path = (folder / recording.name).with_suffix(".txt" if form == "text" else f".{form}")
        _, first = taken.setdefault(str(path).casefold(), (path, recording))
        if first.path != recording.path:
            raise VoxgateError(
                f"{first.path} and {recording.path} would both go to {path}. Rename one, or run them apart."
            )
    return dict(taken.values())


def to_write(recordings: Sequence[Found], folder: Path, form: str, skip_existing: bool) -> dict[Path, Found]:
    """By its output. Somebody may have corrected an earlier transcript, so none is replaced."""
    outputs = _by_output(recordings, folder, form)
    existing = dict.fromkeys(filter(os.path.lexists, outputs))
    if existing and not skip_existing:
        raise VoxgateError(
            f"{some(map(str, existing))} would be replaced. Pass --skip-existing, or give another --output-dir."
        )
    logs = TranscriptLogs()
    for path in existing:
        if logs.is_of_another(path, outputs[path].path):
            raise VoxgateError(
                f"{path} was made from another recording than {outputs[path].path}, or from an earlier version of it. "
                "Give another --output-dir, or delete that transcript."
            )
    if existing:
        log.info("Skipping %d of %d recordings, which have a transcript already.", len(existing), len(outputs))
    return {path: recording for path, recording in outputs.items() if path not in existing}


def save(text: str, output: Path, recording: Path) -> None:
    with replacing(output) as partial:
        if os.path.lexists(output):
            raise VoxgateError(f"Something else wrote {output} while voxgate was working, so it was not replaced.")
        partial.write_text(text + "\n", encoding="utf-8")
    record(output, recording)
