"""A comparison for a terminal, as JSON, and as Markdown for a model card."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from voxgate import __version__
from voxgate.comparison import page, summary
from voxgate.comparison.result import ClipDifference, Comparison, Unfinished
from voxgate.support.markup import inert
from voxgate.support.report_files import Format
from voxgate.support.terminal import one_line, write

_CHANGES_SHOWN, _LONGEST_CHANGE = 3, 40
_HEADING = "### Quality of the GGUF files"


def _changes(worst: ClipDifference) -> str:
    changed = [(old, new) for old, new in worst.runs if old != new][:_CHANGES_SHOWN]
    return ", ".join(f"{old[:_LONGEST_CHANGE]!r} to {new[:_LONGEST_CHANGE]!r}" for old, new in changed)


def _examples(found: Comparison) -> Iterator[str]:
    for file in found.files:
        for worst in file.worst_clips[:1]:
            yield f"On {worst.clip}, {file.name} turns {_changes(worst)}."


def show(found: Comparison) -> None:
    console = Console(highlight=False, soft_wrap=True, width=1000)  # never cut a figure to fit
    headings, rows = summary.table(found)
    table = Table(*headings, box=None, pad_edge=False, padding=(0, 2, 0, 0))
    for file, cells in rows:
        table.add_row(*(Text(one_line(cell)) for cell in cells), style=None if file.passed else "red")
    with console.capture() as shown:
        console.print(Text(one_line(summary.title(found)), "bold"))
        console.print(table, soft_wrap=False)
        console.print(Text("\n".join(map(one_line, summary.method(found))) + "\n", "dim"))
        for line in (*summary.findings(found), *_examples(found)):
            console.print(Text(one_line(line)))
        console.print(Text(one_line(summary.headline(found)), "bold green" if found.recommended else "bold red"))
    write(shown.get(), sys.stdout)


def as_json(found: Comparison | Unfinished) -> str:
    if isinstance(found, Unfinished):
        return json.dumps({"recommended": None, "passed": False, "files": [], "error": found.error}, indent=1) + "\n"
    first = {"recommended": found.recommended and found.recommended.name, "passed": found.passed}
    files = [asdict(file) | {"passed": file.passed} for file in found.files]
    last = {"files": files, "notes": list(summary.findings(found)), "error": None, "voxgate": __version__}
    return json.dumps(first | asdict(found) | last, indent=1) + "\n"


def _grid(headings: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows)]


def markdown(found: Comparison | Unfinished) -> str:
    """People publish this, so it quotes no transcript and names no folder."""
    if isinstance(found, Unfinished):
        return f"{_HEADING}\n\nThe comparison did not finish.\n"
    headings, rows = summary.table(found)
    digests = [[inert(name), str(size), f"`{digest}`"] for name, size, digest in summary.digests(found)]
    lines = [_HEADING, "", f"voxgate {__version__} compared {inert(summary.title(found))}.", ""]
    lines += [*_grid(headings, [list(map(inert, cells)) for _, cells in rows]), ""]
    lines += [f"**{inert(summary.headline(found))}.**", ""]
    lines += [f"- {inert(line)}" for line in (*summary.findings(found), *summary.method(found))]
    return "\n".join([*lines, "", *_grid(["file", "bytes", "SHA-256"], digests), ""])


FORMATS = {
    "json": Format("a JSON comparison", as_json, rb'\{\s*"recommended": '),
    "markdown": Format(
        "an unedited Markdown comparison", markdown, rb"### Quality of the GGUF files\n", is_sealed=True
    ),
    "html": Format("an HTML comparison", page.as_html, rb"<!doctype html>.*?<title>voxgate compare: "),
}
