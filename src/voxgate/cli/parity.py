"""check, reference and kit."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from voxgate.cli.command import Command
from voxgate.cli.options import (
    PATH,
    TYPES_HELP,
    build_options,
    engine_options,
    inner_option,
    mmproj_option,
    request_options,
    say,
    source_options,
    take,
)
from voxgate.request import Request


@click.command(cls=Command)
@click.argument("source")
@click.option("--gguf", type=PATH, metavar="FILE", help="Check this file, and do not convert one.")
@mmproj_option
@click.option("--type", default="auto", metavar="TYPE", help=TYPES_HELP)
@build_options
@click.option("--audio", type=PATH, multiple=True, metavar="FILE", help="Repeatable.  [default: the two probe clips]")
@request_options
@engine_options
@click.option(
    "--run",
    metavar="COMMAND",
    help="Run your port on each clip, with no shell: 'my-port {gguf} {audio} {dump}'. "
    "It may also hold {mmproj}, {model}, {language}, {delay_ms}, {feed_samples} and {max_tokens}.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=1800,
    metavar="SECONDS",
    help="For each run of that command.  [default: 1800]",
)
@click.option("--thorough", is_flag=True, help="Add other delays and feeds, exactly 30 s, and 44.1 kHz stereo.")
@click.option("--candidate", type=PATH, metavar="DIR", help="Judge a port's dump folder, and run nothing.")
@click.option(
    "--arithmetic",
    metavar="A",
    help="How the port rounds: f32, ggml, ggml-arm, f16 or bf16; or enc=A,dec=A.  "
    "[default: ggml for the two engines and transcribe.cpp's dumps, otherwise f32]",
)
@click.option("--allow", multiple=True, metavar="CAUSE", help="Accept these faults, such as 'padding-*'. Repeatable.")
@click.option("--tolerances", type=PATH, metavar="FILE", help="Further bounds for each gate: max_abs and mean_abs.")
@click.option("--gate", multiple=True, metavar="PATTERN", help="Judge only these gates, such as 'enc.*'. Repeatable.")
@inner_option
@click.option("--screen/--no-screen", default=True, help="Look for known faults below the rounding noise.")
@click.option(
    "--shortcuts/--no-shortcuts", default=True, help="Without them, every gate is isolated and gets its full limit."
)
@click.option("--verbose", is_flag=True, help="List every gate, with no runs folded.")
@click.option("--json", type=PATH, metavar="FILE", help="Write the report as JSON,")
@click.option("--junit", type=PATH, metavar="FILE", help="as JUnit XML,")
@click.option("--markdown", type=PATH, metavar="FILE", help="as Markdown,")
@click.option("--html", type=PATH, metavar="FILE", help="or as one HTML page.")
def check(verbose: bool, **given: Any) -> int:
    """Compare a port with the Hugging Face reference at every gate."""
    from voxgate.api import Build
    from voxgate.parity.options import Options

    paths = {name: path for name in ("json", "junit", "markdown", "html") if (path := given.pop(name))}
    options = Options(build=take(Build, given), request=take(Request, given), **given)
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
@source_options
@request_options
@inner_option
def reference(source: str, audio: Path, output: Path, inner: tuple[str, ...], **given: Any) -> None:
    """Write the reference's gates, and the samples that it heard, as a dump folder."""
    from voxgate.api import Build
    from voxgate.parity.export import export_reference

    export_reference(source, audio, output, take(Request, given), Build(**given), inner)
    say(output)


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=PATH)
def kit(folder: Path) -> None:
    """Write a C header and a Python module, with which a port dumps its gates."""
    from voxgate.parity.kit import write_kit

    for path in write_kit(folder):
        say(path)
