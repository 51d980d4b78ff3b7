"""What a port is taken to do, when the reference recomputes one of its gates."""

from dataclasses import dataclass, replace
from functools import partial

from voxgate.parity.arithmetic import Arithmetic
from voxgate.parity.faults.forms import Form
from voxgate.parity.judging.conventions import Convention
from voxgate.parity.judging.executor import Variation, combined
from voxgate.parity.judging.imitation import imitation
from voxgate.parity.judging.rounding import Seed


@dataclass(frozen=True)
class Assumptions:
    arithmetic: Arithmetic
    conventions: frozenset[Convention] = frozenset()
    forms: tuple[Form, ...] = ()  # of the faults that it has

    def with_forms(self, *forms: Form) -> "Assumptions":
        return replace(self, forms=(*self.forms, *forms))

    def without(self, form: Form) -> "Assumptions":
        return replace(self, forms=tuple(other for other in self.forms if other != form))

    def with_convention(self, convention: Convention) -> "Assumptions":
        return replace(self, conventions=self.conventions | {convention})

    @property
    def exact(self) -> Variation:
        """The port with its faults, but with no rounding."""
        return combined(*self.forms)

    def imitated(self, seed: Seed) -> Variation:
        return combined(partial(imitation, self.arithmetic, self.conventions, seed), *self.forms)

    @property
    def variations(self) -> list[Variation]:
        """The exact one, then the imitations that set a limit.

        Coarse rounding meets outliers by chance, so the worst of several counts. In float32 the floor usually does.
        """
        plain = self.arithmetic == Arithmetic() and not self.conventions
        return [self.exact, *map(self.imitated, range(1 if plain else 3))]
