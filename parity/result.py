"""The result of a check. The terminal, JSON, JUnit, Markdown and HTML only render it."""

import math
import re
from dataclasses import dataclass, field
from enum import StrEnum

from voxgate.files.findings import Finding


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"  # nothing is shown wrong, but the dump cannot show all of it right
    ERROR = "error"  # the check could not run


class Status(StrEnum):
    """From least to most serious."""

    ABSENT = "absent"  # not compared
    PASS = "pass"
    UNDECIDED = "undecided"
    INHERITED = "inherited"  # wrong because one of its ancestors is
    FAIL = "fail"

    @property
    def rank(self) -> int:
        return list(Status).index(self)


class Screened(StrEnum):
    """From least to most informative."""

    NOT_EXERCISED = "not exercised"
    CANNOT_TELL = "cannot tell"
    ABSENT = "absent"
    PRESENT = "present"

    @property
    def rank(self) -> int:
        return list(Screened).index(self)


class Blame(StrEnum):
    FILE = "file"
    PORT = "port"


@dataclass(frozen=True)
class Distance:
    rel_l2: float
    worst_row: float
    max_abs: float
    mean_abs: float


@dataclass(frozen=True)
class LogitAgreement:
    kl_divergence: float
    same_top1: bool


@dataclass(frozen=True)
class GateResult:
    name: str
    status: Status
    message: str = ""
    error: Distance | None = None  # from the candidate's own previous gate: this is what is judged
    limit: float | None = None
    row_limit: float | None = None
    limit_origin: str = ""
    accumulated: Distance | None = None  # from the audio
    quantisation: Distance | None = None  # of the reference on the file's weights
    logits: LogitAgreement | None = None
    quantised_logits: LogitAgreement | None = None
    first_row: int | None = None
    causes: tuple[str, ...] = ()  # fault ids; `a|b` where this input cannot tell two apart
    heat_map: list[list[float]] | None = None
    rows: int = 0

    @property
    def wrong(self) -> bool:
        return self.status.rank >= Status.INHERITED.rank

    @property
    def severity(self) -> tuple[int, float]:
        return self.status.rank, self.error.rel_l2 / (self.limit or 1) if self.error else 0


@dataclass(frozen=True)
class Fault:
    """One mistake, at the first gate that shows it. An accepted convention is listed in the same form."""

    gate: str
    message: str
    suspects: tuple[str, ...] = ()  # the cause's id; or several ids, which this audio cannot tell apart
    remedy: str = ""
    first_row: int | None = None
    value: float | None = None
    weights: tuple[str, ...] = ()  # the wrong tensor; or several, any of which would give the same
    blame: Blame | None = Blame.PORT  # None for a convention
    audio: str | None = None
    findings: tuple[Finding, ...] = ()  # the file's faults behind it

    @property
    def cause(self) -> str | None:
        return self.suspects[0] if len(self.suspects) == 1 else None

    @property
    def weight(self) -> str | None:
        return self.weights[0] if len(self.weights) == 1 else None

    def has_the_details_of(self, other: "Fault") -> bool:
        """The same number, as far as two fits agree; and the same tensor, if in another block."""
        same_number = self.value == other.value
        if isinstance(self.value, float) and isinstance(other.value, float):  # a count is an int
            same_number = math.isclose(self.value, other.value, rel_tol=0.05)
        ours, theirs = ({re.sub(r"(?<=blocks\.)\d+", "", name) for name in f.weights} for f in (self, other))
        return same_number and (ours == theirs or bool(ours & theirs))


@dataclass(frozen=True)
class ChangedToken:
    """A step at which the reference chooses another token on the file's weights than on the checkpoint's."""

    step: int
    from_checkpoint: str
    from_file: str


@dataclass(frozen=True)
class ClipResult:
    audio: str
    gates: tuple[GateResult, ...]
    faults: tuple[Fault, ...] = ()
    accepted: tuple[Fault, ...] = ()
    screened: dict[str, Screened] = field(default_factory=dict)
    reference_reused: bool = False
    audio_tokens: int = 0
    steps: int = 0  # at which the file's weights were held against the checkpoint's
    changed_tokens: tuple[ChangedToken, ...] = ()


@dataclass(frozen=True)
class Report:
    source: str
    candidate: str
    command: str  # that reproduces it
    arithmetic: str = "f32"
    arithmetic_origin: str = "the default"
    order: tuple[str, ...] = ()  # gate names in execution order
    file: str | None = None
    findings: tuple[Finding, ...] = ()  # where the file differs from the checkpoint
    conversion_error: float | None = None  # the worst right tensor's relative L2 error
    clips: tuple[ClipResult, ...] = ()
    faults: tuple[Fault, ...] = ()  # of the file and all clips, each once, in execution order
    accepted: tuple[Fault, ...] = ()
    problems: tuple[str, ...] = ()  # why this check proves nothing
    notes: tuple[str, ...] = ()
    error: str | None = None  # why it could not run

    @property
    def gates(self) -> list[GateResult]:
        """Each gate's worst result over the clips."""
        results = [result for clip in self.clips for result in clip.gates]
        worst = {result.name: result for result in sorted(results, key=lambda result: result.severity)}
        return [worst[name] for name in self.order if name in worst]

    @property
    def screened(self) -> dict[str, Screened]:
        verdicts = [item for clip in self.clips for item in clip.screened.items()]
        return dict(sorted(verdicts, key=lambda item: item[1].rank))

    @property
    def verdict(self) -> Verdict:
        statuses = {result.status for result in self.gates}
        if self.error:
            return Verdict.ERROR
        if self.faults or self.problems or statuses & {Status.FAIL, Status.INHERITED}:
            return Verdict.FAIL
        return Verdict.PASS if statuses - {Status.ABSENT} == {Status.PASS} else Verdict.INCONCLUSIVE

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def first_failure(self) -> str | None:
        return self.faults[0].gate if self.faults else None

    @property
    def causes(self) -> list[str]:
        """Those of the faults at the first failure."""
        return [
            "|".join(fault.suspects) for fault in self.faults if fault.gate == self.first_failure and fault.suspects
        ]

    @property
    def cause(self) -> str | None:
        return self.causes[0] if self.causes else None
