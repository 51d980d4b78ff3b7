"""Each kernel equals dequantise-then-multiply, with the gguf package's own dequantiser."""

import os
import platform
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import ROOT, relative
from voxgate.files import ggml
from voxgate.runtime import weights
from voxgate.runtime.attention import attend
from voxgate.runtime.kernels.formats import UNPACK, widen_with_torch

WITH_KERNELS = {name: ggml.TYPES[name] for name in (*ggml.FLOATS, *UNPACK)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITH_KERNELS.values(), ids=WITH_KERNELS)
@settings(max_examples=30)
@given(
    st.integers(1, 220),
    st.integers(1, 20),
    st.integers(1, 8) | st.integers(9, 150),
    st.integers(0, 2**32),
    st.sampled_from([1e-3, 1, 300]),
)
def test_kernels(kind, rows, blocks, tokens, seed, spread):
    random = np.random.default_rng(seed)
    columns = blocks * (kind.block_weights if kind.quantised else 24)  # floats also where the lanes do not fit
    packed = ggml.encode(random.standard_t(3, (rows, columns)) * spread / 20, kind)
    wanted = gguf.dequantize(packed.reshape(rows, -1), gguf.GGMLQuantizationType(kind.code))
    x = random.standard_normal((tokens, columns), np.float32)
    matrix = weights.Matrix(packed, kind, (rows, columns), "cpu")

    assert np.array_equal(widen_with_torch(torch.from_numpy(packed).view(rows, -1), kind), wanted)
    assert np.array_equal(matrix.multiply(torch.eye(columns)[-300:]).T, wanted[:, -300:])
    error = matrix.multiply(torch.from_numpy(x)).numpy() - x.astype(np.float64) @ wanted.T
    assert (np.abs(error) <= 1e-6 * (np.abs(x) @ np.abs(wanted).T)).all()


@pytest.mark.parametrize("name", [name for name in ggml.WEIGHT_TYPES if name not in WITH_KERNELS])
def test_every_other_type_that_ggml_can_dequantise(name):
    """On random bytes, since the coarsest quantisers take seconds to start."""
    kind, random = ggml.TYPES[name], np.random.default_rng(0)
    packed = random.integers(0, 60, (5, kind.nbytes((512,))), np.uint8)  # which keeps every scale finite
    matrix = weights.Matrix(packed, kind, (5, 512), "cpu")
    found = matrix.multiply(torch.eye(512)).T
    assert found.any() and torch.equal(found[[3, 1]], matrix.rows(torch.tensor([3, 1])))
    if name != "Q1_0":  # which the gguf package cannot dequantise
        np.testing.assert_allclose(found, gguf.dequantize(packed, gguf.GGMLQuantizationType(kind.code)), rtol=1e-6)


@pytest.mark.parametrize("columns", [1024, 1000], ids=["kernel", "torch"])
def test_a_matrix_of_several_tiles(columns, name="BF16"):
    random, kind = np.random.default_rng(0), ggml.TYPES[name]
    packed = ggml.encode(random.standard_normal((9000, columns), np.float32), kind)
    x = torch.from_numpy(random.standard_normal((20, columns), np.float32))
    wanted = x.double() @ torch.from_numpy(ggml.decode(packed, kind)).view(9000, columns).double().T
    torch.testing.assert_close(
        weights.Matrix(packed, kind, (9000, columns), "cpu").multiply(x), wanted.float(), atol=2e-4, rtol=0
    )


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(2, 300), st.sampled_from([5, 24, 64]), st.sampled_from([0.1, 1, 8]))
def test_unmasked_attention(heads, time, size, spread):
    q, k, v = (spread * torch.randn(3, time, heads, size, generator=torch.Generator().manual_seed(time))).transpose(
        1, 2
    )
    wanted = (q.double() @ k.double().mT / size**0.5).softmax(-1) @ v.double()
    assert relative(attend(q, k, v, None), wanted) < 1e-6 * max(spread, 1)


@pytest.mark.slow
def test_no_two_variants_share_a_cache_file(tmp_path):
    """Also runs the narrow panels of a processor without AVX-512."""
    narrow = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    script = """if True:
        from tests.runtime.test_kernels import test_a_matrix_of_several_tiles as multiply
        from voxgate.runtime.kernels.panels import PANEL
        assert PANEL == 16
        multiply(1024, "BF16"), multiply(1024, "F32")
    """
    subprocess.run([sys.executable, "-c", script], env=narrow, cwd=ROOT, check=True)
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) == 3


def widens_every_half_and_a_quantised_type():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 1).repeat(16, 1)
    matrix = weights.Matrix(halves.view(np.uint8).ravel(), ggml.TYPES["F16"], halves.shape, "cpu")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(matrix.multiply(torch.full((1, 16), 1 / 16))[0], halves[:, 0].astype(np.float32))
    test_kernels.hypothesis.inner_test(ggml.TYPES["Q4_K"], rows=7, blocks=2, tokens=3, seed=0, spread=1)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="F16C is an extension of x86")
def test_a_processor_without_f16c(tmp_path):
    plain = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    script = "from tests.runtime.test_kernels import widens_every_half_and_a_quantised_type as test; test()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | plain, cwd=ROOT, check=True)
