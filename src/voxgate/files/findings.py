"""What can be wrong with a file."""

from collections.abc import Sequence
from dataclasses import dataclass

from voxgate.errors import some


@dataclass(frozen=True)
class Finding:
    gate: str  # the first gate that it can reach
    message: str
    weight: str | None = None  # the tensor, if it is in one


def all_zeros(matrices: Sequence[str]) -> str:
    """A warning. Such a model is valid, but no training gives one."""
    return f"Every weight in {some(matrices)} is zero. The checkpoint was probably saved or downloaded incompletely."
