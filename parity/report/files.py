"""A report's files, each in a format that a later run can tell from other people's."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from voxgate.parity.report import data, page, text
from voxgate.parity.report.result import Report
from voxgate.support.outputs import Output, claim

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class _Format:
    kind: str
    render: Callable[[Report], str]
    head: bytes  # a pattern for how each such report begins

    def is_own(self, path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(self.head, file.read(_HEAD_BYTES), re.DOTALL))


FORMATS = {
    "json": _Format("a JSON report", data.as_json, rb'\{\s*("verdict": "\w+",\s*)?"passed": (true|false)'),
    "junit": _Format("a JUnit report", data.as_junit, rb'<\?xml.*?<testcase classname="voxgate\.'),
    "markdown": _Format("a Markdown report", text.markdown, rb"### (PASS|FAIL|INCONCLUSIVE|ERROR)[^\n]*\n\nChecked "),
    "html": _Format("an HTML report", page.as_html, rb"<!doctype html>.*?<title>voxgate: "),
}


class ReportFiles:
    def __init__(self, paths: Mapping[str, Path], inputs: Iterable[Path]) -> None:
        """`paths` are by format."""
        formats = [(FORMATS[name], path) for name, path in paths.items()]
        self._outputs = [(Output(path, form.kind, form.is_own), form.render) for form, path in formats]
        claim([output for output, _ in self._outputs], inputs)

    def write(self, report: Report, streams_too: bool = True) -> None:
        for output, render in self._outputs:
            if streams_too or output.path.is_file() or not output.path.exists():
                output.write(render(report).encode())
