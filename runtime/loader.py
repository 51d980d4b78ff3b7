"""Open a GGUF file as a model."""

from pathlib import Path

from voxgate.files.gguf_file import Keys
from voxgate.files.model_files import ModelFiles
from voxgate.runtime.model import Model
from voxgate.runtime.text.tokenizer import Tokenizer
from voxgate.runtime.weights import Weights
from voxgate.support.devices import prepare_device


def load(path: str | Path, device: str = "cpu", mmproj: str | Path | None = None) -> Model:
    """Map a model of either family and layout, whichever tool wrote it. By default, an mmproj is found beside it."""
    files = ModelFiles.open(path, mmproj)
    hp = files.hyperparameters()
    files.require_sound(hp)
    prepare_device(device)
    return Model(Weights(files.tensors(hp), hp, device), hp, Tokenizer(files.main.keys[Keys.Tokenizer.LIST]))
