"""The reference and its imitations, carried through the stages side by side.

Where the candidate has rows of a gate, they replace both, so the next gate is recomputed from the candidate's own
input. Other rows are carried on. So one walk serves a full dump, a few blocks, a first chunk, and decoding steps.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxgate.model.vocabulary import EOS
from voxgate.parity.faults.replay import Segment
from voxgate.parity.judging.distances import MARGIN, ROW_FLOOR
from voxgate.parity.judging.imitation import imitation, imitations_needed
from voxgate.parity.reference.model import HIDDEN, IDS, SAMPLES, Case
from voxgate.parity.reference.stage import Loaded, Stage
from voxgate.support.terminal import progress

_LOGIT_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Value:
    clean: Tensor
    imitations: list[Tensor]
    segment: Segment
    anchored: int = 0  # how many of its first rows are the candidate's own


@dataclass(frozen=True)
class Choices:
    """The reference's view of each of the candidate's tokens, and then of an EOS after the last."""

    best: list[int]
    leads: list[float]  # of the best logit over the candidate's token's
    allowed: float  # the lead that rounding can overturn


class Walk:
    def __init__(self, case: Case, arithmetic: str) -> None:
        self.case, self.arithmetic = case, arithmetic
        self.values: dict[str, Value] = {}
        self._give(SAMPLES, case.padded)

    def _give(self, name: str, rows: Tensor) -> None:
        self.values[name] = Value(rows, [rows] * imitations_needed(self.arithmetic), Segment({name: rows}))

    def fork(self, case: Case) -> "Walk":
        other = copy.copy(self)
        other.case, other.values = case, dict(self.values)
        return other

    def anchor(self, gate: str, found: Tensor) -> None:
        value = self.values[gate]
        clean, *imitations = (torch.cat([found, rows[len(found) :]]) for rows in (value.clean, *value.imitations))
        self.values[gate] = Value(clean, imitations, Segment({gate: clean}), len(found))

    def _compute(self, stage: Stage) -> Value:
        inputs = [self.values[name] if name in (IDS, HIDDEN) else self.values.pop(name) for name in stage.inputs]
        loaded = Loaded(stage, self.case.reference.weights)
        imitations = [
            loaded.run(rows, imitation(self.arithmetic, seed, self.case, stage))
            for seed, rows in enumerate(zip(*(value.imitations for value in inputs), strict=True))
        ]
        origin = {name: rows for value in inputs for name, rows in value.segment.origin.items()}
        stages = (*(earlier for value in inputs for earlier in value.segment.stages), stage)
        return Value(loaded.run([value.clean for value in inputs]), imitations, Segment(origin, stages))

    def through(self, label: str, stages: Sequence[Stage]) -> Iterator[str]:
        """Yield each gate once its value is there, for the caller to judge and anchor."""
        with progress(label, len(stages), "stages") as advance:
            for stage in stages:
                self.values[stage.gate] = self._compute(stage)
                yield stage.gate
                advance(1)

    def decoder(self, label: str, tokens: list[int]) -> Iterator[str]:
        ids = self.case.prompt + tokens
        self._give(IDS, torch.tensor(ids, device=self.case.reference.device))
        return self.through(label, self.case.reference.decoder_stages(self.case, len(ids)))

    def logits(self, steps: Sequence[int]) -> Value:
        return self._compute(self.case.reference.head_stage([len(self.case.prompt) - 1 + step for step in steps]))

    def choices(self, tokens: list[int]) -> Choices:
        chosen, best, leads, allowed = [*tokens, EOS], [], [], 0.0
        for start in range(0, len(chosen), _LOGIT_ROWS_AT_ONCE):
            part = chosen[start : start + _LOGIT_ROWS_AT_ONCE]
            logits = self.logits(range(start, start + len(part)))
            top = logits.clean.max(1)
            best += top.indices.tolist()
            leads += (top.values - logits.clean[range(len(part)), part]).tolist()
            allowed = max(allowed, ROW_FLOOR * float(logits.clean.std(1).median()))
            for moved in (rows - logits.clean for rows in logits.imitations):
                # The RMS by which the other logits move against the best, doubled for the tail.
                against_best = (moved - moved.gather(1, top.indices[:, None])).square().mean(1).sqrt()
                allowed = max(allowed, 2 * MARGIN * float(against_best.nan_to_num(0, 0).max()))
        return Choices(best, leads, allowed)
