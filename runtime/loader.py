"""Open a GGUF file as a model."""

from pathlib import Path
from typing import Any

import numpy as np

from voxgate.audio.opening import Source, open_audio
from voxgate.files.gguf_file import Keys
from voxgate.files.model_files import ModelFiles
from voxgate.request import Request
from voxgate.runtime.model import Model
from voxgate.runtime.text.tokenizer import Tokenizer
from voxgate.runtime.text.transcript import Transcript
from voxgate.runtime.transcribe import transcribe
from voxgate.runtime.weights import Weights
from voxgate.support.devices import prepare_device
from voxgate.support.options import from_keywords


class LoadedModel(Model):
    def transcribe(self, audio: Source | np.ndarray, **options: Any) -> Transcript:
        """`audio` is a file's path, its bytes, a file object, or 16 kHz samples. The keywords are a `Request`'s."""
        request = from_keywords(Request, options)
        if isinstance(audio, np.ndarray):
            return transcribe(self, audio, request)
        with open_audio(audio) as opened:
            return transcribe(self, opened, request)


def load(path: str | Path, device: str = "cpu", mmproj: str | Path | None = None) -> LoadedModel:
    """Map a model of either family and layout, whichever tool wrote it. By default, an mmproj is found beside it."""
    files = ModelFiles.open(path, mmproj)
    hp = files.hyperparameters()
    files.require_sound(hp)
    prepare_device(device)
    return LoadedModel(Weights(files.tensors(hp), hp, device), hp, Tokenizer(files.main.keys[Keys.Tokenizer.LIST]))
