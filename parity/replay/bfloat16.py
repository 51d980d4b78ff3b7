"""Float32 products of a few rows with bfloat16 weights. torch would first write each weight out as a float32."""

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from voxgate.support.threads import NUMBA_POOL


@njit(parallel=True, cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _products(inputs: np.ndarray, bits: np.ndarray, out: np.ndarray) -> None:
    for row in prange(len(bits)):
        for n in range(len(inputs)):
            total = np.float32(0)
            for column in range(bits.shape[1]):
                weight = np.uint32(np.uint32(bits[row, column]) << 16).view(np.float32)
                total += weight * inputs[n, column]
            out[n, row] = total


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    inputs = x.reshape(-1, x.shape[-1]).contiguous()
    out = inputs.new_empty(len(inputs), len(weight))
    with NUMBA_POOL:
        _products(inputs.numpy(), weight.view(torch.uint16).numpy(), out.numpy())
    return out.view(*x.shape[:-1], -1)
