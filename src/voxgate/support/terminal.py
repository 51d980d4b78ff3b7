"""Notices and progress on stderr. Both follow the `voxgate` logger, so the library is quiet by default."""

import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

log = logging.getLogger("voxgate")

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_SECONDS_BETWEEN_LINES = 10
_BAR = threading.Lock()  # held while one shows; work within it or beside it shows nothing


def printable(text: str) -> str:
    """Spell out the characters with which a file's text could drive a terminal or break XML."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: object) -> str:
    """As `printable`, and with no line break by which a name could forge another line."""
    return re.sub("[\n\u2028\u2029]", lambda found: ascii(found[0])[1:-1], printable(str(text)))


def write(text: str, stream: TextIO) -> bool:
    """Returns False if the reader has gone, as `head` does. That is no error, and later writes go nowhere."""
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


@contextmanager
def progress(label: str, total: float | None, unit: str, bar: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that reports work done: as a bar on a terminal, otherwise as an occasional line."""
    started = last_line = time.monotonic()
    done = 0.0

    def advance(amount: float) -> str:
        nonlocal done
        done = min(done + amount, total or math.inf)
        share = f"{done:.0f} of {total:.0f}" if total else f"{done:.0f}"
        return f"{share} {unit}, {done / max(time.monotonic() - started, 1e-3):.1f} a second"

    def as_line(amount: float) -> None:
        nonlocal last_line
        status = advance(amount)
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s", label, status)

    if not (bar and log.isEnabledFor(logging.INFO) and sys.stderr.isatty()) or _BAR.locked():
        yield as_line if not _BAR.locked() else lambda amount: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    name, state = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[state]}"))
    with (
        _BAR,
        Progress(
            name, BarColumn(), state, console=Console(stderr=True), transient=True, redirect_stdout=False
        ) as shown,
    ):
        task = shown.add_task(printable(label), total=total, state="")
        yield lambda amount: shown.update(task, advance=amount, state=advance(amount))
