"""The HF model, taken apart into stages."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from voxgate.files.gguf_file import row_slices
from voxgate.model.gates import EMBEDDED, ENCODED, FUSED, HIDDEN, MEL, PROJECTED, STEM, Gate, Part, Side, block_gate
from voxgate.model.hparams import (
    CHUNK_FRAMES,
    FRAMES_PER_TOKEN,
    LEFT_PAD_TOKENS,
    SAMPLE_RATE,
    TOKEN_SAMPLES,
    Hyperparameters,
)
from voxgate.parity.family_rules import FamilyRules, rules_for
from voxgate.parity.reference.config import load_config, side_settings
from voxgate.parity.reference.prompts import Prompter
from voxgate.parity.reference.stage import Stage
from voxgate.parity.reference.weights import EMBEDDING, HEAD, Loader, Storage, adapted
from voxgate.request import Request
from voxgate.support import cache
from voxgate.support.hub import CheckpointFiles

# Values that flow between stages without being gates.
SAMPLES, IDS, WHISPER_STEM, ALL_LOGITS = "samples", "ids", "enc.stem", "logits"


@dataclass(frozen=True)
class Case:
    """One clip under one request."""

    reference: "Reference"
    samples: np.ndarray
    padded: Tensor
    prompt: list[int]
    delay: int  # Realtime, in tokens
    streamed: bool
    inner: Sequence[Gate] = ()  # those that get stages
    original: tuple[np.ndarray, int] | None = None  # what the port itself mixed and resampled, and its rate

    @property
    def hp(self) -> Hyperparameters:
        return self.reference.hp

    @property
    def rules(self) -> FamilyRules:
        return self.reference.rules

    @property
    def audio_tokens(self) -> int:
        return len(self.padded) // TOKEN_SAMPLES

    @cached_property
    def stages(self) -> list[Stage]:
        """From the samples and the ids to the last norm."""
        whole = [*self.reference.encoder_stages(), *self.reference.decoder_stages(self.delay)]
        return [stage for host in whole for stage in host.opened(self._inside(host))]

    def _inside(self, stage: Stage) -> dict[str, Part]:
        if stage.stack:
            gates = [gate for gate in self.inner if gate.host == stage.gate and gate.block is not None]
        else:
            gates = [gate for gate in self.inner if stage.gate in (STEM, WHISPER_STEM) and gate.block is None]
        return {gate.name: gate.part for gate in gates if gate.part}

    def head(self, steps: Sequence[int]) -> Stage:
        """The stage of the logits that predict these generated tokens."""
        return self.reference.head_stage([len(self.prompt) - 1 + step for step in steps])


class _Recorder(nn.Module):
    """Stands in for a stack's blocks, and notes what HF passes them."""

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        self.kwargs = kwargs
        return hidden_states


class _Mel(nn.Module):
    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.extractor = extractor

    def forward(self, samples: Tensor) -> Tensor:
        settings = {"sampling_rate": SAMPLE_RATE, "truncation": False, "padding": "longest", "return_tensors": "pt"}
        return self.extractor(samples.cpu().numpy(), **settings).input_features[0].T.to(samples.device)


class _Table(nn.Module):
    """The embedding or the head, read in slices."""

    def __init__(self, loader: Loader, table: str, shape: tuple[int, int], widened: bool) -> None:
        super().__init__()
        self.loader, self.table, self.width, self._widened = loader, table, shape[1], widened
        self.slices = [slice(*rows) for rows in row_slices(shape, 1 << (22 if widened else 24))]

    def _project(self, x: Tensor, rows: slice) -> Tensor:
        weight = self.loader.load(self.table, rows, self._widened)
        logits, adapter = F.linear(x, weight), self.loader.adapter(self.table, rows)
        return adapted(adapter, x, logits) if adapter else logits

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return torch.cat([self._project(x, rows) for rows in self.slices], dim=1)
        found = torch.empty(len(x), self.width, device=x.device)
        for rows in self.slices:
            if (here := (rows.start <= x) & (x < rows.stop)).any():
                found[here] = F.embedding(x[here] - rows.start, self.loader.load(self.table, rows))
        return found


def _hollow(stack: Any, norm: str) -> tuple[list[nn.Module], nn.Module]:
    """Take the blocks and the last norm out of an HF stack. What is left builds their masks and positions."""
    taken = list(stack.layers), getattr(stack, norm)
    stack.layers = nn.ModuleList([_Recorder()])
    setattr(stack, norm, nn.Identity())
    if hasattr(stack, "rotary_emb"):  # its frequencies are in no checkpoint
        stack.rotary_emb = type(stack.rotary_emb)(config=stack.config)
    return taken


def _direct(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return forward(x)


class Reference:
    """`hp` only names and sizes the gates; the maths follows HF's own reading of the checkpoint."""

    def __init__(
        self, files: CheckpointFiles, hp: Hyperparameters, device: str = "cpu", storage: Storage | None = None
    ) -> None:
        self.files, self.hp, self.device = files, hp, device
        self.config, extractor = load_config(files)
        self._realtime = self.config.model_type == "voxtral_realtime"
        self.loader = Loader(files, self.config, device, storage)
        self._mel = _Mel(extractor)
        architecture = transformers.VoxtralRealtimeModel if self._realtime else transformers.VoxtralModel
        with torch.device("meta"):
            self._hf = architecture(self.config).eval()
        self._encoder = _hollow(self._hf.audio_tower, "norm" if self._realtime else "layer_norm")
        self._decoder = _hollow(self._hf.language_model, "norm")
        if self._realtime:
            self._hf.time_embedding = type(self._hf.time_embedding)(self.config.text_config.hidden_size)
        self.rules = rules_for(hp)
        self.kept: dict[str, Any] = {}  # what replays keep for as long as this reference lives
        self._settings = side_settings(self.config, extractor)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.files.tekken)

    def digest(self, stage: Stage) -> str:
        """Of the stage's weights and settings."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            weights = list(pool.map(self.loader.digest, stage.weights))
        return cache.digest(self.device, self._settings[stage.side], weights)

    def case(self, samples: np.ndarray, request: Request) -> Case:
        prompt, padded = self.prompter.encode(samples, request)
        delay = len(prompt) - 1 - LEFT_PAD_TOKENS if self._realtime else 0
        return Case(self, samples, torch.tensor(padded, device=self.device), prompt, delay, request.stream)

    def _recorded(self, stack: Any) -> Callable[[int], dict[str, Any]]:
        @lru_cache(maxsize=1)
        def for_rows(count: int) -> dict[str, Any]:
            with torch._C.DisableTorchFunction():  # a stage's patches are not meant for this forward
                stack(inputs_embeds=torch.zeros(1, count, 1, device=self.device), use_cache=False)
            return stack.layers[0].kwargs

        return for_rows

    def time_condition(self, delay: float) -> Tensor:
        return self._hf.time_embedding(torch.tensor([float(delay)], device=self.device))[None]

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._hf.language_model.rotary_emb(positions.float(), positions[None])

    def encoder_stages(self) -> Iterator[Stage]:
        """Each takes any number of rows, since a port's own input to it may be too long or too short."""
        tower, (blocks, norm), side = self._hf.audio_tower, self._encoder, Side.ENCODER
        yield Stage(MEL, (SAMPLES,), side, self._mel, "", _direct)
        if self._realtime:
            previous, norm_name, call, kwargs = STEM, "norm", _batched, self._recorded(tower)
            yield Stage(STEM, (MEL,), side, tower.embedder, "audio_tower.embedder.", lambda f, x: _batched(f, x.T))
        else:
            previous, norm_name, call, kwargs = WHISPER_STEM, "layer_norm", _by_chunk, _unmasked
            yield Stage(WHISPER_STEM, (MEL,), side, tower, "audio_tower.", _whisper_stem)
        for n, block in enumerate(blocks):
            gate = block_gate(side, n)
            yield Stage(gate, (previous,), side, block, f"audio_tower.layers.{n}.", call, kwargs, self.hp.encoder, n)
            previous = gate
        yield Stage(ENCODED, (previous,), side, norm, f"audio_tower.{norm_name}.", _direct)
        yield Stage(PROJECTED, (ENCODED,), side, self._hf.multi_modal_projector, "multi_modal_projector.", _stacked)

    def _fuse(self, _: object, embedded: Tensor, audio: Tensor, ids: Tensor) -> Tensor:
        if self._realtime:
            return embedded[: len(audio)] + audio[: len(embedded)]
        placeholders = ids[: len(embedded)] == self.config.audio_token_id
        placeholders &= placeholders.cumsum(0) <= len(audio)  # one that the model generates stays a token
        return embedded.masked_scatter(placeholders[:, None], audio)

    def table(self, name: str, widened: bool = True) -> _Table:
        text = self.config.text_config
        return _Table(self.loader, name, (text.vocab_size, text.hidden_size), widened)

    def decoder_stages(self, delay: int) -> Iterator[Stage]:
        def call(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
            condition = {"t_cond": self.time_condition(delay)} if self._realtime else {}
            return forward(x[None], **condition)[0]

        (blocks, norm), side = self._decoder, Side.DECODER
        yield Stage(EMBEDDED, (IDS,), side, self.table(EMBEDDING), "", _direct, table=EMBEDDING)
        yield Stage(FUSED, (EMBEDDED, PROJECTED, IDS), side, nn.Identity(), "", self._fuse)
        previous, kwargs = FUSED, self._recorded(self._hf.language_model)
        for n, block in enumerate(blocks):
            gate = block_gate(side, n)
            yield Stage(gate, (previous,), side, block, f"layers.{n}.", call, kwargs, self.hp.decoder, n)
            previous = gate
        yield Stage(HIDDEN, (previous,), side, norm, "norm.", _direct)

    def head_stage(self, positions: Sequence[int], widened: bool = True) -> Stage:
        """The logits after each of these positions, or after the last where a faulty input has too few."""

        def call(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
            return forward(x[[min(position, len(x) - 1) for position in positions]])

        return Stage(ALL_LOGITS, (HIDDEN,), Side.DECODER, self.table(HEAD, widened), "", call, table=HEAD)


def _batched(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return forward(x[None])[0]


def _unmasked(_: int) -> dict[str, Any]:
    return {"attention_mask": None}


def _by_chunk(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return torch.cat([_batched(forward, chunk) for chunk in x.split(CHUNK_FRAMES)])


def _whisper_stem(forward: Callable[..., Tensor], mel: Tensor) -> Tensor:
    """HF takes only whole chunks. The zeros that fill one are what its convolutions would pad a shorter one with."""
    chunks = F.pad(mel, (0, 0, 0, -len(mel) % (2 * CHUNK_FRAMES))).split(2 * CHUNK_FRAMES)
    return torch.cat([forward(chunk.T[None])[0][0] for chunk in chunks])[: len(mel) // 2]


def _stacked(forward: Callable[..., Tensor], frames: Tensor) -> Tensor:
    tokens = len(frames) // FRAMES_PER_TOKEN
    return forward(frames[: tokens * FRAMES_PER_TOKEN].reshape(tokens, -1))
