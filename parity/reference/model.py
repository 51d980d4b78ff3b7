"""The HF model, taken apart into stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from voxgate.files.gguf_file import row_slices
from voxgate.model.gates import MEL
from voxgate.model.hparams import CHUNK_FRAMES, HOP, LEFT_PAD_TOKENS, SAMPLE_RATE, TOKEN_SAMPLES, Hyperparameters
from voxgate.parity.reference.config import load_config
from voxgate.parity.reference.prompts import Prompter
from voxgate.parity.reference.stage import Stage
from voxgate.parity.reference.weights import EMBEDDING, HEAD, Storage, Weights, adapted
from voxgate.request import Request
from voxgate.support.hub import CheckpointFiles

# Values that flow between stages without being gates.
SAMPLES, IDS, STEM, ALL_LOGITS = "samples", "ids", "enc.stem", "logits"
AUDIO, HIDDEN = "proj.out", "dec.out_before_head"


@dataclass(frozen=True)
class Case:
    """One clip under one request."""

    reference: "Reference"
    samples: np.ndarray
    padded: Tensor
    prompt: list[int]
    streamed: bool

    @property
    def hp(self) -> Hyperparameters:
        return self.reference.hp

    @property
    def audio_tokens(self) -> int:
        return len(self.padded) // TOKEN_SAMPLES

    @property
    def delay(self) -> int:
        return len(self.prompt) - 1 - LEFT_PAD_TOKENS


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

    def __init__(self, weights: Weights, table: str, shape: tuple[int, int]) -> None:
        super().__init__()
        self.weights, self.table, self.width = weights, table, shape[1]
        self.slices = [slice(*rows) for rows in row_slices(shape, 1 << 22)]

    def _project(self, x: Tensor, rows: slice) -> Tensor:
        logits, adapter = F.linear(x, self.weights.load(self.table, rows)), self.weights.adapter(self.table, rows)
        return adapted(adapter, x, logits) if adapter else logits

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return torch.cat([self._project(x, rows) for rows in self.slices], dim=1)
        found = torch.empty(len(x), self.width, device=x.device)
        for rows in self.slices:
            if (here := (rows.start <= x) & (x < rows.stop)).any():
                found[here] = F.embedding(x[here] - rows.start, self.weights.load(self.table, rows))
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
        self.weights = Weights(files, self.config, device, storage)
        self.prompter, self._mel = Prompter(files.tekken), _Mel(extractor)
        with torch.device("meta"):
            self._hf = (transformers.VoxtralRealtimeModel if hp.family.streams else transformers.VoxtralModel)(
                self.config
            ).eval()
        self._encoder = _hollow(self._hf.audio_tower, "norm" if hp.family.streams else "layer_norm")
        self._decoder = _hollow(self._hf.language_model, "norm")
        if hp.family.streams:
            self._hf.time_embedding = type(self._hf.time_embedding)(self.config.text_config.hidden_size)

    def case(self, samples: np.ndarray, request: Request) -> Case:
        prompt, padded = self.prompter.encode(samples, request)
        return Case(self, samples, torch.tensor(padded, device=self.device), prompt, request.stream)

    def _recorded(self, stack: Any, positions: int) -> dict[str, Any]:
        stack(inputs_embeds=torch.zeros(1, positions, 1, device=self.device), use_cache=False)
        return stack.layers[0].kwargs

    def time_condition(self, delay: int) -> Tensor:
        return self._hf.time_embedding(torch.tensor([float(delay)], device=self.device))[None]

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._hf.language_model.rotary_emb(positions.float(), positions[None])

    def encoder_stages(self, case: Case) -> list[Stage]:
        tower, (blocks, norm), hp = self._hf.audio_tower, self._encoder, self.hp
        if hp.family.streams:
            frames = len(case.padded) // HOP // 2
            kwargs, norm_name = self._recorded(tower, frames), "norm"
            stem = Stage(
                "enc.embedder.out", (MEL,), tower.embedder, "audio_tower.embedder.", lambda f, x: f(x.T[None])[0]
            )
        else:
            frames, kwargs, norm_name = CHUNK_FRAMES, {"attention_mask": None}, "layer_norm"
            stem = Stage(STEM, (MEL,), tower, "audio_tower.", partial(_by_chunk, 2 * frames, lambda f, x: f(x.mT)[0]))
        stages = [Stage(MEL, (SAMPLES,), self._mel, "", _direct), stem]
        call = partial(_by_chunk, frames, _direct)
        for n, block in enumerate(blocks):
            stages.append(
                Stage(
                    f"enc.block.{n}.out",
                    (stages[-1].gate,),
                    block,
                    f"audio_tower.layers.{n}.",
                    call,
                    kwargs,
                    hp.encoder,
                )
            )
        projector = self._hf.multi_modal_projector
        stacked = projector.linear_1.in_features
        return [
            *stages,
            Stage("enc.out", (stages[-1].gate,), norm, f"audio_tower.{norm_name}.", _direct),
            Stage(AUDIO, ("enc.out",), projector, "multi_modal_projector.", lambda f, x: f(x.reshape(-1, stacked))),
        ]

    def _fuse(self, _: object, embedded: Tensor, audio: Tensor, ids: Tensor) -> Tensor:
        if self.hp.family.streams:
            return embedded + audio[: len(ids)]
        placeholders = ids == self.config.audio_token_id
        placeholders &= placeholders.cumsum(0) <= len(audio)  # one that the model generates stays a token
        return embedded.masked_scatter(placeholders[:, None], audio)

    def table(self, name: str) -> _Table:
        return _Table(self.weights, name, (self.config.text_config.vocab_size, self.config.text_config.hidden_size))

    def decoder_stages(self, case: Case, positions: int) -> list[Stage]:
        def call(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
            return forward(x[None], **({"t_cond": self.time_condition(case.delay)} if self.hp.family.streams else {}))[
                0
            ]

        (blocks, norm), kwargs = self._decoder, self._recorded(self._hf.language_model, positions)
        stages = [
            Stage("dec.token_emb", (IDS,), self.table(EMBEDDING), "", _direct),
            Stage("dec.audio_injected", ("dec.token_emb", AUDIO, IDS), nn.Identity(), "", self._fuse),
        ]
        for n, block in enumerate(blocks):
            stages.append(
                Stage(f"dec.block.{n}.out", (stages[-1].gate,), block, f"layers.{n}.", call, kwargs, self.hp.decoder)
            )
        return [*stages, Stage(HIDDEN, (stages[-1].gate,), norm, "norm.", _direct)]

    def head_stage(self, rows: Sequence[int]) -> Stage:
        """The logits after each of these positions."""
        head = self.table(EMBEDDING if self.hp.family.streams else HEAD)
        return Stage(ALL_LOGITS, (HIDDEN,), head, "", lambda forward, x: forward(x[list(rows)]))


def _by_chunk(frames: int, call: Callable[..., Tensor], forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return torch.cat([call(forward, chunk[None])[0] for chunk in x.split(frames)])
