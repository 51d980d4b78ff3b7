"""The limits are pinned: an error that no fault covers passes a little under each, and fails a little over it."""

import numpy as np
import pytest

from tests.helpers import checked, dumped, rewritten

# The gate, and then the gate that is its input.
GATES = {"2507": ["enc.block.1.out", "enc.block.0.out"], "2602": ["dec.block.1.out", "dec.block.0.out"]}
LIMITS = {
    ("2507", "f32"): 2e-05,
    ("2507", "ggml"): 0.00101,
    ("2507", "ggml-arm"): 0.00101,
    ("2507", "f16"): 0.000924,
    ("2507", "bf16"): 0.00744,
    ("2602", "f32"): 2e-05,
    ("2602", "ggml"): 0.00205,
    ("2602", "ggml-arm"): 0.00205,
    ("2602", "f16"): 0.00104,
    ("2602", "bf16"): 0.00836,
}


@pytest.mark.parametrize(("share", "verdict"), [(0.8, "pass"), (1.25, "fail")])
@pytest.mark.parametrize(("family", "arithmetic"), LIMITS)
def test_an_unlisted_error_at_a_share_of_the_limit(family, arithmetic, share, verdict, tmp_path):
    def with_error(rows):
        noise = np.random.default_rng(0).standard_normal(rows.shape)
        sizes = np.linalg.norm(rows, axis=1, keepdims=True) / np.linalg.norm(noise, axis=1, keepdims=True)
        return rows + share * LIMITS[family, arithmetic] * sizes * noise

    rewritten(GATES[family][0], with_error)(dumped(family, tmp_path))
    report = checked(family, candidate=tmp_path, arithmetic=arithmetic, gate=GATES[family], naming=False)
    assert report.verdict == verdict
