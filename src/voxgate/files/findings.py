"""What can be wrong with a file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    gate: str  # the first gate that it can reach
    message: str
    weight: str | None = None  # the tensor, if it is in one
