"""Whether some values are a rounding of a checkpoint's, when nobody says to what grid.

Floats must be the source in one of the float types. Anything else must behave as rounding to the nearest level does,
whatever the levels are: a run of weights that shares a scale keeps its order, each weight is on the nearest level that
its run uses, the errors neither shrink nor shift the weights, and no row strays much further than the others.
"""

import numpy as np

from voxgate.files import ggml

_SAMPLED_WEIGHTS = 1 << 14
_SHARING_A_SCALE = 16  # weights, at the least
_LEVEL_SLACK = 2.0**-6  # of the largest of them. A tool may choose a level, and then round its scale to bfloat16
_MOST_ERROR = 0.65  # two bits leave 0.5 of trained weights
_MOST_TREND = 0.3  # of the error. Clipping the largest weights shrinks a tensor a little
_STRAY = 3  # times the typical row's worst error


def _is_a_float_rounding(values: np.ndarray, source: np.ndarray, slack: float) -> bool:
    """With `slack`, the source itself is known only to that much."""
    for dtype in map(ggml.float_dtype, ggml.FLOATS):
        least, most = ((source + error).astype(dtype).astype(np.float32) for error in (-slack, slack))
        if ((least <= values) & (values <= most)).all():
            return True
    return False


def _is_on_nearest_levels(values: np.ndarray, source: np.ndarray, slack: float) -> bool:
    width = source.shape[1] // _SHARING_A_SCALE * _SHARING_A_SCALE
    source, values = (part[:, :width].reshape(-1, _SHARING_A_SCALE) for part in (source, values))
    order = source.argsort(axis=1)
    source, values = (np.take_along_axis(part, order, 1) for part in (source, values))
    gaps, rises, midpoints = np.diff(source), np.diff(values), (values[:, 1:] + values[:, :-1]) / 2
    is_out_of_order = (rises < 0) & (gaps >= slack)
    past_the_midpoint = np.maximum(source[:, :-1] - midpoints, midpoints - source[:, 1:])
    is_further = (rises > 0) & (past_the_midpoint > slack + _LEVEL_SLACK * np.abs(source).max(axis=1, keepdims=True))
    return bool(width) and not (is_out_of_order | is_further).any()


def _has_a_trend(errors: np.ndarray, source: np.ndarray) -> bool:
    size, error = np.linalg.norm(source), np.linalg.norm(errors)
    along_the_source, along_a_shift = np.vdot(errors, source) / size, errors.sum() / np.sqrt(errors.size)
    return bool(max(abs(along_the_source), abs(along_a_shift)) > (_MOST_TREND + error / size) * error)


def _is_quantised(values: np.ndarray, source: np.ndarray, slack: float) -> bool:
    errors = values - source
    worst, largest = np.abs(errors).max(axis=1), np.abs(source).max(axis=1) + 1e-30
    # One scale for the tensor gives all rows one error. Scales for its parts give errors that go with their sizes.
    if (worst > _STRAY * np.maximum(np.median(worst), np.median(worst / largest) * largest)).any():
        return False
    step = max(1, source.size // _SAMPLED_WEIGHTS)
    rows = np.r_[0 : len(source) : step, worst.argmax(), (worst / largest).argmax()]
    if not np.linalg.norm(errors) <= _MOST_ERROR * np.linalg.norm(source) or _has_a_trend(errors[rows], source[rows]):
        return False
    if _is_on_nearest_levels(values[rows], source[rows], slack):
        return True
    return _is_on_nearest_levels(values.T[::step], source.T[::step], slack)  # the scales may run the other way


def is_a_rounding(values: np.ndarray, source: np.ndarray, slack: float = 0) -> bool:
    """Both are float32 matrices. A vector is one column, and is never quantised."""
    rows = slice(None, None, max(1, source.size // _SAMPLED_WEIGHTS))
    if _is_a_float_rounding(values[rows], source[rows], slack) and _is_a_float_rounding(values, source, slack):
        return True
    return source.shape[1] > 1 and bool(np.isfinite(values).all()) and _is_quantised(values, source, slack)
