"""A known fault, and the forms in which it can be replayed."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from voxgate.model.family import Family
from voxgate.parity.arithmetic import Rounding
from voxgate.parity.reference.model import Case
from voxgate.parity.reference.patch import Patch
from voxgate.parity.reference.patches import MakePatch
from voxgate.parity.reference.stage import Stage


@dataclass(frozen=True)
class KnownFault:
    id: str
    remedy: str
    stages: str = ""  # patterns of the gates that it changes
    patches: tuple[MakePatch, ...] = ()  # the ways in which ports have made it
    family: Family | None = None
    needs: str = "any clip"
    right_in: tuple[Rounding, ...] = ()  # arithmetics of which it is simply a part

    @property
    def forms(self) -> list["Form"]:
        return [Form(self, make) for make in self.patches]


@dataclass(frozen=True)
class Form:
    fault: KnownFault
    make: MakePatch
    value: float | None = None  # the number that was fitted to the port
    only: frozenset[str] | None = None  # the stages that have it, if not all that could

    def reaches(self, case: Case, stage: Stage) -> bool:
        if self.fault.family not in (None, case.hp.family) or (self.only and stage.gate not in self.only):
            return False
        return any(fnmatchcase(stage.gate, pattern) for pattern in self.fault.stages.split())

    def __call__(self, case: Case, stage: Stage) -> list[Patch]:
        return [self.make(case, stage)] if self.reaches(case, stage) else []
