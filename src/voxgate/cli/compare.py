"""compare."""

import os
from pathlib import Path
from typing import Any

import click

from voxgate.cli.command import Command
from voxgate.cli.options import (
    PATH,
    build_options,
    engine_options,
    label_options,
    mmproj_option,
    request_options,
    take,
)
from voxgate.request import Request


@click.command(cls=Command)
@click.argument("source")
@click.argument("paths", metavar="[GGUF]...", type=PATH, nargs=-1)
@click.option(
    "--type", "types", multiple=True, metavar="TYPE", help="Convert to this type, and compare it. Repeatable."
)
@click.option("--audio", type=PATH, multiple=True, required=True, metavar="FILE|FOLDER...", help="The recordings.")
@click.option(
    "--references",
    type=PATH,
    metavar="FILE|FOLDER",
    help="True transcripts, in CSV, TSV or JSON Lines.  [default: any that lie with the recordings]",
)
@click.option("--max-wer", type=float, metavar="X", help="Fail a file past this WER against the source, as in 0.01.")
@click.option("--max-kl", type=float, metavar="X", help="Fail a file past this mean KL divergence.")
@mmproj_option
@build_options
@label_options
@request_options
@engine_options
@click.option("--scheduler", metavar="ADDRESS", help="Run the clips on this Dask cluster.")
@click.option("--json", type=PATH, metavar="FILE", help="Write the comparison as JSON,")
@click.option("--markdown", type=PATH, metavar="FILE", help="as Markdown for a model card,")
@click.option("--html", type=PATH, metavar="FILE", help="or as one HTML page.")
def compare(paths: tuple[Path, ...], audio: tuple[Path, ...], **given: Any) -> int:
    """Find the smallest file that still says what its source says."""
    from voxgate.api import Build
    from voxgate.audio.folders import SUFFIXES
    from voxgate.comparison import views
    from voxgate.comparison.compare import compare
    from voxgate.comparison.options import CompareOptions
    from voxgate.comparison.result import Unfinished
    from voxgate.support.report_files import ReportFiles

    # A shell spreads `--audio *.wav` over many arguments.
    more_audio = [path for path in paths if path.suffix.lower() in SUFFIXES or os.path.isdir(path)]
    ggufs = [path for path in paths if path not in more_audio]
    outputs = {name: path for name in views.FORMATS if (path := given.pop(name))}
    build, request = take(Build, given), take(Request, given)
    options = CompareOptions(audio=[*audio, *more_audio], ggufs=ggufs, build=build, request=request, **given)
    files = ReportFiles(views.FORMATS, outputs, [*paths, *audio, *filter(None, [options.references, options.mmproj])])
    with files.running(Unfinished):
        found = compare(options)
    try:
        files.write(found)
    finally:
        views.show(found)
    return 1 if not found.passed else 2 if found.unheard else 0
