"""Where a port's mel has the audio, to the sample.

Only the loud part of each frame is compared, so a wrong floor, a coarse DFT or 16-bit samples do not disturb this. An
*offset* is the port's sample at which the audio begins. A few loud frames are slid along the reference's mel and then
moved sample by sample, which gives one. The frames that fit it worst may give another, and then a seam lies between.
"""

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.hparams import HOP
from voxgate.parity.catalogue.front_end import Seam
from voxgate.parity.reference import SAMPLES, Case
from voxgate.parity.replay import Executor

_LOUD_RANGE = 1.0  # under a frame's peak, which is 40 dB
_SAME_FRAME = 1e-5  # a squared error that float32 gives
_REACH, _COARSE_STEP = 2 * HOP, 8  # of the search around a rough offset
_EDGE_FRAMES, _SLID_FRAMES, _FINE_FRAMES = 3, 24, 8
_LIKELIEST = 3  # offsets are looked at more closely
_CLEARLY_BETTER = 0.3  # of the squared error
_SPAN = 4 * HOP  # of samples, which holds one frame's window


@dataclass(frozen=True)
class Placement:
    offset: int  # at the start
    seam: Seam | None
    error: float  # squared, in the loud part of the frames


class Alignment:
    def __init__(self, case: Case, found: Tensor, audio: Tensor) -> None:
        """`found` is the port's mel, and `audio` the samples that it is taken to have heard, without padding."""
        self.case, self.found, self.audio = case, found, audio
        self._margined = self._mel(F.pad(audio, (_SPAN, _SPAN)))
        self._floors = found.amin(1, keepdim=True).clamp(min=float(self._margined.min()))  # of each frame
        self._loud = self._floors.maximum(found.amax(1, keepdim=True) - _LOUD_RANGE)

    def _mel(self, samples: Tensor) -> Tensor:
        return Executor(self.case, {SAMPLES: samples}).result(self.case.stages[:1])[0]

    def _windows(self, frames: Tensor) -> Tensor:
        """The numbers of the port's samples around each of these frames."""
        return frames[:, None] * HOP + torch.arange(-_SPAN // 2, _SPAN // 2, device=frames.device)

    def _frame_errors(self, frames: Tensor, mel: Tensor, floors: Tensor) -> Tensor:
        return (mel.maximum(floors[frames]) - self.found[frames].maximum(floors[frames])).square().sum(-1).double()

    def _errors(self, frames: Tensor, sources: Tensor, floors: Tensor) -> Tensor:
        """Of each option. `sources` is [options, frames, span], and numbers samples of the audio."""
        samples = F.pad(self.audio, (1, 1))[sources.clamp(-1, len(self.audio)) + 1]
        mel = self._mel(samples.flatten())[_SPAN // HOP // 2 :: _SPAN // HOP]
        return self._frame_errors(frames, mel.unflatten(0, sources.shape[:2]), floors).sum(1)

    def _rough_offsets(self, frames: Tensor) -> Tensor:
        count, with_silence = len(self._margined), F.pad(self._margined, (0, 0, 0, 1), value=-torch.inf)
        distances = torch.stack([self._frame_errors(frame, with_silence, self._loud) for frame in frames])
        places = torch.arange(count, device=frames.device) + (frames - frames[0])[:, None]
        totals = distances.gather(1, places.clamp(max=count)).sum(0)
        return (frames[0] - totals.topk(_LIKELIEST, largest=False).indices) * HOP + _SPAN

    def _offset(self, frames: Tensor, expected: int, right: int) -> int:
        """The expected one, unless another is clearly better. Of several that are as good, the right one."""
        some = frames[:: max(1, len(frames) // _FINE_FRAMES)]

        def errors_of(offsets: Tensor) -> Tensor:
            return self._errors(some, self._windows(some) - offsets[:, None, None], self._loud)

        def around(centres: Tensor, reach: int, step: int) -> Tensor:
            return (centres[:, None] + torch.arange(-reach, reach, step, device=frames.device)).flatten()

        coarse = around(F.pad(self._rough_offsets(frames), (0, 1), value=expected), _REACH, _COARSE_STEP)
        fine = around(coarse[errors_of(coarse).topk(_LIKELIEST, largest=False).indices], _COARSE_STEP, 1)
        errors = errors_of(offsets := torch.cat([fine.new_tensor([expected, right]), fine]))
        return int(offsets[errors.argmin()]) if errors.min() < _CLEARLY_BETTER * errors[0] else expected

    def _errors_at(self, offset: int, floors: Tensor) -> Tensor:
        """Of each of the port's frames."""
        count = len(self.found)
        samples = F.pad(F.pad(self.audio, (0, max(0, -offset))), (offset, (count + _EDGE_FRAMES) * HOP))
        mel = self._mel(samples[: (count + _EDGE_FRAMES) * HOP])[:count]
        return self._frame_errors(torch.arange(count, device=mel.device), mel, floors)

    def _seam(self, before: int, after: int) -> Seam:
        """Between two frames, unless a cut between two samples is clearly better."""
        gains = (self._errors_at(after, self._floors) - self._errors_at(before, self._floors)).cumsum(0)
        frame, delay, device = int(gains.argmax()) + 1, after - before, gains.device
        reach = (
            _EDGE_FRAMES + min(max(delay, 0), _SPAN) // HOP
        )  # samples that are put in lie before the first right frame
        frames = torch.arange(max(frame - reach - 2, 0), min(frame + reach + 2, len(self.found)), device=device)
        windows = self._windows(frames)
        by_frame = self._errors(
            frames, (windows - torch.where(frames < frame, before, after)[:, None])[None], self._floors
        )
        best, least = Seam(delay, frame), _CLEARLY_BETTER * float(by_frame)
        cuts = torch.arange(max(frame - reach, 0) * HOP, (frame + _EDGE_FRAMES) * HOP, device=device)
        for is_silent, some in product({False, delay > 0}, cuts.split(HOP)):
            since = windows - some[:, None, None]
            sources = windows - torch.where(since < 0, before, after)
            errors = self._errors(
                frames, sources.masked_fill(is_silent & (since >= 0) & (since < delay), -1), self._floors
            )
            if errors.min() < least:
                best, least = Seam(delay, None, int(some[errors.argmin()]), is_silent), float(errors.min())
        return best

    def _offsets(self, right: int) -> tuple[int, int]:
        """At the start of the sound, and at its end."""
        heights = (self.found - self._loud).clamp(min=0).sum(1) * (self.found.amax(1) - self.found.min())
        start = int(heights.unfold(0, _SLID_FRAMES, 1).sum(1).argmax())
        first = self._offset(torch.arange(start, start + _SLID_FRAMES, device=heights.device), right, right)
        errors, worst = self._errors_at(first, self._loud)[_EDGE_FRAMES:-_EDGE_FRAMES].topk(_FINE_FRAMES)
        if not errors[0] > _SAME_FRAME:
            return first, first
        misfits = worst[errors > errors[0] / _SLID_FRAMES].sort().values + _EDGE_FRAMES
        second = self._offset(misfits, first, right)
        return (second, first) if misfits.median() < start else (first, second)

    def at(self, offset: int) -> Placement:
        return Placement(offset, None, float(self._errors_at(offset, self._loud).sum()))

    def fit(self, right: int) -> Placement:
        before, after = self._offsets(right) if len(self.found) >= _SLID_FRAMES else (right, right)
        if before == after:
            return self.at(before)
        seam = self._seam(before, after)
        frame = seam.sample // HOP if seam.frame is None else seam.frame
        start, stop = max(frame - _EDGE_FRAMES, 0), frame + _EDGE_FRAMES + max(seam.delay, 0) // HOP
        error = self._errors_at(before, self._loud)[:start].sum() + self._errors_at(after, self._loud)[stop:].sum()
        return Placement(before, seam, float(error))
