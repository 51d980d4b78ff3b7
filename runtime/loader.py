"""Open a GGUF file as a model."""

from pathlib import Path

from voxgate import model_file
from voxgate.devices import prepare_device
from voxgate.errors import VoxgateError, some
from voxgate.gguf_file import GgufFile
from voxgate.runtime.model import Model
from voxgate.runtime.tokenizer import Tokenizer
from voxgate.runtime.weights import Weights


def load(path: str | Path, device: str = "cpu") -> Model:
    """Map a file of either family, whichever tool wrote it."""
    file = GgufFile(Path(path))
    hp = model_file.hyperparameters(file)
    if faults := [finding.message for finding in model_file.structure_findings(file, hp)]:
        raise VoxgateError(f"{path} cannot be run: {some(faults)}. Convert it again.")
    prepare_device(device)
    return Model(Weights.map(file, device), hp, Tokenizer(file.keys[model_file.TOKENS_KEY]))
