"""Convert, verify and inspect. A `source` is a folder, a hub repo id, a model name or a fixture name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.convert import writer
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.plan import Plan
from voxgate.convert.verify import Verification, verify_file
from voxgate.errors import VoxgateError
from voxgate.files.gguf_file import GgufFile, Strings
from voxgate.fixtures import build as fixtures
from voxgate.fixtures.shapes import SHAPES
from voxgate.support import hub
from voxgate.support.hub import Need
from voxgate.support.settings import Settings

_LONGEST_LISTED = 32


@dataclass(frozen=True)
class Build:
    """How to turn a checkpoint into a file."""

    type: str = "auto"
    type_for: Sequence[str] = ()  # PATTERN=TYPE
    lora: str | None = None
    base: str | None = None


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


def plan(source: str | Path, build: Build | None = None) -> Plan:
    """What `convert` would write, with its exact size. No weights are downloaded."""
    build = build or Build()
    return Plan.make(open_checkpoint(source, build, Need.HEADERS), build.type, build.type_for)


def convert(
    source: str | Path, output: str | Path | None = None, build: Build | None = None, force: bool = False
) -> Path:
    """Write a GGUF file and return its path. `output` is a file or a folder, by default the current one."""
    build = build or Build()
    planned = Plan.make(open_checkpoint(source, build), build.type, build.type_for)
    path = Path(output or ".")
    if path.is_dir() or str(output).endswith("/"):
        path /= planned.file_name
    writer.write(planned, path, force)
    return path


def verify(gguf: str | Path, source: str | Path | None = None, build: Build | None = None) -> Verification:
    """Check a file against the catalog and its digests and, given a source, every tensor, key and token."""
    return verify_file(GgufFile(Path(gguf)), open_checkpoint(source, build) if source else None)


def _shown(value: Any) -> Any:
    if not isinstance(value, Strings | np.ndarray):
        return float(f"{value:.7g}") if type(value) is float else value
    if len(value) > _LONGEST_LISTED:
        return f"({len(value)} entries)"
    return value.tolist() if isinstance(value, np.ndarray) else list(value)


def inspect(gguf: str | Path) -> dict[str, Any]:
    """What a GGUF file is, from its header, as plain JSON values."""
    file = GgufFile(Path(gguf))
    bytes_by_type: Counter[str] = Counter()
    for info in file.tensors.values():
        bytes_by_type[info.type.name] += info.nbytes
    return {
        "file": str(gguf),
        "bytes": file.size,
        "bytes_by_type": dict(bytes_by_type.most_common()),
        "keys": {key: _shown(value) for key, value in file.keys.items()},
        "tensors": [{"name": name, "type": info.type.name, "shape": info.shape} for name, info in file.tensors.items()],
    }
