"""Find a build of llama.cpp: its multimodal library, and the headers that it was built from."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from voxgate.errors import VoxgateError

_HEADERS = ("ggml.h", "ggml-backend.h", "llama.h", "mtmd.h")  # each needs only those before it
_LIBRARY_FOLDERS = (".", "lib", "lib64", "bin", "build/bin", "../lib", "../lib64")
_HEADER_FOLDERS = (".", "include", "ggml/include", "tools/mtmd")  # of an installation, or of a source tree


@dataclass(frozen=True)
class LlamaBuild:
    library: Path
    headers: tuple[Path, ...]


def _default_folder() -> Path:
    if program := shutil.which("llama-mtmd-cli"):
        return Path(program).resolve().parent
    if (package := find_spec("llama_cpp")) and package.origin:
        return Path(package.origin).parent
    raise VoxgateError(
        "Found no llama.cpp: llama-mtmd-cli is not on PATH, and llama-cpp-python is not installed. "
        "Give --llama-lib the folder that holds libmtmd."
    )


def _library(folder: Path) -> Path:
    patterns = ("libmtmd.so", "libmtmd.dylib", "libmtmd.so.*")
    for found in (path for place in _LIBRARY_FOLDERS for name in patterns for path in (folder / place).glob(name)):
        return found.parent.resolve() / found.name
    raise VoxgateError(
        f"Found no libmtmd in or beside {folder}. Give --llama-lib a build of llama.cpp with shared libraries."
    )


def _headers(library: Path) -> tuple[Path, ...]:
    """All from one root, since those of two builds would not agree."""
    for root in library.parents[:3]:
        places = [root / folder for folder in _HEADER_FOLDERS]
        found = [next((place / name for place in places if (place / name).is_file()), None) for name in _HEADERS]
        if all(found):
            return tuple(filter(None, found))
    raise VoxgateError(
        f"Found {library}, but not its headers, from which voxgate reads its structs. "
        f"Put that very build's {', '.join(_HEADERS)} in {library.parent / 'include'}."
    )


def find_build(folder: Path | None) -> LlamaBuild:
    library = _library(folder or _default_folder())
    return LlamaBuild(library, _headers(library))
