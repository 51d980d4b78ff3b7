"""A planted fault, and what a right report says of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tests.generated.port import Port
from tests.generated.sources import Source


@dataclass(frozen=True)
class Answer:
    """One right way to name a fault."""

    cause: str
    value: float | None = None  # None where the value is not judged
    weight: str | None = None
    weight_optional: bool = False
    under: float | None = None  # any value of a smaller size is right too
    by_identity: bool = False  # another edit than the planted one, but the same function

    def __str__(self):
        value = None if self.value is None else f"{self.value:.5g}"
        return " ".join(filter(None, (self.cause, value, self.weight)))


@dataclass(frozen=True)
class Plant:
    source: Source
    description: str
    edit: Callable[[Port], object]
    gate: str  # the first that it changes
    answers: Sequence[Answer] = ()  # the planted edit's own comes first; none, if it should stay unexplained
    first_row: int | None = None  # the first that the edit can change
    inner_gate: str | None = None  # the first that it changes when inner gates are dumped, if that is stated
    may_be_faint: bool = False  # keep it even if it changes next to nothing
    redraws: int = 0
