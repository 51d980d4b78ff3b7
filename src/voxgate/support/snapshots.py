"""Notice that a file was replaced or edited while voxgate was working with it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from voxgate.errors import VoxgateError

State = tuple[int, ...] | None  # None if there is no such file


def _state(path: Path) -> State:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@dataclass(frozen=True)
class Snapshot:
    """Some files as they were at one moment."""

    paths: tuple[Path, ...]
    states: tuple[State, ...]

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Snapshot":
        absolute = tuple(path.absolute() for path in paths)
        return cls(absolute, tuple(map(_state, absolute)))

    def changed(self) -> list[Path]:
        return [path for path, state in zip(self.paths, self.states, strict=True) if _state(path) != state]


_INPUTS: ContextVar[tuple[Snapshot, ...]] = ContextVar("inputs", default=())


def changed_while_read(path: Path) -> VoxgateError:
    return VoxgateError(f"{path} changed while voxgate was reading it. Run again once nothing is writing to it.")


def require_same_inputs() -> None:
    """Refuse to go on if a file of any enclosing `reading` block has changed."""
    for snapshot in _INPUTS.get():
        for path in snapshot.changed():
            raise changed_while_read(path)


@contextmanager
def reading(paths: Iterable[Path]) -> Iterator[Snapshot]:
    """If one of these files changes within the block, the block fails, and the cache takes no more of its results."""
    snapshot = Snapshot.of(paths)
    token = _INPUTS.set((*_INPUTS.get(), snapshot))
    try:
        yield snapshot
    except Exception:
        require_same_inputs()  # a change explains whatever else went wrong
        raise
    else:
        require_same_inputs()
    finally:
        _INPUTS.reset(token)
