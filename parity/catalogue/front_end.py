"""The faults of a front end whose forms are read off the port: where its samples lie, its floor, its convolutions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.gates import MEL
from voxgate.model.hparams import CHUNK_SAMPLES
from voxgate.parity.catalogue.listed import BOTH_SIDES, STEMS
from voxgate.parity.reference import Case
from voxgate.parity.replay import Form, KnownFault
from voxgate.parity.replay import patches as p

_PADDING = "Pad each convolution by 1 on both sides in 2507. In Realtime, pad on the left only: by 2, then by 1."
# fmt: off
SHIFTED = KnownFault("samples-shifted", "From that row on, the audio comes that many samples late. Centre frame t on "
                     "sample 160 t, and carry every sample from one feed to the next just once.", MEL)
RATE_IGNORED = KnownFault("sample-rate-ignored", "Resample the recording to 16 kHz: the port assumes that it is.",
                          MEL, needs="a recording at another rate")
WINDOWS_APART = KnownFault("windows-apart", "Run the model once on the whole recording, not on each 30 s by itself.",
                           MEL, needs="a clip of over 30 s")
FLOOR_FIXED = KnownFault("mel-floor-fixed", "In 2507, floor the log-mel at 8 below the clip's own maximum.", MEL)
FLOOR_PER_FEED = KnownFault("mel-floor-per-feed", "Give the whole clip one floor, not each feed of that many frames.",
                            MEL, needs="more than one feed")
PADDED = [KnownFault(f"stem-padding-{which}", f"That convolution has that many frames on its left. {_PADDING}", STEMS)
          for which in ("first", "second")]
# fmt: on
OF_THE_FRONT_END = [SHIFTED, RATE_IGNORED, WINDOWS_APART, FLOOR_FIXED, FLOOR_PER_FEED, *PADDED]


def padded(case: Case, audio: Tensor, left: int) -> Tensor:
    """With the right silence after it. A negative `left` cuts off the audio's start."""
    return F.pad(audio, (left, case.rules.right_pad_samples(left + len(audio), case.delay)))


def _by_window(case: Case, run: Callable[[Tensor], Tensor], samples: Tensor) -> Tensor:
    left = case.rules.left_pad_samples
    windows = samples[left : left + len(case.samples)].split(CHUNK_SAMPLES)
    return torch.cat([run(padded(case, window, left)) for window in windows])


WINDOWS_APART_FORM = Form(WINDOWS_APART, p.around(_by_window))


@dataclass(frozen=True)
class Seam:
    """From here on, the audio comes `delay` samples late."""

    delay: int
    frame: int | None = None  # if whole frames are taken from another place
    sample: int = 0  # otherwise, where samples are dropped or put in
    is_silent: bool = False  # whether those that are put in are zeros. If not, they are the last ones again

    def applied_to(self, samples: Tensor) -> Tensor:
        rest = samples[self.sample :] if self.is_silent else samples[max(self.sample - self.delay, 0) :]
        count = len(samples) - self.sample + self.delay
        return torch.cat([samples[: self.sample], F.pad(rest, (count - len(rest), 0))])

    def _spectra(self, stft: Any, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        before, after = (stft(one, *args, **kwargs) for one in (samples, F.pad(samples, (self.delay, -self.delay))))
        return torch.cat([before[..., : self.frame], after[..., self.frame :]], -1)

    @property
    def form(self) -> Form:
        by_sample = p.around(lambda _, run, samples: run(self.applied_to(samples)))
        return Form(SHIFTED, by_sample if self.frame is None else p.call(torch.stft, self._spectra), self.delay)


def floored_at(level: float) -> Form:
    return Form(FLOOR_FIXED, p.call(torch.maximum, lambda _, levels, __: levels.clamp(min=level)), level)


def floored_by_feed(first: int, size: int) -> Form:
    def floored(_: Any, levels: Tensor, __: Tensor) -> Tensor:
        feeds = levels.tensor_split(list(range(first, levels.shape[-1], size)), -1)
        return torch.cat([feed.clamp(min=float(feed.max()) - 8) for feed in feeds], -1)

    return Form(FLOOR_PER_FEED, p.call(torch.maximum, floored), size)


def _padded_otherwise(stride: int, more: int, keeps_length: bool) -> p.MakePatch:
    def convolve(original: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        strides, (padding,), *others = rest
        if strides != (stride,):
            return original(x, weight, bias, *rest)
        moved = F.pad(x, (padding + more, padding - more * keeps_length))
        return original(moved, weight, bias, strides, (0,), *others)

    return p.call(F.conv1d, convolve)


def convolution_paddings(case: Case) -> Iterator[Sequence[Form]]:
    """Each pair of left paddings but the right one."""
    is_causal = not case.rules.pads_to_chunks

    def of_one(number: int) -> Iterator[list[Form]]:
        right = 2 - number if is_causal else 1
        yield []
        for left, keeps_length in product(range(right + 2), (True, False) if is_causal else (True,)):
            is_symmetric = is_causal and (number, left, keeps_length) == (0, 1, True)
            patch = _padded_otherwise(number + 1, left - right, keeps_length)
            if left != right:
                yield [Form(BOTH_SIDES, patch) if is_symmetric else Form(PADDED[number], patch, left)]

    return ([*first, *second] for first, second in product(of_one(0), of_one(1)) if first or second)
