"""What a port is taken to do, when the reference recomputes one of its gates."""

from dataclasses import dataclass, field, replace

from voxgate.model.arithmetic import Arithmetic
from voxgate.parity import policy
from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay.executor import Variation
from voxgate.parity.replay.forms import Form
from voxgate.parity.replay.imitation import imitation
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.rounding import Scaling, Seed
from voxgate.parity.result import Convention


@dataclass(frozen=True)
class Hypothesis:
    arithmetic: Arithmetic
    conventions: frozenset[Convention] = frozenset()
    forms: tuple[Form, ...] = ()  # of the faults that it has
    scaling: Scaling = field(default_factory=Scaling)  # only a search for the port's rounding sets another

    def with_forms(self, *forms: Form) -> "Hypothesis":
        return replace(self, forms=(*self.forms, *forms))

    def without(self, form: Form) -> "Hypothesis":
        return replace(self, forms=tuple(other for other in self.forms if other != form))

    def with_conventions(self, *conventions: Convention) -> "Hypothesis":
        return replace(self, conventions=self.conventions.union(conventions))

    @property
    def exact(self) -> Variation:
        """The port with its faults, but with no rounding."""
        return _Exact(self.forms)

    def imitated(self, seed: Seed) -> Variation:
        return _Imitated(self, seed)

    @property
    def imitations(self) -> list[Variation]:
        """All that may set a limit, in the order in which they are drawn."""
        return list(map(self.imitated, range(policy.MOST_IMITATIONS)))

    @property
    def variations(self) -> list[Variation]:
        """The exact one, then the first imitations. In float32 one will do, since the floor decides."""
        plain = self.arithmetic == Arithmetic() and not self.conventions
        return [self.exact, *self.imitations[: 1 if plain else policy.IMITATIONS]]


@dataclass(frozen=True)
class _Exact:
    forms: tuple[Form, ...]

    def __call__(self, case: Case, stage: Stage) -> list[Patch]:
        return [patch for form in self.forms for patch in form(case, stage)]


@dataclass(frozen=True)
class _Imitated:
    hypothesis: Hypothesis
    seed: Seed

    def __call__(self, case: Case, stage: Stage) -> list[Patch]:
        port = self.hypothesis
        rounding = imitation(port.arithmetic[stage.side], port.scaling, port.conventions, self.seed, case, stage)
        return rounding + port.exact(case, stage)
