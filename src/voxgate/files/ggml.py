"""ggml's tensor types, and its own quantiser, which ships in the transcribe-cpp-native wheel."""

import ctypes
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from voxgate.files.gguf_package import constants


@dataclass(frozen=True)
class TensorType:
    name: str
    code: int
    block_weights: int
    block_bytes: int

    @property
    def quantised(self) -> bool:
        return self.block_weights > 1

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes


TYPES = {kind.name: TensorType(kind.name, kind.value, *size) for kind, size in constants.GGML_QUANT_SIZES.items()}
FLOATS = ("F32", "F16", "BF16")
_OF_ACTIVATIONS = ("Q8_1", "Q8_K")
WEIGHT_TYPES = (*FLOATS, *(name for name, kind in TYPES.items() if kind.quantised and name not in _OF_ACTIVATIONS))


def float_dtype(name: str) -> np.dtype:
    return np.dtype({"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}[name])


@cache
def _library() -> ctypes.CDLL:
    import transcribe_cpp_native

    folder = Path(transcribe_cpp_native.descriptor()["artifact_dir"])
    return ctypes.CDLL(str(min(folder.glob("*ggml-base*"))))


def _address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def encode(values: np.ndarray, kind: TensorType) -> np.ndarray:
    """The bytes of `values` in type `kind`. Threads run this in parallel."""
    if not kind.quantised:
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values, float_dtype(kind.name)).reshape(-1).view(np.uint8)
    rows = np.ascontiguousarray(values, np.float32)
    packed = np.empty(kind.nbytes(rows.shape), np.uint8)
    extent = map(ctypes.c_int64, (0, *rows.shape))
    importance = np.ones(rows.shape[-1], np.float32)  # the coarsest types abort without one
    needed = _library().ggml_quantize_requires_imatrix(kind.code) & 0xFF
    weighted = _address(importance) if needed else None
    _library().ggml_quantize_chunk(kind.code, _address(rows), _address(packed), *extent, weighted)
    return packed


def decode(packed: np.ndarray, kind: TensorType) -> np.ndarray:
    """The flat float32 values of contiguous bytes in type `kind`."""
    if not kind.quantised:
        return packed.reshape(-1).view(float_dtype(kind.name)).astype(np.float32)
    values = np.empty(packed.size // kind.block_bytes * kind.block_weights, np.float32)
    dequantise = getattr(_library(), f"dequantize_row_{kind.name.lower().replace('_k', '_K')}")
    dequantise(_address(packed), _address(values), ctypes.c_int64(values.size))
    return values


def all_zero(values: np.ndarray) -> bool:
    """The first few values nearly always settle it."""
    return not (values.flat[:64].any() or values.any())


def all_finite(values: np.ndarray) -> bool:
    """Like `np.isfinite(values).all()`, but at memory speed for 16-bit floats too."""
    signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
    infinity = int(np.array(np.inf, values.dtype).view(unsigned.dtype))
    sign = 1 << (8 * values.itemsize - 1)
    return int(signed.max()) < infinity and int(unsigned.max()) < sign + infinity
