"""The faults that misplace right rows, or lose what went before a feed. Their forms are read off the port."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, product
from statistics import mode
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.family import REALTIME
from voxgate.model.gates import FUSED, STEM
from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay import Form, KnownFault, Patch
from voxgate.parity.replay import patches as p

# fmt: off
STALE = KnownFault("rows-stale", "That many rows repeat the one before them. Write each buffer before you read it.")
ZERO = KnownFault("rows-zero", "That many rows are zero. The port probably never writes them.")
REPEATED = KnownFault("rows-repeated", "Some rows repeat those that many places back. Advance each read and write.")
SHIFTED = KnownFault("rows-shifted", "The rows come that many places late. Check the offset at which they are written.")
MISSING = KnownFault("rows-missing", "That many rows are left out. Keep what does not fill a feed for the next one.")
SURPLUS = KnownFault("rows-surplus", "That many rows are put in. Do not emit any overlap or padding.")
CONTEXT_LOST = KnownFault("feed-context-lost", "Each feed of that many rows starts afresh. Carry over the "
                          "convolutions' last frames and the KV cache.", needs="more than one feed")
RESTARTED = KnownFault("feed-positions-restart", "Count RoPE positions on from feed to feed.",
                       needs="more than one feed")
PAST_THE_AUDIO = KnownFault("step-past-the-audio", "From that row on, the decoder runs with no audio of its own. Stop "
                            "when the audio embeddings do.", FUSED, family=REALTIME)
# fmt: on
OF_ROWS = [STALE, ZERO, REPEATED, SHIFTED, MISSING, SURPLUS, CONTEXT_LOST, RESTARTED, PAST_THE_AUDIO]
_NO_ROW = -1  # as a source, gives zeros
_VOTERS = 32
_MOST_MATCHED = 1024


def _stages(stage: Stage) -> str:
    return f"{stage.side}.block.*" if stage.stack else stage.host


@dataclass(frozen=True)
class Misplaced:
    stage: Stage
    found: Tensor
    clean: Tensor
    wrong: list[int]  # among the rows that both have

    def _sources(self, rows: Tensor) -> Tensor:
        """For each of these, the reference's row that is nearest."""
        choices = F.pad(self.clean, (0, 0, 1, 0))
        return torch.cdist(self.found[rows].double(), choices.double()).argmin(1).cpu() - 1

    def _form(self, fault: KnownFault, sources: Tensor, value: int) -> Form:
        count, part = len(self.clean), self.stage.part

        def moved(run: Any, *inputs: Tensor) -> Tensor:
            rows = run(*inputs)
            with_zeros = torch.cat([rows, torch.zeros_like(rows[:1])])
            return torch.cat([with_zeros[sources.clamp(max=len(rows))], rows[count:]])

        def make(case: Case, stage: Stage) -> Patch:
            return Patch(around=moved) if stage.part is part else Patch()

        return Form(fault, make, value, stages=_stages(self.stage))

    def _with_run(self, start: int, stop: int, sources: Tensor | int) -> Tensor:
        all_sources = torch.arange(len(self.clean))
        all_sources[start:stop] = sources
        return all_sources

    @cached_property
    def _shifts(self) -> list[int]:
        voters = torch.tensor(self.wrong[:: len(self.wrong) // _VOTERS + 1])
        sources = self._sources(voters)
        votes = Counter((voters - sources)[(sources != _NO_ROW) & (sources != voters)].tolist())
        return [shift for shift, _ in votes.most_common(2)]

    def _shifted(self, start: int, shift: int) -> Iterator[Form]:
        """The rows that a shift leaves free may hold any of the reference's, or zeros."""
        count = len(self.clean)
        if abs(shift) < min(count - start, _MOST_MATCHED):
            sources = self._with_run(start, count, torch.arange(start, count) - shift)
            free = torch.arange(start, start + shift) if shift > 0 else torch.arange(count + shift, count)
            sources[free] = self._sources(free)
            yield self._form(SHIFTED, sources, shift)

    def _of_same_length(self) -> Iterator[Form]:
        start, stop = self.wrong[0], self.wrong[-1] + 1
        yield self._form(ZERO, self._with_run(start, stop, _NO_ROW), stop - start)
        if start:
            yield self._form(STALE, self._with_run(start, stop, start - 1), stop - start)
        for shift in self._shifts:
            if 0 < shift <= start and stop - start <= shift:
                yield self._form(REPEATED, self._with_run(start, stop, torch.arange(start, stop) - shift), shift)
            yield from self._shifted(start, shift)

    def _of_another_length(self) -> Iterator[Form]:
        """A gate that only ends too early or too late is not named: its message says as much."""
        start, surplus, rows = self.wrong[0], len(self.found) - len(self.clean), torch.arange(len(self.clean))
        if surplus < 0:
            yield self._form(MISSING, torch.cat([rows[:start], rows[start - surplus :]]), -surplus)
        elif surplus < _MOST_MATCHED:
            added = self._sources(torch.arange(start, start + surplus))
            yield self._form(SURPLUS, torch.cat([rows[:start], added, rows[start:]]), surplus)

    def forms(self) -> Iterator[Form]:
        if self.wrong and len(self.found) <= len(self.clean):
            yield from replace(self, clean=self.clean[: len(self.found)])._of_same_length()
        if self.wrong and len(self.found) != len(self.clean):
            yield from self._of_another_length()


def _convolved_by_feed(seams: Sequence[int], strides: tuple[int, ...]) -> p.MakePatch:
    def convolve(original: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: tuple[int], *rest: Any) -> Tensor:
        if stride[0] not in strides:
            return original(x, weight, bias, stride, *rest)
        context = weight.shape[-1] - stride[0]  # which HF has padded on the left
        frames = x[..., context:]
        feeds = frames.tensor_split([2 * seam for seam in seams if 0 < 2 * seam < frames.shape[-1] - 1], -1)
        return torch.cat([original(F.pad(feed, (context, 0)), weight, bias, stride, *rest) for feed in feeds], -1)

    return p.call(F.conv1d, convolve)


def _attending_by_feed(size: int) -> p.MakePatch:
    return p.mask(lambda q, k, window: (k <= q) & (q - k < window) & (q // size == k // size))


def seam_forms(stage: Stage, wrong: list[int], rows_per_frame: int) -> Iterator[Form]:
    """The first wrong row is the first seam. In the stem, each later one starts a new run of wrong rows."""
    if not wrong or not (first := wrong[0] // rows_per_frame):
        return
    if stage.host == STEM:
        starts = [wrong[0], *(row for before, row in pairwise(wrong) if row > before + 1)]
        seams = sorted({row // rows_per_frame for row in starts})
        size = mode(later - earlier for earlier, later in pairwise([0, *seams][-_VOTERS:]))
        regular = range(first, wrong[-1] + 1, size)  # feeds of a row or two leave no right rows between them
        for places, strides in product((regular, seams), ((1, 2), (1,), (2,))):
            yield Form(CONTEXT_LOST, _convolved_by_feed(places, strides), size, stages=STEM)
    elif stage.stack and stage.stack.rope_theta:
        yield Form(CONTEXT_LOST, _attending_by_feed(first), first, stages=_stages(stage))
        yield Form(RESTARTED, p.rope(restart=first), first, stages=_stages(stage))


def past_the_audio(rows: int) -> Iterator[Form]:
    """After so many rows of audio, the decoder gets none, or the last one again."""

    def fused(gain: int, _: Case, run: Any, embedded: Tensor, audio: Tensor, ids: Tensor) -> Tensor:
        heard = audio[:rows]
        return run(embedded, torch.cat([heard, (gain * heard[-1]).expand(len(embedded), -1)]), ids)

    return (Form(PAST_THE_AUDIO, p.around(partial(fused, gain))) for gain in (0, 1))
