"""Poor ways from a recording to 16 kHz mono. Each gives the padded samples of a case."""

from collections.abc import Callable

import numpy as np
import soxr
import torch
from torch import Tensor

from voxgate.model.hparams import SAMPLE_RATE
from voxgate.parity.reference import Case

Places = Callable[[np.ndarray, float, int], np.ndarray]  # f(new samples' numbers, the rates' ratio, the old count)


def aligned_at_the_start(numbers: np.ndarray, ratio: float, count: int) -> np.ndarray:
    return numbers * ratio


def aligned_at_centres(numbers: np.ndarray, ratio: float, count: int) -> np.ndarray:
    return (numbers + 0.5) * ratio - 0.5


def aligned_at_both_ends(numbers: np.ndarray, ratio: float, count: int) -> np.ndarray:
    return np.linspace(0, count - 1, len(numbers))


def _padded(case: Case, samples: np.ndarray) -> Tensor:
    padded, start = case.padded.clone(), case.rules.left_pad_samples
    samples = samples[: len(case.samples)]
    padded[start : start + len(samples)] = torch.from_numpy(samples)
    return padded


def interpolated(case: Case, places: Places = aligned_at_the_start, snap: Callable = np.asarray) -> Tensor:
    """Along straight lines between the samples; or with a `snap` to whole places, from single samples."""
    assert case.original
    channels, rate = case.original
    at = places(np.arange(len(case.samples)), rate / SAMPLE_RATE, len(channels))
    return _padded(case, np.interp(snap(at), np.arange(len(channels)), channels.mean(1)))


def unmixed(case: Case, mix: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """Well resampled, from something else than the channels' mean."""
    assert case.original
    channels, rate = case.original
    return _padded(case, soxr.resample(mix(channels), rate, SAMPLE_RATE))
