"""What every engine is given, and what it hands to the judge."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Protocol

import numpy as np

from voxgate.files.dumps import Dump
from voxgate.model.arithmetic import Arithmetic
from voxgate.model.gates import Gate, Graph
from voxgate.model.hparams import Hyperparameters
from voxgate.request import Request

DECODED_TOKENS = 32  # of a 2507 model, unless --max-tokens says otherwise
CAP_SET_ASIDE = "--max-tokens was set aside: a Realtime model is compared at every position."


class Knob(StrEnum):
    """What a thorough check varies, if the engine lets it."""

    DELAY = "other delays"
    FEED = "odd feed sizes"
    LENGTH = "a clip of exactly 30 s"
    RATE = "resampling from 44.1 kHz stereo"

    def applies_to(self, hp: Hyperparameters) -> bool:
        return hp.family.streams or self not in (Knob.DELAY, Knob.FEED)


class PortFailed(Exception):
    """The user's own port crashed, hung or wrote nothing. That is a verdict, not an error."""

    def __init__(self, ending: str, output: Sequence[str]) -> None:
        self.ending, self.output = ending, output

    def lines(self, audio: str) -> tuple[str, ...]:
        printed = "Its last lines:" if self.output else "It printed nothing."
        return f"On {audio}, the port {self.ending}. {printed}", *(f"| {line}" for line in self.output)


@dataclass(frozen=True)
class Job:
    hp: Hyperparameters
    samples: np.ndarray
    request: Request
    gguf: Path | None = None
    steps: Collection[int] = ()  # whose logits are wanted
    gates: Sequence[Gate] = ()  # in order, if only some will be judged: an engine may stop after them
    model: Path | None = None  # the checkpoint's folder
    as_saved: tuple[np.ndarray, int] | None = None  # the samples and the rate of a file, for a port that reads one
    mmproj: Path | None = None

    @property
    def names_to_dump(self) -> list[str]:
        """Every usual gate, and the inner ones that will be judged."""
        return [*Graph(self.hp).names, *(gate.name for gate in self.gates if gate.part)]


@dataclass(frozen=True)
class Candidate:
    """A port's dump, and what its engine knows about it."""

    dump: Dump
    request: Request  # as it was really run
    arithmetic: Arithmetic = field(default_factory=Arithmetic)  # unless the user says otherwise
    arithmetic_origin: str = "the default"
    notes: tuple[str, ...] = ()
    logits_chose_tokens: bool = True  # False if they were dumped from a later pass
    text_tokens: int | None = None  # if it cannot be capped: how many tokens of a text without ids to follow


class Engine(Protocol):
    knobs: Collection[Knob] = (Knob.DELAY, Knob.FEED, Knob.LENGTH)
    reads_gguf: bool = True
    layout: str | None = None  # if it reads only one

    def run(self, job: Job, folder: Path) -> Candidate:
        """Run the port, with `folder` for what it writes."""


class Transcriber(Engine, Protocol):
    @property
    def identity(self) -> str:
        """Another whenever its transcripts could be others."""

    def transcribe(self, job: Job, folder: Path) -> str:
        """As its users would get it, with nothing dumped."""
