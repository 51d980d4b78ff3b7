"""Child processes that never outlive voxgate, and whose output takes no room."""

import os
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

# The guard reads a process group's id, and then waits for the end of its input. That comes however voxgate ends.
_GUARD = 'read group; read end; kill -s KILL -- "-$group"'
_KEPT_BYTES = 4096
_PATIENCE = 1  # seconds; a descendant that has left the process group may hold the pipe open for good


class _Excerpt:
    """Reads a pipe to its end, and keeps the first and the last few lines."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._head = self._tail = b""
        self._reader = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._reader.start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while block := pipe.read(1 << 16):
                room = _KEPT_BYTES - len(self._head)
                self._head += block[:room]
                self._tail = (self._tail + block[room:])[-_KEPT_BYTES:]

    def lines(self) -> list[str]:
        self._reader.join(_PATIENCE)
        cut = b"\n" if len(self._tail) == _KEPT_BYTES else b""
        text = (self._head + cut + self._tail).decode(errors="replace")
        return [line for line in text.splitlines() if line.strip()]


class Child:
    """A program in a process group of its own. The whole group ends with `stop`, or when voxgate is killed."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        """`options` go to `Popen`. Whatever output they do not redirect is kept for `output`."""
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        reader, writer = os.pipe()
        self._excerpt = _Excerpt(open(reader, "rb", buffering=0))  # noqa: SIM115
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": writer, "stderr": writer}
        try:
            with ThreadPoolExecutor(1) as aside:  # signals interrupt only the main thread
                self.process = aside.submit(self._start, command, streams | options).result()
        except BaseException:
            self._guard.communicate()
            raise
        finally:
            os.close(writer)

    def _start(self, command: Sequence[str], options: dict[str, Any]) -> "subprocess.Popen[Any]":
        """Nothing may come between starting the program and telling the guard."""
        assert self._guard.stdin
        process = subprocess.Popen(command, start_new_session=True, **options)
        self._guard.stdin.write(b"%d\n" % process.pid)
        return process

    def stop(self) -> None:
        if self._guard.returncode is None:
            self._guard.communicate(b"\n")
        self.process.wait()

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status, or None if the time ran out. Nothing of the program is running afterwards."""
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            self.stop()

    def output(self) -> list[str]:
        """Once it has stopped: the first and the last lines that it printed."""
        return self._excerpt.lines()
