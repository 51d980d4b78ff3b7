"""The report for a terminal, and as Markdown for a CI summary."""

import re
import sys
from collections.abc import Iterator
from itertools import groupby

from rich.console import Console
from rich.table import Table
from rich.text import Text

from voxgate.parity.policy import MARGIN
from voxgate.parity.report import summary
from voxgate.parity.result import GateResult, Report, Status, Verdict
from voxgate.support.markup import inert
from voxgate.support.terminal import one_line, write

_STYLES = {Status.FAIL: "bold red", Status.INHERITED: "dim", Status.UNDECIDED: "yellow"}
LEGEND = (
    "Each error is a relative L2 distance, in which every row weighs the same. The one that is judged is `error`, for "
    "which the gate is recomputed from the port's own previous gate. `accumulated` is the error all the way from the "
    f"audio, and stands in for `error` where it is well under the limit. A limit is {MARGIN} times the error of "
    "imitated rounding, or the float32 floor. The `port` columns compare the port with the reference on the file's "
    "weights. The `quantisation` and `file` columns compare those weights with the checkpoint's."
)
_FOLDING = " A run of gates shows only its worst. Pass --verbose to list them all."
_SHORTEST_FOLD = 3
_VERDICT_STYLES = {Verdict.PASS: "bold green", Verdict.INCONCLUSIVE: "bold yellow"}
Row = tuple[GateResult, list[str]]


def _folded(report: Report, rows: list[Row]) -> Iterator[Row]:
    """A run of blocks or steps with the same status becomes one row: that of its worst gate."""
    listed = {fault.gate for fault in report.faults}

    def run_of(numbered: tuple[int, Row]) -> tuple[object, ...]:
        place, (result, _) = numbered
        number = re.search(r"\d+", result.name)
        if not number or result.name in listed:
            return (result.name,)
        return re.sub(r"\d+", "", result.name), result.status, int(number[0]) - place  # constant while none is missing

    for _, group in groupby(enumerate(rows), run_of):
        run = [row for _, row in group]
        if len(run) < _SHORTEST_FOLD:
            yield from run
            continue
        result, cells = max(run, key=lambda row: row[0].severity)
        columns = zip(cells, *(other for _, other in run), strict=True)
        cells = [summary.DIFFERS if summary.DIFFERS in column else column[0] for column in columns]
        last = re.findall(r"\d+", run[-1][0].name)[0]
        yield result, [re.sub(r"\d+", rf"\g<0>-{last}", run[0][0].name), *cells[1:]]


def show(report: Report, verbose: bool = False) -> None:
    console = Console(highlight=False, soft_wrap=True, width=160)  # never cut a figure to fit
    with console.capture() as shown:
        _print(console, report, verbose)
    write(shown.get(), sys.stdout)


def _print(console: Console, report: Report, verbose: bool) -> None:
    console.print(Text(one_line(summary.title(report)), "bold"))
    headings, rows = summary.table(report)
    if rows:
        table = Table(*headings, box=None, pad_edge=False, padding=(0, 1, 0, 0))
        for result, cells in rows if verbose else _folded(report, rows):
            table.add_row(*cells, style=_STYLES.get(result.status))
        console.print(table, soft_wrap=False)
        console.print(Text(LEGEND + ("" if verbose else _FOLDING), "dim"))
    for remark in summary.remarks(report):
        console.print(Text(one_line(remark)))
    console.print(Text("\n" + one_line(summary.headline(report)), _VERDICT_STYLES.get(report.verdict, "bold red")))
    for line in summary.explanation(report):
        console.print(Text(one_line(line)))
    if not report.passed:
        console.print(Text(f"Reproduce: {one_line(report.command)}"))


def markdown(report: Report) -> str:
    lines = [f"### {inert(summary.headline(report))}", "", f"Checked {inert(summary.title(report))}.", ""]
    lines += [f"{inert(line)}\n" for line in summary.explanation(report)]
    lines += [f"- {inert(line)}" for line in summary.remarks(report)]
    headings, rows = summary.table(report)
    if rows:
        grid = [headings, ["---"] * len(headings), *(cells for _, cells in rows)]
        lines += ["", "<details><summary>Every gate</summary>", "", *(f"| {' | '.join(cells)} |" for cells in grid)]
        lines += ["", LEGEND, "", "</details>"]
    if not report.passed:
        lines += ["", "Reproduce:", "", f"    {one_line(report.command)}"]
    return "\n".join(lines) + "\n"
