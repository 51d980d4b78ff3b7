"""A hidden list, in each folder that `--output-dir` writes to, of which recording each transcript there came from."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from voxgate.support.cache import digest_content

_NAME = ".voxgate-transcripts"


@dataclass(frozen=True)
class _Entry:
    name: str
    transcript: str  # its digest, as it was written
    recording: str | None  # its digest; a pipe has none


def _digest(path: Path) -> str | None:
    with suppress(OSError):
        return digest_content(path) if os.path.isfile(path) else None
    return None


def _entries(folder: Path) -> dict[str, _Entry]:
    entries = {}
    for line in (folder / _NAME).read_bytes().splitlines() if os.path.isfile(folder / _NAME) else ():
        with suppress(ValueError, TypeError):  # a run that was killed may leave half a line
            entry = _Entry(**json.loads(line))
            entries[entry.name] = entry
    return entries


def record(transcript: Path, recording: Path) -> None:
    entry = _Entry(transcript.name, digest_content(transcript), _digest(recording))
    with transcript.with_name(_NAME).open("a") as log:
        log.write(json.dumps(asdict(entry)) + "\n")


class TranscriptLogs:
    """Reads each folder's list once."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[str, _Entry]] = {}

    def _entry(self, transcript: Path) -> _Entry | None:
        if transcript.parent not in self._by_folder:
            self._by_folder[transcript.parent] = _entries(transcript.parent)
        return self._by_folder[transcript.parent].get(transcript.name)

    def is_unedited(self, transcript: Path) -> bool:
        """Whether voxgate wrote it, and nobody has corrected it since."""
        entry = self._entry(transcript)
        return entry is not None and entry.transcript == _digest(transcript)

    def is_of_another(self, transcript: Path, recording: Path) -> bool:
        entry = self._entry(transcript)
        return entry is not None and _digest(recording) not in (entry.recording, None)
