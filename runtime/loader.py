"""Open a GGUF file as a model."""

from pathlib import Path

from voxgate.errors import VoxgateError, some
from voxgate.files.gguf_file import GgufFile
from voxgate.files.layouts import transcribe_cpp
from voxgate.runtime.model import Model
from voxgate.runtime.text.tokenizer import Tokenizer
from voxgate.runtime.weights import Weights
from voxgate.support.devices import prepare_device


def load(path: str | Path, device: str = "cpu") -> Model:
    """Map a file of either family, whichever tool wrote it."""
    file = GgufFile(Path(path))
    hp = transcribe_cpp.hyperparameters(file)
    if faults := [finding.message for finding in transcribe_cpp.structure_findings(file, hp)]:
        raise VoxgateError(f"{path} cannot be run: {some(faults)}. Convert it again.")
    prepare_device(device)
    return Model(Weights.map(file, device), hp, Tokenizer(file.keys[transcribe_cpp.TOKENS_KEY]))
