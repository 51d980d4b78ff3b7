"""The files in which people keep reference transcripts: CSV, TSV, JSON Lines and LibriSpeech's lists."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from voxgate.comparison.segments import WHOLE, Segment
from voxgate.errors import VoxgateError
from voxgate.support.settings import parse_object

MAX_BYTES = 1 << 30  # Common Voice's largest table has 0.6 GB
LIBRISPEECH_SUFFIX = ".trans.txt"
# A name counts only if no column has one from an earlier group.
_FILE_COLUMNS = (
    ("file_name", "filename", "file_path", "filepath", "audio_filepath", "audio_path", "audio_file", "wav_filename"),
    ("path",),
    ("file",),
    ("audio", "wav", "recording"),
    ("id",),
)
_TEXT_COLUMNS = (("text", "transcription", "transcript", "sentence", "reference"), ("normalized_text",))
_EXPECTED = "a file column (such as file_name or path) and a text column (such as text, transcription or sentence)"
_SEPARATORS, _TITLE_LINES = "\t,;|", 20
_MOST_SECONDS = 1e9


@dataclass(frozen=True)
class Line:
    file: str  # as it is written there
    text: str
    segment: Segment = WHOLE


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise VoxgateError(f"{path} is past the limit of {MAX_BYTES >> 30} GB for references.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16 with no byte order mark
        raise VoxgateError(f'{path} is not text in UTF-8. Save it so; a spreadsheet calls that "CSV UTF-8".')
    return text


def _column(names: Sequence[str], groups: Iterable[Sequence[str]], where: object) -> int | None:
    plain = [name.strip(' "').lower().replace(" ", "_").replace("-", "_") for name in names]
    for group in groups:
        found = [n for n, name in enumerate(plain) if name in group]
        if len(found) > 1:
            raise VoxgateError(f"{where} has both {names[found[0]]} and {names[found[1]]}. Rename the one not to use.")
        if found:
            return found[0]
    return None


def _columns(names: Sequence[str], where: object) -> tuple[int, int] | None:
    """Those of the file and of the text."""
    file = _column(names, _FILE_COLUMNS, where)
    text = None if file is None else _column(names, _TEXT_COLUMNS, where)
    return None if file is None or text is None else (file, text)


def _seconds(value: object) -> float | None:
    """None unless it is a number from 0 up, with a decimal point or comma."""
    try:
        seconds = float(str(value).replace(",", "."))
    except ValueError:
        return None
    return seconds if 0 <= seconds < _MOST_SECONDS else None


def _segment(offset: object, duration: object, where: str) -> Segment:
    start, length = _seconds(offset), _seconds(duration)
    if offset in (None, ""):
        return Segment(None, length or None)
    if start is None or (length is None and duration not in (None, "")):
        raise VoxgateError(f"{where} must give its offset and its duration in seconds, as numbers from 0 up.")
    return Segment(start, length or None)  # to NeMo, a duration of 0 is the rest of the recording


def _json_lines(path: Path, content: str) -> Iterator[Line]:
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        fields = parse_object(line.encode(), where := f"Line {number} of {path}")
        if not (columns := _columns(list(fields), where)):
            raise VoxgateError(f"{where} lacks {_EXPECTED}.")
        file, text = (list(fields.values())[column] for column in columns)
        file = file.get("path") if isinstance(file, dict) else file  # as the datasets package writes audio
        if not all(isinstance(value, str | int | None) for value in (file, text)):
            raise VoxgateError(f"{where} must give its file and its text as strings.")
        file, text = ("" if value is None else str(value) for value in (file, text))
        yield Line(file, text, _segment(fields.get("offset"), fields.get("duration"), where))


def _header(path: Path, content: str) -> tuple[int, str, list[str]]:
    """How many lines come before its rows, its separator, and its cells. A title may stand above it."""
    for count, line in enumerate(islice(io.StringIO(content), _TITLE_LINES), 1):
        for separator in _SEPARATORS:
            if _columns(cells := line.rstrip("\n").split(separator), path):
                return count, separator, cells
    raise VoxgateError(f"{path} has no header with {_EXPECTED}.")


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _quotes_across_cells(lines: Iterable[str], separator: str, width: int) -> bool:
    """Whether quotes hold a line break or a separator in a table that may have no quoting at all.

    Common Voice's TSV quotes nothing, and its sentences may open a quotation that they never close. But unlike the
    pieces of a quoted text, each of its lines has every cell.
    """
    is_ragged = opens_a_quote = False
    for line in filter(str.strip, lines):
        cells = line.split(separator)
        is_ragged |= len(cells) < width or any(map(str.strip, cells[width:]))
        opens_a_quote |= '"' in line and any(cell.startswith('"') and cell.count('"') % 2 for cell in cells)
    return is_ragged and opens_a_quote


def _table(path: Path, content: str) -> Iterator[Line]:
    skipped, separator, header = _header(path, content)
    file, text = _columns(header, path) or (0, 0)
    offset, duration = (_column(header, [[name]], path) for name in ("offset", "duration"))
    width = max(n for n, name in enumerate(header, 1) if name.strip())

    def lines() -> Iterator[str]:
        return islice(io.StringIO(content), skipped, None)

    is_quoted = separator in ",;" or _quotes_across_cells(lines(), separator, width)
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    rows = csv.reader(lines(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    try:
        for row in (row for row in rows if any(map(str.strip, row))):
            if len(row) <= max(file, text) or any(map(str.strip, row[width:])):
                raise csv.Error(f"it has {len(row)} cells, and the header {width}")
            cells: dict[int | None, str] = {n: _unquoted(cell.strip()) for n, cell in enumerate(row)}
            # In a table, a duration without an offset is a note on the file, in any unit.
            where = f"Line {skipped + rows.line_num} of {path}"
            segment = _segment(cells[offset], cells.get(duration), where) if cells.get(offset) else WHOLE
            yield Line(cells[file], _unquoted(row[text]), segment)
    except csv.Error as error:
        remedy = f"Quote each text that holds {separator!r} or a quote" if is_quoted else "Put each text on one line"
        raise VoxgateError(f"Line {skipped + rows.line_num} of {path} cannot be read: {error}. {remedy}.") from None


def read_lines(path: Path) -> list[Line]:
    content = read_text(path)
    if path.name.lower().endswith(LIBRISPEECH_SUFFIX):
        return [Line(words[0], " ".join(words[1:])) for words in map(str.split, content.split("\n")) if words]
    return list(_json_lines(path, content) if content.lstrip().startswith("{") else _table(path, content))
