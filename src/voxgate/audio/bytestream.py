"""A recording's bytes, and the few things that they show and FFmpeg does not report."""

import os
import re
from io import BytesIO, FileIO
from pathlib import Path

_HEAD_BYTES = 512
_LARGEST_OGG_PAGE = 65307
_CONTAINER = re.compile(
    rb"RIFF|RF64|FORM|caff|fLaC|OggS|ID3[\2-\4]|#!AMR|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|....ftyp", re.DOTALL
)
# These begin with a sync word that is also an ordinary sample, so only the name gives them away.
_BARE_STREAMS = (".mp3", ".mp2", ".aac", ".ac3", ".ts")
_TAG_BYTES = 1 << 16  # what may follow a WAV without being sound


def _is_placeholder(size: int) -> bool:
    """A recorder that cannot seek back writes no size, or one near the largest."""
    return size <= 44 or any(abs(size - largest) < 1 << 16 for largest in (1 << 31, 1 << 32))


class ByteStream:
    """A file or a pipe. A read hands over whatever has arrived, where a buffered one would wait for more."""

    def __init__(self, file: FileIO | BytesIO, name: str) -> None:
        self._file, self.name = file, name
        self.head = b""
        while len(self.head) < _HEAD_BYTES and (more := file.read(_HEAD_BYTES - len(self.head))):
            self.head += more
        self.size = len(self.head)  # of a pipe: so far
        self._unread = self.head
        if self.seekable():
            self.size, self._unread = file.seek(0, os.SEEK_END), b""
            file.seek(0)

    def seekable(self) -> bool:
        return self._file.seekable()

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except OSError:  # FFmpeg tries offsets before the start of a short file
            return -1

    def read(self, count: int) -> bytes:
        if self._unread:
            data, self._unread = self._unread[:count], self._unread[count:]
            return data
        data = self._file.read(count)
        if not self.seekable():
            self.size += len(data)
        return data

    @property
    def is_container(self) -> bool:
        return bool(_CONTAINER.match(self.head)) or Path(self.name).suffix.lower() in _BARE_STREAMS

    @property
    def is_mp4(self) -> bool:
        return self.head[4:8] == b"ftyp"

    @property
    def could_be_samples(self) -> bool:
        is_text = self.head.isascii() and b"\0" not in self.head
        return not (self.is_container or is_text)

    def wrong_ending(self) -> str | None:
        """Once all is read: how a WAV or an Ogg file departs from its own account of its end."""
        if self.head.startswith(b"RIFF") and self.head[8:12] == b"WAVE":
            stated = int.from_bytes(self.head[4:8], "little")
            if _is_placeholder(stated):
                return None
            if self.size < stated:
                return f"it is cut short: its header gives {stated + 8} bytes, and there are {self.size}"
            if self.size > stated + _TAG_BYTES:
                return f"its header gives {stated + 8} bytes, and the {self.size - stated - 8} after them were not read"
        if self.head.startswith(b"OggS") and self.seekable() and not self._has_last_page():
            return "it has no end mark, so it may be cut short"
        return None

    def _has_last_page(self) -> bool:
        self._file.seek(max(0, self.size - _LARGEST_OGG_PAGE))
        page = self._file.read().rpartition(b"OggS\0")[2]
        if len(page) < 22:
            return False
        is_last, segments = page[0] & 4, page[22 : 22 + page[21]]
        return bool(is_last) and len(page) >= 22 + page[21] + sum(segments)
