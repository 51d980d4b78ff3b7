"""The one exception that users see."""

from collections.abc import Iterable


class VoxgateError(Exception):
    """The job could not run. The message names the cause and the remedy."""


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names and a count of the rest, to keep a message on one line."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
