"""Tell a full disk from a fault of the port that writes to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voxgate.engines.engine import PortFailed
from voxgate.errors import VoxgateError
from voxgate.support import disks


def _no_room(folder: Path) -> VoxgateError:
    return VoxgateError(
        f"The disk that holds {folder.parent} is full, so the port could not write its gates. "
        "Make room, or point TMPDIR at another disk."
    )


@contextmanager
def needing_room(folder: Path) -> Iterator[None]:
    """A port that fails or leaves a gate cut short because the disk is full is not at fault."""
    try:
        yield
    except Exception as error:
        # A port may have removed its unfinished files, and so left the disk with room again.
        said = " ".join(error.output) if isinstance(error, PortFailed) else str(error)
        if disks.is_full(folder) or any(os.strerror(code) in said for code in disks.NO_ROOM):
            raise _no_room(folder) from error
        raise
    if disks.is_full(folder):
        raise _no_room(folder)
