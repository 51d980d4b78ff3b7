"""A report's files, each in a format that a later run can tell from other people's."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import xxhash

from voxgate.errors import could_not_run
from voxgate.support.outputs import Output, claim

Found = TypeVar("Found")
_HEAD_BYTES = 4096
_SEAL_START = b"\n<!-- voxgate replaces this file only while it is unedited: "


def _seal(body: bytes) -> bytes:
    return _SEAL_START + xxhash.xxh3_64_hexdigest(body).encode() + b" -->\n"


@dataclass(frozen=True)
class Format(Generic[Found]):
    kind: str
    render: Callable[[Found], str]
    head: bytes  # a pattern for how each such report begins
    is_sealed: bool = False  # by a last line, since people go on writing in such a file

    def content(self, found: Found) -> bytes:
        body = self.render(found).encode()
        return body + _seal(body) if self.is_sealed else body

    def is_own(self, path: Path) -> bool:
        with path.open("rb") as file:
            if not re.match(self.head, file.read(_HEAD_BYTES), re.DOTALL):
                return False
        if not self.is_sealed:
            return True
        body, start, seal = path.read_bytes().rpartition(_SEAL_START)
        return start + seal == _seal(body)


class ReportFiles(Generic[Found]):
    def __init__(self, known: Mapping[str, Format[Found]], paths: Mapping[str, Path], inputs: Iterable[Path]) -> None:
        """`paths` are by format."""
        formats = [(known[name], path) for name, path in paths.items()]
        self._outputs = [(Output(path, form.kind, form.is_own), form.content) for form, path in formats]
        claim([output for output, _ in self._outputs], inputs)

    def write(self, report: Found, streams_too: bool = True) -> None:
        with ExitStack() as writes:  # so that one which is refused does not cost the others
            for output, content in reversed(self._outputs):
                if streams_too or output.path.is_file() or not output.path.exists():
                    writes.callback(output.write, content(report))

    @contextmanager
    def running(self, unfinished: Callable[[str], Found]) -> Iterator[None]:
        """A run that fails or is killed within the block leaves no earlier result. `unfinished` takes the reason."""
        self.write(unfinished("The run did not finish."), streams_too=False)
        try:
            yield
        except Exception as error:
            self.write(unfinished(could_not_run(error)))
            raise
