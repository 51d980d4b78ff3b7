"""The exception that users see, and its wording."""

from collections.abc import Iterable


class VoxgateError(Exception):
    """The job could not run. The message names the cause and the remedy."""


class AudioError(VoxgateError):
    """The recording is at fault. Whoever opened it adds its name."""


def could_not_run(error: Exception) -> str:
    """What to tell the user."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, VoxgateError):
        return str(error)
    # Exit 1 would read as a verdict.
    return f"{type(error).__name__}: {error}. If that is no fault of the input, report it with VOXGATE_DEBUG=1 set."


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names and a count of the rest, to keep a message on one line."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
