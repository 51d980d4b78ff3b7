"""The files that a check or a comparison converts for itself, kept in the cache."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from voxgate import api, convert
from voxgate.convert.build import labelled, layout_for
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.writer import write
from voxgate.errors import VoxgateError
from voxgate.files.model_files import ModelFiles
from voxgate.support import cache

_LIBRARIES = ("gguf", "ml-dtypes", "numpy", "transcribe-cpp")  # the last has ggml's quantiser


def open_for_converting(source: str | Path, build: api.Build, files: Sequence[api.Build]) -> Checkpoint:
    """Open a checkpoint from which these files will be converted."""
    return api.open_for_writing(source, build, files, f"{cache.root()}/")


def converted(checkpoint: Checkpoint, build: api.Build) -> ModelFiles:
    checkpoint = labelled(build, checkpoint)
    converter = cache.digest_code(Path(convert.__file__).parent)
    libraries = list(map(version, _LIBRARIES))
    identity = [source and replace(source, folder=Path()) for source in (checkpoint.source, checkpoint.base)]
    choices = build.type.upper(), list(build.type_for), layout_for(build, checkpoint.hp.family)
    key = cache.digest(libraries, converter, checkpoint.files.digest, identity, checkpoint.card, choices)
    entry = cache.entry("gguf", key, lambda folder: write([api.plan_for(checkpoint, build)], folder))
    main = min(entry.glob("*.gguf"), key=lambda path: len(path.name))  # an mmproj's name is longer
    return ModelFiles.open(main)


def require_layout(files: ModelFiles, layout: str | None) -> ModelFiles:
    """`layout` is the port's, if it reads only one."""
    if layout not in (None, files.layout.name):
        raise VoxgateError(
            f"This port reads {layout}'s layout, and {files.main.path.name} is in {files.layout.name}'s. "
            f"Convert with --layout {layout}."
        )
    return files
