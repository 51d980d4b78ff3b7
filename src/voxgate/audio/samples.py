"""Samples that a model can hear."""

from collections.abc import Iterable

import numpy as np

from voxgate.errors import AudioError

_LOUDEST = 4  # a lossy decoder overshoots full scale by less


def checked(samples: np.ndarray) -> np.ndarray:
    """The samples as float32."""
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise AudioError("samples must be a flat array of floats from -1 to 1, mono, at 16 kHz")
    if not (np.abs(samples) < 1e9).all():
        raise AudioError("the audio holds NaN or infinite samples")
    return samples.astype(np.float32, copy=False)


def gather(pieces: Iterable[np.ndarray], most_samples: float, too_long: str) -> np.ndarray:
    kept, count = [np.empty(0, np.float32)], 0
    for piece in pieces:
        kept.append(checked(piece))
        count += len(piece)
        if count > most_samples:
            raise AudioError(too_long)
    return np.concatenate(kept)


def too_loud(peak: float) -> list[str]:
    """A warning, if the largest sample calls for one."""
    if peak <= _LOUDEST:
        return []
    return ["The samples go far outside -1 to 1, so the text may be wrong. Scale them down: 16-bit values by 32768."]
