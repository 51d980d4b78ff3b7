"""check, reference and kit."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from voxgate.cli.command import Command
from voxgate.cli.options import PATH, options_of, say
from voxgate.convert.options import OF_THE_SOURCE, Build
from voxgate.parity.options import Options
from voxgate.request import Request
from voxgate.support.options import from_keywords


@click.command(cls=Command)
@click.argument("source")
@options_of(Options)
@click.option("--verbose", is_flag=True, help="List every gate, with no runs folded.")
@click.option("--json", type=PATH, metavar="FILE", help="Write the report as JSON,")
@click.option("--junit", type=PATH, metavar="FILE", help="as JUnit XML,")
@click.option("--markdown", type=PATH, metavar="FILE", help="as Markdown,")
@click.option("--html", type=PATH, metavar="FILE", help="or as one HTML page.")
def check(source: str, verbose: bool, **given: Any) -> int:
    """Compare a port with the Hugging Face reference at every gate."""
    paths = {name: path for name in ("json", "junit", "markdown", "html") if (path := given.pop(name))}
    options = from_keywords(Options, given, source=source)
    options.prepare()
    from voxgate.parity.check import check
    from voxgate.parity.report import text
    from voxgate.parity.report.files import FORMATS
    from voxgate.support.report_files import ReportFiles

    files = ReportFiles(FORMATS, paths, options.inputs())
    with files.running(lambda reason: replace(options.report(), error=reason)):
        report = check(options)
    try:
        files.write(report)
    finally:
        text.show(report, verbose)
    return 0 if report.passed else 1


@click.command(cls=Command)
@click.argument("source")
@click.argument("audio", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR")
@options_of(Build, OF_THE_SOURCE)
@options_of(Request)
@options_of(Options, ["inner"])
def reference(source: str, audio: Path, output: Path, inner: tuple[str, ...], **given: Any) -> None:
    """Write the reference's gates, and the samples that it heard, as a dump folder."""
    from voxgate.parity.export import export_reference

    build = Build(**{name: given.pop(name) for name in OF_THE_SOURCE})
    export_reference(source, audio, output, Request(**given), build, inner)
    say(output)


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=PATH)
def kit(folder: Path) -> None:
    """Write a C header and a Python module, with which a port dumps its gates."""
    from voxgate.parity.kit import write_kit

    for path in write_kit(folder):
        say(path)
