"""A known fault, and the forms in which it can be replayed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase

from voxgate.model.arithmetic import Format
from voxgate.model.family import Family
from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.patches import MakePatch


@dataclass(frozen=True)
class KnownFault:
    id: str
    remedy: str
    stages: str = ""  # patterns of the gates that it changes
    patches: tuple[MakePatch, ...] = ()  # the ways in which ports have made it
    family: Family | None = None
    needs: str = ""  # what the audio must be like for it to show, if not any clip will do
    right_in: tuple[Format, ...] = ()  # it is simply a part of computing in one of these
    in_few_rows: bool = False  # whether a sample of the rows may miss most of its signature

    @property
    def forms(self) -> list["Form"]:
        return [Form(self, make) for make in self.patches]


@dataclass(frozen=True)
class Form:
    fault: KnownFault
    make: MakePatch
    value: float | None = None  # the number that was fitted to the port
    only: frozenset[str] | None = None  # the stages that have it, if not all that could
    stages: str = ""  # in place of its fault's
    weight: str | None = None  # the tensor's name, with {block} for its block's number
    number: "Number | None" = None  # of which this is one value

    @property
    def place(self) -> object:
        """What it makes wrong. A port has one form in each place."""
        return (self.number or self).fault, self.weight

    @property
    def label(self) -> object:
        """What tells a listed form from the others, in any process."""
        way = self.fault.patches.index(self.make) if self.make in self.fault.patches else None
        return self.fault.id, way, self.value, self.weight

    def reaches(self, case: Case, stage: Stage) -> bool:
        if self.fault.family not in (None, case.hp.family) or (self.only and stage.host not in self.only):
            return False
        return any(fnmatchcase(stage.host, pattern) for pattern in (self.stages or self.fault.stages).split())

    def __call__(self, case: Case, stage: Stage) -> list[Patch]:
        return [self.make(case, stage)] if self.reaches(case, stage) else []


class Scale(Enum):
    LINEAR = auto()
    LOGARITHMIC = auto()
    WHOLE = auto()


@dataclass(frozen=True, eq=False)
class Number:
    """A setting that a port may have wrong by any amount."""

    fault: KnownFault
    patch: Callable[[float], MakePatch]
    right: float
    span: tuple[float, float] | None = None  # to search, if a descent from the right value may not arrive
    scale: Scale = Scale.LINEAR
    usual: tuple[float, ...] = ()  # wrong values that ports have had, for which every check is screened
    named: Mapping[float, KnownFault] = field(default_factory=dict)  # values that are a fault of their own
    if_larger: KnownFault | None = None  # likewise, any above the right one
    may_vanish: bool = False  # whether all values near 0 give about one tensor
    stages: str = ""
    weight: str | None = None

    def at(self, value: float) -> Form:
        fault = self.named.get(value) or (value > self.right and self.if_larger) or self.fault
        return Form(fault, self.patch(value), value, stages=self.stages, weight=self.weight, number=self)
