"""What a port is given: a checkpoint and a clip."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import transformers

from tests import helpers
from voxgate.audio import load_audio
from voxgate.fixtures import shapes
from voxgate.model.catalog import catalog
from voxgate.model.hparams import LEFT_PAD_TOKENS, TOKEN_SAMPLES
from voxgate.parity.reference.prompts import Prompter
from voxgate.request import Request
from voxgate.support import cache


def hyperparameters(name):
    if name in helpers.FAMILIES:
        return shapes.with_depth(shapes.SHAPES[f"tiny-{name}"], 3, 3)
    return shapes.SHAPES[name]


@lru_cache
def entries(hp):
    """The catalog, by GGUF name."""
    return {entry.name: entry for entry in catalog(hp)}


@dataclass(frozen=True)
class Source:
    model: str  # as `helpers.model` takes it
    seconds: int | None = None  # of the long clip; None is the short clip
    float32: bool = False  # a copy of the model whose values do not fit 16 bits

    @property
    def hp(self):
        return hyperparameters(self.model)

    @property
    def folder(self):
        return _float32_copy(self.model) if self.float32 else helpers.model(self.model)

    @property
    def audio(self):
        return helpers.excerpt(self.seconds) if self.seconds else helpers.SHORT

    @property
    def request(self):
        return Request() if self.hp.family.streams else Request(max_tokens=1)

    @property
    def speech(self):
        """The audio tokens that hold the clip. The rest are padding."""
        first = LEFT_PAD_TOKENS if self.hp.family.streams else 0
        return range(first, first + len(load_audio(self.audio)) // TOKEN_SAMPLES)


def _float32_copy(name):
    def write(into):
        folder = helpers.copy_model(name, into / "float32")
        generator = np.random.default_rng(0)
        for path in sorted(folder.glob("*.safetensors")):
            with helpers.editing_tensors(path) as tensors:
                for key in sorted(key for key in tensors if tensors[key].dtype != np.float32):
                    jitter = generator.uniform(0.99, 1.01, tensors[key].shape)
                    tensors[key] = (tensors[key].astype(np.float32) * jitter).astype(np.float32)
        with helpers.editing_json(folder / "config.json") as config:
            config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}

    return cache.entry("tests", f"float32-{name}", write) / "float32"


@lru_cache(4)
def loaded(folder):
    """Shared, so edit only a copy."""
    return helpers.hf_model(folder).requires_grad_(False)


@lru_cache(8)
def feature_extractor(folder):
    return transformers.AutoFeatureExtractor.from_pretrained(folder)


@lru_cache(16)
def prompt_and_samples(source):
    prompt, padded = Prompter(source.folder / "tekken.json").encode(load_audio(source.audio), source.request)
    return torch.tensor(prompt), padded


@lru_cache(16)
def fed_tokens(source):
    """What follows the prompt: in Realtime the right model's tokens to the end of the audio, and in 2507 nothing."""
    if not source.hp.family.streams:
        return torch.zeros(0, dtype=torch.long)
    prompt, samples = prompt_and_samples(source)
    inputs = helpers.hf_inputs(source.folder, load_audio(source.audio), source.request)
    positions = len(samples) // TOKEN_SAMPLES
    ids = loaded(source.folder).generate(**inputs, max_length=positions, do_sample=False, eos_token_id=None)
    return ids[0, len(prompt) :]
