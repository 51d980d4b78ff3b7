"""Find a build of llama.cpp: its multimodal library, and the headers that it was built from."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from voxgate.errors import VoxgateError

# Each header needs only those before it.
_GGML_HEADERS, _LLAMA_HEADERS = ("ggml.h", "ggml-backend.h"), ("llama.h", "mtmd.h")
_LIBRARY_FOLDERS = (".", "lib", "lib64", "bin", "build/bin", "../lib", "../lib64")
_HEADER_FOLDERS = (".", "include", "ggml/include", "tools/mtmd")  # of an installation, or of a source tree


@dataclass(frozen=True)
class LlamaBuild:
    library: Path
    headers: tuple[Path, ...]
    backends: Path  # the folder from which ggml loads them
    ggml: Path  # the folder of ggml's own libraries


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
        # Homebrew's shared lib folder holds only links into each formula's own.
        return found.resolve() if "Cellar" in found.resolve().parts else found.parent.resolve() / found.name
    raise VoxgateError(
        f"Found no libmtmd in or beside {folder}. Give --llama-lib a build of llama.cpp with shared libraries."
    )


def _headers(root: Path, names: Sequence[str]) -> tuple[Path, ...]:
    """All of them, or none."""
    places = [root / folder for folder in _HEADER_FOLDERS]
    found = [next((place / name for place in places if (place / name).is_file()), None) for name in names]
    return tuple(filter(None, found)) if all(found) else ()


def _builds(library: Path) -> Iterator[LlamaBuild]:
    """The headers must belong together, since those of two builds would not agree."""
    for root in library.parents[:3]:
        if not (own := _headers(root, _LLAMA_HEADERS)):
            continue
        if bundled := _headers(root, _GGML_HEADERS):
            yield LlamaBuild(library, bundled + own, backends=library.parent, ggml=library.parent)
        # Homebrew keeps each formula in PREFIX/Cellar/NAME/VERSION, and links llama.cpp against PREFIX/opt/ggml.
        formula = root.parent.parent.with_name("opt") / "ggml" if root.parent.parent.name == "Cellar" else None
        if formula and (separate := _headers(formula, _GGML_HEADERS)):
            yield LlamaBuild(library, separate + own, backends=formula / "libexec", ggml=formula / "lib")


def find_build(folder: Path | None) -> LlamaBuild:
    library = _library(folder or _default_folder())
    if build := next(_builds(library), None):
        return build
    raise VoxgateError(
        f"Found {library}, but not its headers, from which voxgate reads its structs. "
        f"Put that very build's {', '.join(_GGML_HEADERS + _LLAMA_HEADERS)} in {library.parent / 'include'}."
    )
