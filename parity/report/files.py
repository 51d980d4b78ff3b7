"""The formats in which a report can be written."""

from voxgate.parity.report import data, page, text
from voxgate.support.report_files import Format

FORMATS = {
    "json": Format("a JSON report", data.as_json, rb'\{\s*("verdict": "\w+",\s*)?"passed": (true|false)'),
    "junit": Format("a JUnit report", data.as_junit, rb'<\?xml.*?<testcase classname="voxgate\.'),
    "markdown": Format(
        "an unedited Markdown report",
        text.markdown,
        rb"### (PASS|FAIL|INCONCLUSIVE|ERROR)[^\n]*\n\nChecked ",
        is_sealed=True,
    ),
    "html": Format("an HTML report", page.as_html, rb"<!doctype html>.*?<title>voxgate: "),
}
