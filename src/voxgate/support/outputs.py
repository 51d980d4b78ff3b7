"""The one way to write a file for the user: never onto somebody else's, and whole or not at all."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash

from voxgate.errors import VoxgateError
from voxgate.support.snapshots import Snapshot

_LONGEST_NAME = 255  # bytes, on every common file system


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str  # in words, such as "a JSON report"
    is_own: Callable[[Path], bool]  # whether an existing file is an earlier one of this kind

    def require_replaceable(self) -> None:
        path = self.path
        if path.is_dir() or (path.is_file() and path.stat().st_size and not self.is_own(path)):
            raise VoxgateError(f"{path} exists and is not {self.kind} of voxgate's. Delete it, or give another path.")

    def write(self, content: bytes) -> None:
        self.require_replaceable()  # again, since a file may have appeared or been edited during a long run
        if self.path.exists() and not self.path.is_file():  # such as /dev/stdout
            self.path.write_bytes(content)
            return
        with replacing(self.path.resolve()) as partial:
            partial.write_bytes(content)


def _is_same(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


def claim(outputs: Sequence[Output], inputs: Iterable[Path]) -> None:
    """Refuse, before anything is written, an output that would replace what voxgate may not."""
    taken = dict.fromkeys(inputs, "an input")
    for output in outputs:
        path = output.path
        for other, role in taken.items():
            if _is_same(path, other):
                raise VoxgateError(f"{path} is {role}, so {output.kind} cannot go there. Give another path.")
        output.require_replaceable()
        taken[path] = f"already meant for {output.kind}"


def _hidden_beside(path: Path, suffix: str) -> Path:
    name = f".{path.name}{suffix}"
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = f".{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}{suffix}"
    return path.with_name(name)


def partial_path(path: Path) -> Path:
    """Always the same name, so that the next run clears what a killed one left."""
    return _hidden_beside(path, ".partial")


def _earlier_path(path: Path) -> Path:
    return _hidden_beside(path, ".earlier")


def _put_in_place(paths: Sequence[Path]) -> None:
    """No new file is ever seen beside an old one, and the first appears last. A failure brings the old ones back."""
    *others, last = reversed(paths)
    with ExitStack() as undo:
        for path in paths if others else ():
            if path.exists():
                path.replace(_earlier_path(path))
                undo.callback(_earlier_path(path).replace, path)
        for path in others:
            partial_path(path).replace(path)
            undo.callback(path.unlink)
        partial_path(last).replace(last)
        undo.pop_all()
    for path in paths if others else ():
        _earlier_path(path).unlink(missing_ok=True)


@contextmanager
def replacing_together(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield paths to write to, which take the place of `paths` only if all goes well."""
    before = Snapshot.of(paths)
    partials = list(map(partial_path, paths))
    for partial in partials:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
    try:
        yield partials
        for path in filter(Path.exists, before.changed()):
            raise VoxgateError(f"Something else wrote {path} while voxgate was working, so it was not replaced.")
        _put_in_place(paths)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    with replacing_together([path]) as (partial,):
        yield partial
