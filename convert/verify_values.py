"""Whether some rows of a file's tensor are the checkpoint's, as far as their type can hold them."""

from dataclasses import dataclass

import numpy as np

from voxgate.convert.checkpoint.tensors import SourceTensor
from voxgate.files import ggml, stamps
from voxgate.files.model_files import FileTensor
from voxgate.model.catalog import POSITIONS

# One step of each type's grid, as a share of its block's largest weight. Rounding stays within it.
_STEP = {
    "Q8_0": 1 / 127,
    "Q6_K": 1 / 24,
    "Q5_K": 1 / 8,
    "Q4_K": 1 / 4,
    "Q5_1": 2 / 31,
    "Q5_0": 1 / 15,
    "Q4_1": 2 / 15,
    "Q4_0": 1 / 7.5,
}
_SMALLEST_SCALE = 2.0**-24 * 4096  # below this, a block's F16 scale underflows
_SAMPLED_WEIGHTS = 1 << 14
_ROUNDED_ONE_BY_ONE = ("Q", "IQ4")  # the other types look up several weights at once
_SHARING_A_SCALE = 16  # weights, at the least
_MERGING_ERROR = 2.0**-8  # of the largest of them. Another tool may merge an adapter in bfloat16
IMATRIX_KEY = "quantize.imatrix.file"


@dataclass(frozen=True)
class Difference:
    is_wrong: bool = False
    squared_error: float = 0.0
    squared_size: float = 0.0  # of the source


@dataclass(frozen=True)
class Quantiser:
    type: ggml.TensorType
    is_weighted: bool  # by an importance matrix
    is_ours: bool = False


def _strays_from_the_grid(values: np.ndarray, source: np.ndarray, kind: ggml.TensorType) -> bool:
    largest = np.abs(source).reshape(-1, kind.block_weights).max(axis=1, keepdims=True)
    errors = np.abs(values - source).reshape(-1, kind.block_weights)
    return bool((errors > largest * _STEP[kind.name] + _SMALLEST_SCALE).any())


def _requantised(rows: np.ndarray, kind: ggml.TensorType) -> np.ndarray:
    return ggml.decode(ggml.encode(rows, kind), kind).reshape(rows.shape)


def _is_worse_than_ours(values: np.ndarray, source: np.ndarray, kind: ggml.TensorType, is_weighted: bool) -> bool:
    """Another tool may choose other steps, but no worse ones."""
    own_error, size = np.linalg.norm(_requantised(source, kind) - source), np.linalg.norm(source)
    allowed = 1.25 * own_error + 2**-8 * size
    if is_weighted:  # an importance matrix buys precision in a few columns with more error in the rest
        allowed = max(allowed, min(3 * own_error, 0.8 * size), 0.5 * size * (len(source) == 1))
    return bool(np.linalg.norm(values - source) > allowed)


def _is_out_of_order(values: np.ndarray, source: np.ndarray) -> bool:
    """Whatever scale a tool chose, rounding never puts the larger of two weights on a lower level than the smaller.

    Weights that a fine-tune has moved past each other show so, even if they moved by a small part of a step.
    """
    source, values = (part.reshape(-1, _SHARING_A_SCALE) for part in (source, values))
    order = source.argsort(axis=1)
    source_gaps, level_gaps = (np.diff(np.take_along_axis(part, order, 1)) for part in (source, values))
    is_no_tie = source_gaps > _MERGING_ERROR * np.abs(source).max(axis=1, keepdims=True)
    return bool((is_no_tie & (level_gaps < 0)).any())


def is_badly_quantised(values: np.ndarray, source: np.ndarray, quantiser: Quantiser) -> bool:
    kind, is_weighted = quantiser.type, quantiser.is_weighted
    if kind.name in _STEP and not is_weighted:
        has_a_stray_row = _strays_from_the_grid(values, source, kind)
    else:
        errors, sizes = (np.linalg.norm(part, axis=1) for part in (values - source, source))
        worst = np.argmax(errors / (sizes + _SMALLEST_SCALE), keepdims=True)
        has_a_stray_row = _is_worse_than_ours(values[worst], source[worst], kind, is_weighted)
    if has_a_stray_row:
        return True
    # A fine-tune can differ from its base by less than a step. A sample of the rows shows it.
    rows = slice(None, None, max(1, source.size // _SAMPLED_WEIGHTS))
    if not quantiser.is_ours:
        is_of_other_weights = kind.name.startswith(_ROUNDED_ONE_BY_ONE) and _is_out_of_order(values[rows], source[rows])
        return is_of_other_weights or _is_worse_than_ours(values[rows], source[rows], kind, is_weighted)
    again = _requantised(source[rows], kind)
    return bool(np.linalg.norm(values[rows] - again) > 0.2 * np.linalg.norm(again - source[rows]))


def compare(tensor: FileTensor, packed: np.ndarray, wanted: SourceTensor, rows: tuple[int, int]) -> Difference:
    kind, source = tensor.info.type, wanted.rows(*rows)
    exact = not kind.quantised and np.array_equal(packed, ggml.encode(source, kind))
    if exact and source.dtype == ggml.float_dtype(kind.name):
        return Difference()
    source = source.astype(np.float32)
    values = ggml.decode(packed, kind).reshape(source.shape)
    is_positions = tensor.place.entry.name == POSITIONS
    if kind.quantised:
        wrong = is_badly_quantised(
            values, source, Quantiser(kind, IMATRIX_KEY in tensor.file.keys, stamps.is_ours(tensor.file))
        )
    elif "computed" in wanted.transform:  # others compute these in float32, where late positions lose digits
        wrong = not np.allclose(values, source, rtol=1e-6, atol=3e-4 if is_positions else 5e-7)
    elif is_positions:  # a fixture computes these sines, whose last bit depends on the processor
        wrong = not np.allclose(values, source, rtol=0, atol=2**-24)
    elif "LoRA" in wanted.transform:  # another machine sums the update in another order
        ulp = {"F32": 2**-22, "F16": 2**-11, "BF16": 2**-8}[kind.name]
        wrong = not np.allclose(values, source, rtol=ulp, atol=2**-20 * np.abs(source).max() + 2**-25)
    else:
        wrong = not exact and not np.array_equal(values, source)
    return Difference(wrong, float(np.square(values - source).sum()), float(np.square(source).sum()))
