"""What a comparison found."""

from dataclasses import dataclass

Interval = tuple[float, float] | None


@dataclass(frozen=True)
class ClipDifference:
    clip: str
    wrong_words: int
    runs: list[tuple[str, str]]  # of words, as the source has them and as the file has


@dataclass(frozen=True)
class Identity:
    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class FileResult:
    """Rates are fractions. `wer` and `cer` are against the source's own transcripts."""

    name: str
    bytes: int  # with its mmproj's
    sha256: str
    mmproj: Identity | None
    wer: float
    wer_interval: Interval
    cer: float
    reference_wer: float | None
    reference_cer: float | None
    reference_wer_change: float | None  # from the source's
    reference_wer_change_interval: Interval
    kl_mean: float
    kl_p99: float
    top1: float
    changed_clips: list[str]
    empty_clips: list[str]
    looping_clips: list[str]
    worst_clips: list[ClipDifference]
    breaches: list[str]  # the options whose bounds it is past
    mismatch: str | None = None  # the first thing in it that is not the source's
    departure: str | None = None  # of its own engine, if that did not run it

    @property
    def passed(self) -> bool:
        return not (self.breaches or self.mismatch)


@dataclass(frozen=True)
class Unfinished:
    """What the report files hold in place of a comparison that could not be made."""

    error: str


@dataclass(frozen=True)
class Comparison:
    source: str
    engine: str
    request: str  # the options that say what the models were asked, as on the command line
    normaliser: str
    max_wer: float | None
    max_kl: float | None
    clips: int
    segments: int  # of those clips, how many a manifest cut from a longer recording
    capped_clips: int  # and how many --max-tokens cut short
    seconds: float
    words: int  # in the source's transcripts
    files: list[FileResult]  # the largest first
    reference_files: list[str]
    reference_normaliser: str | None
    reference_wer: float | None  # the source's own
    reference_cer: float | None
    references_are_the_sources: bool  # letter for letter
    clips_without_reference: list[str]
    references_without_clip: list[str]
    unreadable_references: list[str]  # files that lie with the recordings, and were not used
    generated_references: list[str]  # likewise, since voxgate wrote them
    warnings: dict[str, list[str]]  # by clip
    unheard: list[str]  # why each of these recordings was left out

    @property
    def has_bounds(self) -> bool:
        return self.max_wer is not None or self.max_kl is not None

    @property
    def recommended(self) -> FileResult | None:
        """The smallest of the source's own files that is within the bounds or, without any, that changes no clip."""
        own = [file for file in self.files if not file.mismatch]
        good = [file for file in own if (file.passed if self.has_bounds else not file.changed_clips)]
        return min(good, key=lambda file: (file.bytes, file.kl_mean), default=None)

    @property
    def passed(self) -> bool:
        return all(file.passed for file in self.files)
