"""`voxgate.check` and `voxgate.compare`. Their keywords are the command's options, as in `max_tokens=12`."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from voxgate.comparison.options import CompareOptions
from voxgate.errors import VoxgateError
from voxgate.parity.options import Options
from voxgate.parity.result import Report
from voxgate.support.options import from_keywords

if TYPE_CHECKING:
    from voxgate.comparison.result import Comparison

Recording = str | os.PathLike[str] | bytes | BinaryIO


def _saved(recording: Recording, folder: Path, number: int) -> Path:
    """A file object keeps its name."""
    if isinstance(recording, str | os.PathLike):
        return Path(recording)
    content = recording.read() if hasattr(recording, "read") else recording
    if not isinstance(content, bytes | bytearray):
        raise VoxgateError("audio takes paths, the bytes of a file, or a file that was opened with 'rb'.")
    name = getattr(recording, "name", None)
    path = folder / str(number) / (Path(name).name if isinstance(name, str) else f"audio-{number}")
    path.parent.mkdir()
    path.write_bytes(content)
    return path


@contextmanager
def _as_paths(audio: Any) -> Iterator[list[Path]]:
    is_one = isinstance(audio, str | os.PathLike | bytes | bytearray) or hasattr(audio, "read")
    with tempfile.TemporaryDirectory(prefix="voxgate-") as folder:
        yield [_saved(one, Path(folder), number) for number, one in enumerate([audio] if is_one else audio, 1)]


def check(source: str | Path, audio: Recording | Iterable[Recording] = (), **options: Any) -> Report:
    """Compare a port with the reference at every gate. Raises `VoxgateError` only if that could not be done."""
    with _as_paths(audio) as paths:
        asked = from_keywords(Options, options | {"audio": paths}, source=source)
        asked.prepare()
        from voxgate.parity.check import check

        return check(asked)


def compare(
    source: str | Path,
    ggufs: str | Path | Iterable[str | Path] = (),
    *,
    audio: Recording | Iterable[Recording],
    **options: Any,
) -> "Comparison":
    """Find the smallest file that says what its source says. Raises `VoxgateError` only if that could not be done."""
    from voxgate.comparison.compare import compare

    with _as_paths(audio) as paths:
        given = {"audio": paths, "ggufs": ggufs} if ggufs else {"audio": paths}
        return compare(from_keywords(CompareOptions, options | given, source=source))
