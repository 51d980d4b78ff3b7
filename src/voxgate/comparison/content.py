"""Files known by their bytes. A result is cached under those, so it must have come from no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache as remembered
from pathlib import Path

from voxgate.support import cache
from voxgate.support.snapshots import Snapshot, changed_while_read, reading


@remembered
def _digest(files: Snapshot) -> str:
    return cache.digest(*map(cache.digest_content, files.paths))


@dataclass(frozen=True)
class Content:
    paths: tuple[Path, ...]
    digest: str

    @classmethod
    def of(cls, *paths: Path) -> "Content":
        files = Snapshot.of(paths)
        return cls(files.paths, _digest(files))

    @property
    def is_here(self) -> bool:
        """Whether its paths lead to its bytes, now and on this machine."""
        return all(path.is_file() for path in self.paths) and Content.of(*self.paths) == self


@contextmanager
def holding(*contents: Content) -> Iterator[None]:
    """The block fails unless these files hold these bytes from its start to its end."""
    with reading(path for content in contents for path in content.paths):
        for content in contents:
            if not content.is_here:
                raise changed_while_read(content.paths[0])
        yield
