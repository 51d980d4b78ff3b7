"""Users keep dumps that were made from the fixtures, so their weights never change."""

import hashlib

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers import model
from voxgate.fixtures.shapes import SHAPES

DIGESTS = {
    "tiny-2507": "1a685df9cd9628aa",
    "tiny-2602": "3466a192fe1e4117",
    "wide-2507": "ad470590713eb002",
    "wide-2602": "45dd503d46f3fcfe",
    "llama-2507": "00335d73dc11dfc7",
    "speaking-2507": "2f4bf26b335277b9",
    "speaking-2602": "a855cd1d960c3373",
    "trained-2507": "1cc979fe545af563",
}


@pytest.mark.parametrize("name", [name for name in SHAPES if not name.startswith("full")])
def test_a_fixture_keeps_its_weights(name):
    tensors = {
        key: values for path in model(name).glob("model*.safetensors") for key, values in load_file(path).items()
    }
    if name.endswith("2507") and not name.startswith("trained"):
        # The last bit of a few of these sines depends on the processor's power function.
        table = tensors.pop("audio_tower.embed_positions.weight")
        angles = np.outer(np.arange(1500), 1e4 ** -np.linspace(0, 1, table.shape[1] // 2))
        np.testing.assert_allclose(table, np.hstack([np.sin(angles), np.cos(angles)]), rtol=0, atol=6e-8)
    hasher = hashlib.sha256()
    for key in sorted(tensors):
        hasher.update(key.encode() + tensors[key].tobytes())
    assert hasher.hexdigest()[:16] == DIGESTS[name]
