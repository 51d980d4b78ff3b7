"""convert, verify, inspect and fixture."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from voxgate.cli.command import Command
from voxgate.cli.options import PATH, options_of, say
from voxgate.convert.options import OF_THE_SOURCE, TYPES_HELP, Build
from voxgate.errors import VoxgateError, could_not_run
from voxgate.parity.options import Options
from voxgate.support.terminal import log, write

if TYPE_CHECKING:
    from voxgate.convert.plan import Plan
    from voxgate.convert.verify import Verification


def _show_plan(plan: "Plan", output: str | None) -> None:
    for path, file in plan.by_path(output).items():
        for name, info in file.tensors.items():
            tensor = plan.sources[name]
            origin = ", ".join(filter(None, [tensor.name and f"{tensor.name} ({tensor.dtype})", tensor.transform]))
            say(f"{name:<36} {'x'.join(map(str, info.shape)):<12} {info.type.name:<5} {origin}")
        say(f"{path}: {len(file.tensors)} tensors, {file.size} bytes ({file.size / 1e9:.2f} GB)")


@click.command(cls=Command)
@click.argument("source")
@click.option("-o", "--output", metavar="FILE", help="A file or a folder.  [default: <Model-Name>-<TYPE>.gguf]")
@click.option("--type", "types", multiple=True, default=["auto"], metavar="TYPE", help=f"{TYPES_HELP} Repeatable.")
@options_of(Build, without=["type"])
@click.option("--dry-run", is_flag=True, help="Print the plan and the exact size, and write nothing.")
@click.option("--force", is_flag=True, help="Replace a different file of that name.")
def convert(source: str, output: str | None, types: tuple[str, ...], dry_run: bool, force: bool, **build: Any) -> None:
    """Convert a checkpoint to GGUF, and print each file's path."""
    from voxgate import api

    if dry_run:
        for kind in types:
            _show_plan(api.plan(source, Build(kind, **build)), output)
        return
    for path in api.convert_all(source, output, Build(**build), force, types):
        say(path)


def _show_verification(gguf: Path, source: str | None, result: "Verification") -> None:
    for finding in result.findings:
        say(finding.message)
    if count := len(result.findings):
        say(f"FAIL: {gguf} has {count} fault{'s' * (count > 1)}. Fetch or convert it again.")
        return
    if not result.has_known_layout:
        say(f"PASS: {gguf}: it holds each of the {result.tensors} tensors of {source}, exactly or rounded.")
        say("Its layout is not one that voxgate knows, so its keys and its vocabulary were not checked.")
        for note in result.notes:
            say(note)
        return
    proofs = [
        "the catalog",
        *["their digests"] * result.digests_checked,
        *([f"{source}, as do the keys and tokens"] if source else []),
    ]
    say(f"PASS: {gguf}: {result.tensors} tensors match {' and '.join(proofs)}.")
    if not (source or result.digests_checked):
        say("Another tool wrote it, with no digests, so only --source can prove its values.")


@click.command(cls=Command)
@click.argument("ggufs", metavar="GGUF...", type=PATH, nargs=-1, required=True)
@options_of(Options, ["mmproj"])
@click.option(
    "--source",
    metavar="SOURCE",
    help="Also compare every tensor, key and token with this checkpoint. The file may then be in any layout.",
)
@options_of(Build, OF_THE_SOURCE)
def verify(ggufs: tuple[Path, ...], mmproj: Path | None, source: str | None, **build: Any) -> int:
    """Check GGUF files against the catalog and their own digests."""
    from voxgate import api
    from voxgate.files.model_files import main_files

    if not source and any(build.values()):
        raise click.UsageError("--lora and --base need --source.")
    checkpoint = api.open_checkpoint(source, Build(**build)) if source else None
    status = 0
    for gguf in main_files(ggufs, mmproj):
        try:
            result = api.verify_against(gguf, checkpoint, mmproj)
        except (VoxgateError, OSError) as error:
            log.error("Error: %s", could_not_run(error))
            status = 2
            continue
        _show_verification(gguf, source, result)
        status = max(status, 0 if result.passed else 1)
    return status


def _show_file(found: dict[str, Any]) -> None:
    types = ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in found["bytes_by_type"].items())
    say(f"{found['file']}: {found['bytes']} bytes, {len(found['tensors'])} tensors ({types})")
    for key, value in found["keys"].items():
        say(f"{key:<56} {', '.join(map(str, value)) if isinstance(value, list) else value}")


@click.command(cls=Command)
@click.argument("gguf", type=PATH)
@options_of(Options, ["mmproj"])
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every tensor.")
def inspect(gguf: Path, mmproj: Path | None, as_json: bool) -> None:
    """Show what a GGUF file is."""
    from voxgate.files.inspection import inspect

    found = inspect(gguf, mmproj)
    if as_json:
        write(json.dumps(found, indent=1) + "\n", sys.stdout)
        return
    _show_file(found)
    if found["mmproj"]:
        say("")
        _show_file(found["mmproj"])


@click.command(cls=Command)
@click.argument("name")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Of the random weights.")
def fixture(name: str, folder: Path, seed: int) -> None:
    """Write a stand-in checkpoint, or the probe clips.

    NAME is sharp-, tiny-, wide-, speaking- or full- with 2507 or 2602; trained-2507; llama-2507; or clips.
    """
    from voxgate.fixtures.build import build

    say(build(name, folder, seed))
