"""Users keep dumps that were made from the fixtures, so their weights never change."""

import hashlib

import pytest
from safetensors.numpy import load_file

from tests.helpers import model
from voxgate.fixtures.shapes import SHAPES

DIGESTS = {
    "tiny-2507": "41ff932a5a52b2e8",
    "tiny-2602": "3466a192fe1e4117",
    "wide-2507": "77d5f3c7ba171b15",
    "wide-2602": "45dd503d46f3fcfe",
    "speaking-2507": "040bd5e773eb6167",
    "speaking-2602": "a855cd1d960c3373",
    "trained-2507": "1cc979fe545af563",
}


@pytest.mark.parametrize("name", [name for name in SHAPES if not name.startswith("full")])
def test_a_fixture_keeps_its_weights(name):
    tensors = {
        key: values for path in model(name).glob("model*.safetensors") for key, values in load_file(path).items()
    }
    hasher = hashlib.sha256()
    for key in sorted(tensors):
        hasher.update(key.encode() + tensors[key].tobytes())
    assert hasher.hexdigest()[:16] == DIGESTS[name]
