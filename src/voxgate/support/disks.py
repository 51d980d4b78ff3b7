"""Free space on the disks that voxgate writes to."""

import errno
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from voxgate.errors import VoxgateError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NEARLY_NOTHING = 1 << 20  # bytes


@dataclass(frozen=True)
class Room:
    """The space that something will take."""

    folder: Path  # which need not exist yet
    size: int
    purpose: str  # such as "the download"
    remedy: str  # how to choose another disk, as in "give -o a path on another disk"


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free


def is_full(folder: Path) -> bool:
    return free_bytes(folder) < _NEARLY_NOTHING


def require_room(rooms: Iterable[Room]) -> None:
    """Those that lie on one disk must fit there together."""
    by_disk = defaultdict[int, list[Room]](list)
    for room in rooms:
        if room.size:
            by_disk[_nearest_existing(room.folder).stat().st_dev].append(room)
    for sharing in by_disk.values():
        free = free_bytes(sharing[0].folder)
        if free < sum(room.size for room in sharing):
            needs = " and ".join(f"{room.size / 1e9:.2f} GB in {room.folder} for {room.purpose}" for room in sharing)
            remedies = ", or ".join(room.remedy for room in sharing)
            raise VoxgateError(
                f"There is too little free space: voxgate needs {needs}, and {free / 1e9:.2f} GB are free. "
                f"Make room, or {remedies}."
            )
