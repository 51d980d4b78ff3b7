"""The result of a check. The terminal, JSON, JUnit, Markdown and HTML only render it."""

from dataclasses import dataclass, field
from enum import StrEnum

from voxgate.files.layouts.transcribe_cpp import Finding


class Status(StrEnum):
    """From least to most serious."""

    ABSENT = "absent"  # not compared
    PASS = "pass"
    UNDECIDED = "undecided"
    INHERITED = "inherited"  # wrong because an earlier gate is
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


@dataclass(frozen=True)
class Error:
    rel_l2: float
    worst_row: float
    max_abs: float
    mean_abs: float


@dataclass(frozen=True)
class LogitAgreement:
    kl_divergence: float
    same_top1: bool


@dataclass
class GateResult:
    name: str
    status: Status
    message: str = ""
    error: Error | None = None  # from the candidate's own previous gate: this is what is judged
    limit: float | None = None
    row_limit: float | None = None
    limit_origin: str = ""
    accumulated: Error | None = None  # from the audio
    quantisation: Error | None = None  # of the reference on the file's weights
    logits: LogitAgreement | None = None
    quantised_logits: LogitAgreement | None = None
    first_row: int | None = None
    causes: list[str] = field(default_factory=list)  # fault ids; `a|b` where this input cannot tell two apart
    heat_map: list[list[float]] | None = None
    rows: int = 0

    @property
    def wrong(self) -> bool:
        return self.status.rank >= Status.INHERITED.rank

    @property
    def severity(self) -> tuple[int, float]:
        return self.status.rank, self.error.rel_l2 / (self.limit or 1) if self.error else 0


@dataclass
class ClipResult:
    audio: str
    gates: list[GateResult]
    screened: dict[str, Screened] = field(default_factory=dict)
    reference_reused: bool = False


@dataclass(frozen=True)
class Failure:
    gate: str | None
    blame: str  # "file" or "port"
    audio: str | None
    result: GateResult | None


@dataclass
class Report:
    source: str
    candidate: str
    arithmetic: str
    command: str  # that reproduces it
    order: list[str]  # gate names in execution order
    file: str | None = None
    findings: list[Finding] = field(default_factory=list)  # where the file differs from the checkpoint
    conversion_error: float | None = None  # the worst right tensor's relative L2 error
    problems: list[str] = field(default_factory=list)  # why this check proves nothing
    clips: list[ClipResult] = field(default_factory=list)
    remedies: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def gates(self) -> list[GateResult]:
        """Each gate's worst result over the clips."""
        worst: dict[str, GateResult] = {}
        for result in sorted(
            (result for clip in self.clips for result in clip.gates), key=lambda result: result.severity
        ):
            worst[result.name] = result
        return [worst[name] for name in self.order if name in worst]

    @property
    def screened(self) -> dict[str, Screened]:
        return dict(
            sorted((item for clip in self.clips for item in clip.screened.items()), key=lambda item: item[1].rank)
        )

    @property
    def passed(self) -> bool:
        compared = any(result.status is Status.PASS for result in self.gates)
        return compared and not (self.findings or self.problems or any(result.wrong for result in self.gates))

    @property
    def failure(self) -> Failure | None:
        if self.passed:
            return None
        wrong = [(result, clip.audio) for clip in self.clips for result in clip.gates if result.wrong]
        gate = min(
            [result.name for result, _ in wrong] + [f.gate for f in self.findings], key=self.order.index, default=None
        )
        here = [(result, audio) for result, audio in wrong if result.name == gate]
        # The clip that explains it best: the fewest open alternatives, then the most faults.
        ranked = sorted(
            here, key=lambda item: (not item[0].causes, "".join(item[0].causes).count("|"), -len(item[0].causes))
        )
        result, audio = ranked[0] if ranked else (None, None)
        in_file = (
            any(self.order.index(finding.gate) <= self.order.index(gate) for finding in self.findings)
            if gate
            else False
        )
        return Failure(gate, "file" if in_file else "port", audio, result)

    @property
    def first_failure(self) -> str | None:
        return self.failure.gate if self.failure else None

    @property
    def causes(self) -> list[str]:
        return self.failure.result.causes if self.failure and self.failure.result else []

    @property
    def cause(self) -> str | None:
        return self.causes[0] if self.causes else None
