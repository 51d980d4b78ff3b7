"""The report for a terminal, and as Markdown for a CI summary."""

import re

from rich.console import Console
from rich.table import Table
from rich.text import Text

from voxgate.parity.judging.distances import MARGIN
from voxgate.parity.report import summary
from voxgate.parity.report.result import Report, Status
from voxgate.support.terminal import printable

_STYLES = {Status.FAIL: "bold red", Status.INHERITED: "dim", Status.UNDECIDED: "yellow"}
LEGEND = (
    "Errors are relative L2. `error` is recomputed from the port's own previous gate, and is judged; "
    f"`accumulated` is from the audio. A limit is {MARGIN} times the error of imitated rounding, or the float32 floor."
)


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def show(report: Report) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(Text(_line(summary.title(report)), "bold"))
    headings, rows = summary.table(report)
    if rows:
        table = Table(*headings, box=None, pad_edge=False, padding=(0, 1, 0, 0))
        for result, cells in rows:
            table.add_row(*cells, style=_STYLES.get(result.status))
        Console(highlight=False, width=140).print(table)  # never cut a figure to fit
        console.print(Text(LEGEND, "dim"))
    for remark in summary.remarks(report):
        console.print(Text(_line(remark)))
    console.print(Text("\n" + _line(summary.headline(report)), "bold green" if report.passed else "bold red"))
    for line in summary.explanation(report):
        console.print(Text(_line(line)))
    if not report.passed:
        console.print(Text(f"Reproduce: {_line(report.command)}"))


def _inert(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|~#!$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", _line(text))


def markdown(report: Report) -> str:
    lines = [f"### {_inert(summary.headline(report))}", "", f"Checked {_inert(summary.title(report))}.", ""]
    lines += [f"- {_inert(line)}" for line in (*summary.explanation(report), *summary.remarks(report))]
    headings, rows = summary.table(report)
    if rows:
        grid = [headings, ["---"] * len(headings), *(cells for _, cells in rows)]
        lines += ["", "<details><summary>Every gate</summary>", "", *(f"| {' | '.join(cells)} |" for cells in grid)]
        lines += ["", LEGEND, "", "</details>"]
    if not report.passed:
        lines += ["", "Reproduce:", "", f"    {_line(report.command)}"]
    return "\n".join(lines) + "\n"
