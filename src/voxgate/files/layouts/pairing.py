"""Find the mmproj that belongs to a llama.cpp text model."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from voxgate.errors import VoxgateError, some
from voxgate.files.gguf_file import GgufFile
from voxgate.files.layouts.llama_cpp import LlamaCppLayout
from voxgate.files.stamps import AUDIO_SIDE_KEY
from voxgate.support.terminal import log


def twin_path(text: Path) -> Path:
    """Where voxgate writes it."""
    return text.with_name(f"mmproj-{text.name}")


def _are_of_two_models(*halves: GgufFile) -> bool:
    return len({str(half.keys[AUDIO_SIDE_KEY]) for half in halves if AUDIO_SIDE_KEY in half.keys}) > 1


def _fitting(text: GgufFile, paths: Iterable[Path]) -> Iterator[GgufFile]:
    for path in paths:
        with suppress(VoxgateError, OSError):  # a neighbour may be anything, such as half a download
            file = GgufFile(path)
            if LlamaCppLayout.of(text, file) and not _are_of_two_models(text, file):
                yield file


def find_mmproj(text: GgufFile) -> GgufFile:
    if twin_path(text.path).is_file():
        twin = GgufFile(twin_path(text.path))
        if not _are_of_two_models(text, twin):
            return twin
    beside = sorted(path for path in text.path.parent.iterdir() if path.suffix.lower() == ".gguf" and path.is_file())
    named = [path for path in beside if "mmproj" in path.name.lower()]
    found = list(_fitting(text, named)) or list(_fitting(text, (path for path in beside if path != text.path)))
    if len(found) == 1:
        log.info("Using %s as the mmproj of %s.", found[0].path.name, text.path.name)
        return found[0]
    names = some(file.path.name for file in found)
    problem = f"several beside it would fit ({names})" if found else "none beside it belongs to it"
    raise VoxgateError(f"{text.path} is a llama.cpp text model, which needs its mmproj, and {problem}. Give --mmproj.")
