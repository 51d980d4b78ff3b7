"""The types of a check's evidence and of its result. `decide` turns the one into the other."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
    ALLOWED = "allowed"  # whatever it holds, by the user's leave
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
    DUMP = "dump"  # the port computes rightly there, and its tap takes something else


class Convention(StrEnum):
    """A way in which right ports differ from the reference. The report gives its sentence when it accepts one."""

    # In what a port dumps.
    MEL_BY_FRAME = "The mel is stored as [frames, mels], as its shape says."
    ROPE_PAIRS = "q and k are in the order for RoPE on adjacent pairs, as in Mistral's own files."
    FIRST_CHUNKS = "Only the first chunks of the audio were dumped, and were compared."
    PROMPT_ONLY = "Only the prompt's positions were dumped, and were compared."
    LOGIT_ROWS_ONLY = "Only the positions that give logits were computed. No token depends on the others."
    LAST_POSITION_UNRUN = "The last position was not run, as in transformers' generate. No token depends on it."
    LAST_POSITION_TOKEN = "The last position's token was emitted too. It follows the audio's end, and was judged."
    STOPS_AT_EOS = "Decoding stops at EOS, as in transformers' generate."
    AUDIO_ENDS_WITH_TOKENS = "The encoder ran only as far as decoding went."
    STATED_STOP = "The port states that it cut its output short."
    CONTROL_IDS_KEPT = "Its 2507 text spells out control ids, as transformers' decode does by default."
    CHARACTER_HELD_BACK = "The tokens end inside a character, and the text holds that back."
    OWN_RESAMPLER = "The port resampled by itself, so its mel is held only to what any good resampler gives."
    # In how it computes. These widen a limit, so the port's error must prove them, or the user declare them.
    DIRECT_DFT = "The mel comes from a direct DFT with float32 angles."
    SHORT_BATCHES = "Attention is summed in F16 outside decoding steps too, as ggml does in any short batch."
    ALL_BATCHES = "The decoder's attention is summed in F16 for the whole prompt, as in older versions of ggml."
    SECOND_PASS = "The decoder's blocks were dumped from another pass than the one that gave the logits and tokens."

    @property
    def id(self) -> str:
        return self.name.lower().replace("_", "-")


WIDENING = (Convention.DIRECT_DFT, Convention.SHORT_BATCHES, Convention.ALL_BATCHES, Convention.SECOND_PASS)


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
class Figures:
    """What was measured at a gate."""

    name: str
    message: str = ""
    error: Distance | None = None  # from the candidate's own previous gate: this is what is judged
    limit: float | None = None
    row_limit: float | None = None
    limit_origin: str = ""
    share_of_limits: float | None = (
        None  # of the statistic that is nearest to its limit. Over 1, the gate does not hold
    )
    accumulated: Distance | None = None  # from the audio
    quantisation: Distance | None = None  # of the reference on the file's weights
    logits: LogitAgreement | None = None
    quantised_logits: LogitAgreement | None = None
    first_row: int | None = None
    heat_map: list[list[float]] | None = None
    rows: int = 0


@dataclass(frozen=True, kw_only=True)
class GateResult(Figures):
    status: Status
    is_right_for_its_input: bool = False  # which an inherited gate can be too
    causes: tuple[str, ...] = ()  # fault ids; `a|b` where this input cannot tell two apart

    @property
    def wrong(self) -> bool:
        return self.status.rank >= Status.INHERITED.rank

    @property
    def severity(self) -> tuple[int, float]:
        return self.status.rank, self.share_of_limits or 0


@dataclass(frozen=True)
class Fault:
    """One mistake, at the first gate that shows it. An accepted convention is listed in the same form."""

    gate: str
    message: str
    suspects: tuple[str, ...] = ()  # the cause's id; or several ids, which this audio cannot tell apart
    remedy: str = ""
    first_row: int | None = None
    value: float | str | None = None  # what the port has
    right_value: float | None = None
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

    def has_number(self, number: float) -> bool:
        """As far as two fits agree, which is to a twentieth of the number, or of how wrong it is."""
        if not (isinstance(self.value, float) and math.isfinite(number)):  # a count is an int
            return number == self.value
        return abs(self.value - number) <= 0.05 * min(abs(number), abs(number - (self.right_value or 0)))

    def has_the_details_of(self, other: "Fault") -> bool:
        """The same value; and the same tensor, if in another block."""
        same_number = self.has_number(other.value) if isinstance(other.value, float) else self.value == other.value
        ours, theirs = ({re.sub(r"(?<=blocks\.)\d+", "", name) for name in f.weights} for f in (self, other))
        return same_number and (ours == theirs or bool(ours & theirs))


@dataclass(frozen=True, kw_only=True)
class Evidence(Figures):
    """All that is known of one gate. Nothing here is a status, and by default nothing shows the gate to be right."""

    within_limits: bool = False
    faults: tuple[Fault, ...] = ()  # that show here, whether or not for the first time
    wrong_inputs: tuple[str, ...] = ()  # the wrong gates from which its error follows
    open_question: bool = False  # the dump cannot settle it, and the message says what to dump
    replayed: "Evidence | None" = None  # the gate measured again, with its faults and conventions replayed
    conventions: tuple[Convention, ...] = ()
    has_drifted: bool = False  # it is right for its input, but that is wrong
    note: str = ""  # for the report, whatever the verdict
    is_allowed: bool = False
    is_absurd: bool = False  # its values are too large for anything that follows to be judged

    @classmethod
    def of(cls, fault: Fault) -> "Evidence":
        return cls(fault.gate, fault.message, faults=(fault,))

    @property
    def is_wrong(self) -> bool:
        if self.is_allowed:
            return False
        if self.faults or self.wrong_inputs:
            return True
        return self.replayed.is_wrong if self.replayed else not (self.within_limits or self.open_question)

    def allowed(self) -> "Evidence":
        """With its figures, but with no fault that counts."""
        return replace(self, faults=(), wrong_inputs=(), replayed=None, conventions=(), is_allowed=True)

    def with_unnamed_fault(self) -> "Evidence":
        return replace(self, faults=(Fault(self.name, self.message, first_row=self.first_row),))

    def following(self, wrong_inputs: Sequence[str], replayed: "Evidence | None" = None) -> "Evidence":
        message = f"Follows from {wrong_inputs[0]}. {self.message}"
        return replace(self, message=message, faults=(), wrong_inputs=tuple(wrong_inputs), replayed=replayed)


@dataclass(frozen=True)
class ChangedToken:
    """A step at which the reference chooses another token on the file's weights than on the checkpoint's."""

    step: int
    from_checkpoint: str
    from_file: str


@dataclass(frozen=True)
class Reach:
    """How far the compared tensors of a clip go, in audio tokens or positions."""

    encoder: float = 0  # through the encoder's blocks
    decoder: float = 0
    prompt_rows_only: bool = False  # whether the decoder's own rows were compared, but none of a decoding step


@dataclass(frozen=True)
class ClipResult:
    audio: str
    gates: tuple[GateResult, ...]
    faults: tuple[Fault, ...] = ()
    accepted: tuple[Fault, ...] = ()
    screened: dict[str, Screened] = field(default_factory=dict)
    reference_reused: bool = False
    audio_tokens: int = 0
    streamed: bool = False
    generated: int | None = None  # how many tokens, if the dump shows that
    reach: Reach = Reach()
    taken_as_given: tuple[str, ...] = ()  # gates that were not selected, and from which others were recomputed
    notes: tuple[str, ...] = ()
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
    verdict: Verdict = Verdict.ERROR  # until the check has finished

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
