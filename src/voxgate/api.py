"""Convert, verify and inspect. A `source` is a folder, a hub repo id, a model name or a fixture name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from voxgate.convert import writer
from voxgate.convert.build import labelled, layout_for
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.matching.proving import prove
from voxgate.convert.options import Build as Build
from voxgate.convert.plan import Plan
from voxgate.convert.verify import Verification, verify_files
from voxgate.errors import VoxgateError
from voxgate.files.inspection import inspect as inspect
from voxgate.files.model_files import ModelFiles, has_an_unknown_layout
from voxgate.fixtures import build as fixtures
from voxgate.fixtures.shapes import SHAPES
from voxgate.support import disks, downloads, hub
from voxgate.support.hub import Need
from voxgate.support.settings import Settings
from voxgate.support.terminal import log


def locate(source: str | Path, need: Need = Need.WEIGHTS) -> hub.Source:
    """A folder on disk wins over a name."""
    if str(source) in SHAPES and not Path(source).is_dir():
        return hub.Source(fixtures.cached(str(source)), str(source))
    return hub.locate(str(source), need)


def open_checkpoint(source: str | Path, build: Build | None = None, need: Need = Need.WEIGHTS) -> Checkpoint:
    build = build or Build()
    model = locate(source, need)
    if not (model.folder / hub.ADAPTER_CONFIG).exists() or any(model.folder.glob("model*.safetensors")):
        adapter = locate(build.lora, need) if build.lora else None
        if not adapter and (model.folder / hub.ADAPTER_WEIGHTS).exists():
            raise VoxgateError(
                f"{source} holds both a model and a LoRA adapter. Name it with --lora too to merge them, "
                "or move the adapter away if the model has it merged already."
            )
        return Checkpoint.open(model, adapter, locate(build.base, Need.SETTINGS) if build.base else None)
    if build.lora:
        raise VoxgateError(f"{source} is itself a LoRA adapter, and voxgate merges one. Name its model with --base.")
    if build.base:
        return Checkpoint.open(locate(build.base, need), model)
    config = Settings.read(model.folder / hub.ADAPTER_CONFIG)
    try:
        named, revision = config.typed("base_model_name_or_path", str), config.get("revision")
        base = locate(f"{named}@{revision}" if revision and not Path(named).is_dir() else named, need)
    except VoxgateError as error:
        raise VoxgateError(f"{error} {source} is a LoRA adapter: name its model with --base.") from None
    return Checkpoint.open(base, model)


def plan_for(checkpoint: Checkpoint, build: Build) -> Plan:
    return Plan.make(labelled(build, checkpoint), build.type, build.type_for, layout_for(build, checkpoint.hp.family))


def open_for_writing(source: str | Path, build: Build, files: Sequence[Build], output: str | Path | None) -> Checkpoint:
    """Open a checkpoint. Its weights are downloaded only if there is room for them and for the `files` in `output`."""
    checkpoint = open_checkpoint(source, build, Need.HEADERS)
    if checkpoint.missing_bytes is None:
        return checkpoint
    plans = [plan_for(checkpoint, one) for one in files]
    sizes = {path: file.size for planned in plans for path, file in planned.by_path(output).items()}
    disks.require_room([downloads.room_for(checkpoint.missing_bytes), *writer.room_for(sizes)])
    return open_checkpoint(source, build)


def plan(source: str | Path, build: Build | None = None) -> Plan:
    """What `convert` would write, with its exact size. No weights are downloaded."""
    return plan_for(open_checkpoint(source, build, Need.HEADERS), build or Build())


def convert_all(
    source: str | Path,
    output: str | Path | None = None,
    build: Build | None = None,
    force: bool = False,
    types: Sequence[str] = (),
) -> list[Path]:
    """Like `convert`, in each of `types` from one reading of the source. Each mmproj's path follows its model's."""
    build = build or Build()
    builds = [replace(build, type=kind) for kind in types or [build.type]]
    checkpoint = open_for_writing(source, build, builds, output)
    every_plan = (plan_for(checkpoint, one) for one in builds)
    plans = list({planned.file_name: planned for planned in every_plan}.values())
    if len({path for planned in plans for path in planned.by_path(output)}) < len(plans) * len(plans[0].files):
        raise VoxgateError(f"Several types cannot go to the one file {output}. Give -o a folder, as in {output}/.")
    paths = writer.write(plans, output, force)
    for departure in plans[0].layout.departures():
        log.warning("%s", departure)
    return paths


def convert(
    source: str | Path, output: str | Path | None = None, build: Build | None = None, force: bool = False
) -> Path:
    """Write a GGUF file and return its path. `output` is a file or a folder, by default the current one.

    In llama.cpp's layout that is the text model, and its mmproj lies beside it.
    """
    return convert_all(source, output, build, force)[0]


def verify(
    gguf: str | Path, source: str | Path | None = None, build: Build | None = None, mmproj: str | Path | None = None
) -> Verification:
    """Check a file against the catalog and its digests and, given a source, every tensor, key and token."""
    return verify_against(Path(gguf), open_checkpoint(source, build) if source else None, mmproj)


def verify_against(gguf: Path, checkpoint: Checkpoint | None, mmproj: str | Path | None = None) -> Verification:
    """In a layout that voxgate does not know, the tensors are matched with the checkpoint's by their values."""
    if checkpoint and not mmproj and has_an_unknown_layout(gguf):
        return prove(gguf, checkpoint).verification
    return verify_files(ModelFiles.open(gguf, mmproj), checkpoint)
