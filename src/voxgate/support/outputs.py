"""The one way to write a file for the user: never onto somebody else's, and whole or not at all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from voxgate.errors import VoxgateError


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str  # in words, such as "a JSON report"
    is_own: Callable[[Path], bool]  # whether an existing file is an earlier one of this kind

    def write(self, content: bytes) -> None:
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
        if path.is_dir() or (path.is_file() and path.stat().st_size and not output.is_own(path)):
            raise VoxgateError(f"{path} exists and is not {output.kind} of voxgate's. Delete it, or give another path.")
        taken[path] = f"already meant for {output.kind}"


def partial_path(path: Path) -> Path:
    """Always the same name, so that the next run clears what a killed one left."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if all goes well."""
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.unlink(missing_ok=True)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
