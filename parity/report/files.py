"""A report's files, each in a format that a later run can tell from other people's."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from voxgate.parity.report import data, page, text
from voxgate.support.outputs import Output, claim

Found = TypeVar("Found")
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Format(Generic[Found]):
    kind: str
    render: Callable[[Found], str]
    head: bytes  # a pattern for how each such report begins

    def is_own(self, path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(self.head, file.read(_HEAD_BYTES), re.DOTALL))


FORMATS = {
    "json": Format("a JSON report", data.as_json, rb'\{\s*("verdict": "\w+",\s*)?"passed": (true|false)'),
    "junit": Format("a JUnit report", data.as_junit, rb'<\?xml.*?<testcase classname="voxgate\.'),
    "markdown": Format("a Markdown report", text.markdown, rb"### (PASS|FAIL|INCONCLUSIVE|ERROR)[^\n]*\n\nChecked "),
    "html": Format("an HTML report", page.as_html, rb"<!doctype html>.*?<title>voxgate: "),
}


class ReportFiles(Generic[Found]):
    def __init__(self, known: Mapping[str, Format[Found]], paths: Mapping[str, Path], inputs: Iterable[Path]) -> None:
        """`paths` are by format."""
        formats = [(known[name], path) for name, path in paths.items()]
        self._outputs = [(Output(path, form.kind, form.is_own), form.render) for form, path in formats]
        claim([output for output, _ in self._outputs], inputs)

    def write(self, report: Found, streams_too: bool = True) -> None:
        for output, render in self._outputs:
            if streams_too or output.path.is_file() or not output.path.exists():
                output.write(render(report).encode())
