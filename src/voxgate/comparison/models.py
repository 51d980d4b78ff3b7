"""The files of a comparison: the source with nothing rounded, and each candidate."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from voxgate import api, convert
from voxgate.comparison.content import Content
from voxgate.comparison.options import CompareOptions
from voxgate.comparison.result import Identity
from voxgate.conversions import converted, require_layout
from voxgate.convert.build import labelled
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.verify import verify_files
from voxgate.errors import VoxgateError, some
from voxgate.files.gguf_file import Keys
from voxgate.files.model_files import ModelFiles, main_files
from voxgate.model.catalog import catalog
from voxgate.support import cache
from voxgate.support.hub import run_folder
from voxgate.support.snapshots import reading


def unrounded(build: api.Build, type_for: Sequence[str] = ()) -> api.Build:
    return replace(build, type="auto", type_for=type_for, layout=None, unpooled=False)


def exact_source(checkpoint: Checkpoint, build: api.Build) -> ModelFiles:
    """In the checkpoint's own types, but for merged weights, whose update can be smaller than BF16's last digit."""
    entries = (entry for entry in catalog(checkpoint.hp) if entry.role.is_matrix)
    merged = [entry.name for entry in entries if "LoRA" in checkpoint.tensors[entry.name].transform]
    # A block's ffn.gate and ffn.up must have one type.
    patterns = (name.replace(".ffn.gate.", ".ffn.[gu]*.").replace(".ffn.up.", ".ffn.[gu]*.") for name in merged)
    exact = [f"{pattern}=f32" for pattern in dict.fromkeys(patterns)]
    return converted(checkpoint, unrounded(build, exact))


def _require_comparable(files: ModelFiles, source: ModelFiles) -> None:
    hp, path = files.hyperparameters(), files.main.path
    files.require_sound(hp)
    own, wanted = (list(model.main.keys[Keys.Tokenizer.LIST]) for model in (files, source))
    if hp.family != source.layout.family or own != wanted:
        raise VoxgateError(
            f"{path} is of another family or vocabulary than the source, so its steps cannot be compared."
        )


def builds(options: CompareOptions, layout: str | None) -> list[api.Build]:
    """Of the files to convert. `layout` is the engine's, if it reads only one."""
    kinds = dict.fromkeys(kind.upper() for kind in options.types)
    return [replace(options.build, type=kind, layout=options.build.layout or layout) for kind in kinds]


def candidates(
    options: CompareOptions, checkpoint: Checkpoint, source: ModelFiles, layout: str | None
) -> Iterator[Content]:
    for path in main_files([Path(path) for path in options.ggufs], options.mmproj):
        with reading([path]):
            files = require_layout(ModelFiles.open(path, options.mmproj), layout)
            _require_comparable(files, source)
            content = Content.of(*files.paths)
        yield content
    for build in builds(options, layout):
        yield Content.of(*require_layout(converted(checkpoint, build), layout).paths)


def mismatch(files: ModelFiles, content: Content, checkpoint: Checkpoint, source: Content) -> str | None:
    """A base model's file may agree with its fine-tune on a few clips, and must not be shipped in its place."""

    def write(folder: Path) -> None:
        first = some((finding.message for finding in verify_files(files, checkpoint).findings), most=1)
        for path in files.paths:  # it may go into a model card
            first = first.replace(str(path), path.name)
        (folder / "finding").write_text(first, encoding="utf-8")

    key = cache.digest(cache.digest_code(Path(convert.__file__).parent), content.digest, source.digest)
    return (cache.entry("verified", key, write) / "finding").read_text(encoding="utf-8") or None


def source_name(checkpoint: Checkpoint, build: api.Build) -> str:
    source = labelled(build, checkpoint).source
    return source.name if run_folder(source.folder) == source.folder else f"{source.name} ({source.folder.name})"


def identities(content: Content) -> list[Identity]:
    """SHA-256 takes several times as long as the content's own digest, so it is cached under that."""

    def write(folder: Path) -> None:
        for n, path in enumerate(content.paths):
            with path.open("rb") as file:
                (folder / str(n)).write_text(hashlib.file_digest(file, "sha256").hexdigest())

    folder = cache.entry("sha256", content.digest, write)
    return [
        Identity(path.name, path.stat().st_size, (folder / str(n)).read_text()) for n, path in enumerate(content.paths)
    ]
