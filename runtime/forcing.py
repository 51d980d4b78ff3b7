"""What the head reads at each step of a known transcript, so that two models can be compared step by step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from voxgate.request import Request
from voxgate.runtime.decoding import alone, predicting_rows, verified
from voxgate.runtime.model import Model, Step
from voxgate.runtime.text.transcript import Transcript
from voxgate.runtime.transcribe import drafts_for, transcribing


class _Recorder:
    """Decodes one run. It keeps the rows of the run's own tokens or, given `expected`, of those while they are fed."""

    def __init__(self, expected: Sequence[int] | None = None, forced: bool = False) -> None:
        self.rows: list[Tensor] = []
        self._expected, self._forced = expected, forced
        self._done, self._has_strayed = 0, False

    def __call__(self, model: Model, steps: Sequence[Step]) -> list[list[int]]:
        hidden = predicting_rows(model, steps)
        wanted = list((self._expected or ())[self._done : self._done + len(hidden)])
        picks = wanted if self._forced or not len(hidden) else model.dec.pick(hidden)
        tokens = verified(steps[0], picks)
        if self._expected is None:
            self.rows.append(hidden[: len(tokens)])
        elif not self._has_strayed:
            self.rows.append(hidden[: len(wanted)])
            self._has_strayed = tokens != wanted
        self._done += len(tokens)
        return [tokens]

    def run(self, model: Model, samples: np.ndarray, request: Request) -> tuple[Transcript, Tensor]:
        drafts = replace(drafts_for(model, self._expected or ()), whole=True)
        run = transcribing(model, samples, request, drafts)
        return alone(model, run, self), torch.cat(self.rows)


def transcribe_with_rows(model: Model, samples: np.ndarray, request: Request) -> tuple[Transcript, Tensor]:
    """With the head's input for each of its tokens."""
    return _Recorder().run(model, samples, request)


def forced_rows(model: Model, samples: np.ndarray, request: Request, tokens: Sequence[int]) -> Tensor:
    """The head's input for each of the tokens that another model of this vocabulary gave for the same request."""
    return _Recorder(tokens, forced=True).run(model, samples, request)[1]


def transcribe_beside(
    model: Model, samples: np.ndarray, request: Request, tokens: Sequence[int]
) -> tuple[Transcript, Tensor]:
    """The model's own transcript, and `forced_rows`. If it agrees with the tokens, one pass gives both."""
    transcript, rows = _Recorder(tokens).run(model, samples, request)
    return transcript, rows if len(rows) == len(tokens) else forced_rows(model, samples, request, tokens)
