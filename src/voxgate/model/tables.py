"""The tables that a file carries so that no runtime has to compute them."""

import numpy as np

from voxgate.model.catalog import FILTERBANK, POSITIONS, TIME_FREQUENCIES, WINDOW
from voxgate.model.hparams import N_FFT, SAMPLE_RATE, TIME_THETA, Hyperparameters

# Slaney's scale is linear up to mel 15 at 1 kHz, then rises by a factor of 6.4 in 27 mels.
_KNEE_MEL, _KNEE_HZ, _LOG_STEP = 15, 1000, np.log(6.4) / 27


def _filterbank(mels: int) -> np.ndarray:
    points = np.linspace(0, _KNEE_MEL + np.log(SAMPLE_RATE / 2 / _KNEE_HZ) / _LOG_STEP, mels + 2)
    hz = _KNEE_HZ * np.where(points < _KNEE_MEL, points / _KNEE_MEL, np.exp((points - _KNEE_MEL) * _LOG_STEP))
    bins = np.fft.rfftfreq(N_FFT, 1 / SAMPLE_RATE)
    return np.stack([np.interp(bins, hz[m : m + 3], [0, 2 / (hz[m + 2] - hz[m]), 0]) for m in range(mels)])


def _whisper_positions(count: int, width: int) -> np.ndarray:
    angles = np.outer(np.arange(count), 10000.0 ** -np.linspace(0, 1, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])


def table(name: str, hp: Hyperparameters) -> np.ndarray:
    half = hp.decoder.width // 2
    makers = {
        FILTERBANK: lambda: _filterbank(hp.mels),
        WINDOW: lambda: np.sin(np.pi * np.arange(N_FFT) / N_FFT) ** 2,
        POSITIONS: lambda: _whisper_positions(hp.encoder.positions, hp.encoder.width),
        TIME_FREQUENCIES: lambda: TIME_THETA ** (-np.arange(half) / half),
    }
    return makers[name]()
