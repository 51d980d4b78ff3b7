"""convert, verify, inspect and fixture."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from voxgate.cli.options import PATH, build_options, say, source_options
from voxgate.support.terminal import write


@click.command()
@click.argument("source")
@click.option("-o", "--output", metavar="FILE", help="A file or a folder.  [default: <Model-Name>-<TYPE>.gguf]")
@build_options
@click.option("--dry-run", is_flag=True, help="Print the plan and the exact size, and write nothing.")
@click.option("--force", is_flag=True, help="Replace a different file of that name.")
def convert(source: str, output: str | None, dry_run: bool, force: bool, **build: Any) -> None:
    """Convert a checkpoint to GGUF, and print the file's path."""
    from voxgate import api

    if not dry_run:
        say(api.convert(source, output, api.Build(**build), force))
        return
    plan = api.plan(source, api.Build(**build))
    for name, info in plan.tensors.items():
        tensor = plan.checkpoint.tensors[name]
        origin = ", ".join(filter(None, [tensor.name and f"{tensor.name} ({tensor.dtype})", tensor.transform]))
        say(f"{name:<36} {'x'.join(map(str, info.shape)):<12} {info.type.name:<5} {origin}")
    say(f"{output or plan.file_name}: {len(plan.tensors)} tensors, {plan.size} bytes ({plan.size / 1e9:.2f} GB)")


@click.command()
@click.argument("gguf", type=PATH)
@click.option("--source", metavar="SOURCE", help="Also compare every tensor, key and token with this checkpoint.")
@source_options
def verify(gguf: Path, source: str | None, **build: Any) -> int:
    """Check a GGUF file against the catalog and its own digests."""
    from voxgate import api

    if not source and any(build.values()):
        raise click.UsageError("--lora and --base need --source.")
    result = api.verify(gguf, source, api.Build(**build))
    for finding in result.findings:
        say(finding.message)
    if count := len(result.findings):
        say(f"FAIL: {gguf} has {count} fault{'s' * (count > 1)}. Fetch or convert it again.")
        return 1
    proofs = [
        "the catalog",
        *["their digests"] * result.digests_checked,
        *([f"{source}, as do the keys and tokens"] if source else []),
    ]
    say(f"PASS: {result.tensors} tensors match {' and '.join(proofs)}.")
    if not (source or result.digests_checked):
        say("The file has no digests, so only --source can prove its values.")
    return 0


@click.command()
@click.argument("gguf", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every tensor.")
def inspect(gguf: Path, as_json: bool) -> None:
    """Show what a GGUF file is."""
    from voxgate import api

    found = api.inspect(gguf)
    if as_json:
        write(json.dumps(found, indent=1) + "\n", sys.stdout)
        return
    types = ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in found["bytes_by_type"].items())
    say(f"{gguf}: {found['bytes']} bytes, {len(found['tensors'])} tensors ({types})")
    for key, value in found["keys"].items():
        say(f"{key:<56} {', '.join(map(str, value)) if isinstance(value, list) else value}")


@click.command()
@click.argument("name")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Of the random weights.")
def fixture(name: str, folder: Path, seed: int) -> None:
    """Write a stand-in checkpoint, or the probe clips.

    NAME is tiny-, wide-, speaking- or full- with 2507 or 2602; trained-2507; or clips.
    """
    from voxgate.fixtures.build import build

    say(build(name, folder, seed))
