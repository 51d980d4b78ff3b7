"""What every engine is given, and what it hands to the judge."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from voxgate.files.dumps import Dump
from voxgate.model.gates import Gate
from voxgate.model.hparams import Hyperparameters
from voxgate.parity.arithmetic import Arithmetic
from voxgate.request import Request

DECODED_TOKENS = 32  # of a 2507 model, unless --max-tokens says otherwise


@dataclass(frozen=True)
class Job:
    hp: Hyperparameters
    samples: np.ndarray
    request: Request
    gguf: Path | None = None
    steps: Collection[int] = ()  # whose logits are wanted
    gates: Sequence[Gate] = ()  # in order, if only some will be judged: an engine may stop after them


@dataclass(frozen=True)
class Candidate:
    """A port's dump, and what its engine knows about it."""

    dump: Dump
    request: Request  # as it was really run
    arithmetic: Arithmetic = field(default_factory=Arithmetic)  # unless the user says otherwise
    arithmetic_origin: str = "the default"
    notes: tuple[str, ...] = ()
    logits_chose_tokens: bool = True  # False if they were dumped from a later pass
    prints_controls: bool = False
    text_tokens: int | None = None  # if it cannot be capped: how many tokens of a text without ids to follow


class Engine(Protocol):
    def run(self, job: Job, folder: Path) -> Candidate:
        """Run the port, with `folder` for what it writes."""
