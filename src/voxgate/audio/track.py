"""One audio track, decoded on its container's clock: what is damaged or absent comes as a gap."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av

from voxgate.errors import AudioError

# These have no timestamps: FFmpeg counts frames, and guesses the length from the bit rate if no header gives it.
_CLOCKLESS = ("mp3", "aac", "ac3", "eac3", "loas")
_LARGEST_FRAME = 4096  # bytes; a packet of theirs that is larger holds junk
_TAGS = (b"ID3", b"TAG")  # which stand between joined files
_JITTER = 0.03  # seconds by which timestamps may stray
_SHORTFALL = 0.25  # seconds; codecs pad and trim by less
_LONGEST_GAP = 3600  # past this, or past the stated end, the clock was set anew


@dataclass(frozen=True)
class Gap:
    start: float  # seconds into the track
    seconds: float


class Track:
    def __init__(self, container: Any, number: int | None, size: int | None) -> None:
        """`number` counts from 1, and is by default the container's choice. `size` is a file's, in bytes."""
        streams = list(container.streams.audio)
        if not streams:
            raise AudioError("it has no audio track")
        if number is not None and not 1 <= number <= len(streams):
            raise AudioError(f"it has no audio track {number}, only {len(streams)}")
        defaults = [n for n, stream in enumerate(streams, 1) if stream.disposition & av.stream.Disposition.default]
        self.number, self.count = number or min(defaults, default=1), len(streams)
        self._container, self._stream = container, streams[self.number - 1]
        self._clockless = container.format.name in _CLOCKLESS
        self.stated_seconds = self._stated_seconds() if size else None  # a header on a pipe can only guess
        self.start = 0.0  # where its first sample stands on the container's clock
        self.seconds = 0.0  # decoded so far, gaps included
        self.ends_damaged = False
        self._origin: float | None = None  # the timestamp of its first sample, moved whenever the clock jumps
        self._size, self._read_bytes = size, 0
        self._good_bytes, self._good_seconds = 0, 0.0
        self._bad_bytes = 0  # since the last frame

    @property
    def is_cut(self) -> bool:
        """Once all is decoded: whether it is shorter than stated."""
        if not self.stated_seconds or self.seconds > self.stated_seconds - _SHORTFALL:
            return False
        # For joined MP3s FFmpeg sets the header aside, and guesses from the size.
        stated_bytes = self.stated_seconds * (self._stream.codec_context.bit_rate or 0) / 8
        return not self._clockless or stated_bytes > 1.001 * (self._size or 0)

    @property
    def skipped_seconds(self) -> float:
        """Once all is decoded: about how much FFmpeg's AAC parser passed over. It does not say where."""
        if self._container.format.name != "aac" or not self._size or self._container.metadata:
            return 0.0
        return self._seconds_in(self._size - self._read_bytes)

    def _seconds_in(self, count: int) -> float:
        return count * self._good_seconds / max(self._good_bytes, 1)

    def _stated_seconds(self) -> float | None:
        container, stream = self._container, self._stream
        if stream.duration:
            seconds = float(stream.duration * stream.time_base)
            has_header = not self._clockless or stream.start_time  # an MP3's header also gives the encoder's delay
            return seconds if has_header else None
        if len(container.streams) == 1 and container.duration:
            return container.duration / av.time_base - self._seconds_of(stream.start_time)
        try:  # Matroska has a track's own end only in a tag
            hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        except (KeyError, ValueError):
            return None
        return 3600 * hours + 60 * minutes + seconds - self._seconds_of(stream.start_time)

    def _seconds_of(self, timestamp: int | None) -> float:
        return float((timestamp or 0) * self._stream.time_base)

    def __iter__(self) -> Iterator[Any]:
        """PyAV's frames, and gaps."""
        for frame in self._frames():
            if lost := self._seconds_lost_before(frame):
                yield Gap(self.seconds, lost)
            self.seconds += lost + frame.samples / frame.sample_rate
            self._good_seconds += frame.samples / frame.sample_rate
            self._bad_bytes = 0
            yield frame
        self.ends_damaged |= bool(self._bad_bytes)

    def _frames(self) -> Iterator[Any]:
        try:
            for packet in self._container.demux(self._stream):
                yield from self._decoded(packet)
        except av.FFmpegError:
            self.ends_damaged = True

    def _decoded(self, packet: Any) -> list[Any]:
        self._read_bytes += packet.size
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames = None
        if frames is not None and not (self._clockless and packet.size > _LARGEST_FRAME):
            self._good_bytes += packet.size
        elif not bytes(packet).startswith(_TAGS):
            self._bad_bytes += packet.size
        return frames or []

    def _seconds_lost_before(self, frame: Any) -> float:
        if self._origin is None:
            self._origin = frame.time or 0.0
            self.start = max(0.0, self._origin - (self._container.start_time or 0) / av.time_base)
        if self._clockless or frame.time is None:
            return self._seconds_in(self._bad_bytes)
        ahead = frame.time - self._origin - self.seconds
        longest = min(_LONGEST_GAP, self.stated_seconds or _LONGEST_GAP)
        if not -_JITTER < ahead < longest:
            self._origin += ahead
            return 0.0
        return ahead if ahead > _JITTER or (self._bad_bytes and ahead > 0) else 0.0
