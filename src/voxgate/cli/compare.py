"""compare."""

import os
from pathlib import Path
from typing import Any

import click

from voxgate.cli.command import Command
from voxgate.cli.options import PATH, options_of
from voxgate.comparison.options import CompareOptions
from voxgate.support.options import from_keywords


@click.command(cls=Command)
@click.argument("source")
@click.argument("paths", metavar="[GGUF]...", type=PATH, nargs=-1)
@options_of(CompareOptions, without=["ggufs"])
@click.option("--json", type=PATH, metavar="FILE", help="Write the comparison as JSON,")
@click.option("--markdown", type=PATH, metavar="FILE", help="as Markdown for a model card,")
@click.option("--html", type=PATH, metavar="FILE", help="or as one HTML page.")
def compare(source: str, paths: tuple[Path, ...], audio: tuple[Path, ...], **given: Any) -> int:
    """Find the smallest file that still says what its source says."""
    from voxgate.audio.folders import SUFFIXES
    from voxgate.comparison import views
    from voxgate.comparison.compare import compare
    from voxgate.comparison.result import Unfinished
    from voxgate.support.report_files import ReportFiles

    # A shell spreads `--audio *.wav` over many arguments.
    more_audio = [path for path in paths if path.suffix.lower() in SUFFIXES or os.path.isdir(path)]
    ggufs = [path for path in paths if path not in more_audio]
    outputs = {name: path for name in views.FORMATS if (path := given.pop(name))}
    options = from_keywords(CompareOptions, given | {"audio": [*audio, *more_audio], "ggufs": ggufs}, source=source)
    files = ReportFiles(views.FORMATS, outputs, [*paths, *audio, *filter(None, [options.references, options.mmproj])])
    with files.running(Unfinished):
        found = compare(options)
    try:
        files.write(found)
    finally:
        views.show(found)
    return 1 if not found.passed else 2 if found.unheard else 0
