"""Samples to log-mel, from the file's own filterbank and window."""

import torch
from torch import Tensor, nn

from voxgate.model.hparams import HOP, N_FFT
from voxgate.runtime.weights import Weights

_FRAMES_AT_ONCE = 3000


class LogMel(nn.Module):
    def __init__(self, weights: Weights, maximum: float | None) -> None:
        super().__init__()
        self.filterbank, self.window = weights.floats("mel_filterbank"), weights.floats("window")
        self.maximum = maximum  # None: the clip's own

    def _energies(self, frames: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(frames * self.window)
        return (spectrum.real.square() + spectrum.imag.square()) @ self.filterbank.T

    def forward(self, samples: Tensor) -> Tensor:
        """[frames, mels]: a frame for each whole window in `samples`, which the caller has padded."""
        frames = samples.unfold(0, N_FFT, HOP)
        level = torch.cat([self._energies(run) for run in frames.split(_FRAMES_AT_ONCE)]).clamp_(min=1e-10).log10_()
        maximum = level.max().item() if self.maximum is None else self.maximum
        return level.clamp_(min=maximum - 8).add_(4).div_(4)
