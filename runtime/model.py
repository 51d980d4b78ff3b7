"""The model. Its modules are named after the gates, so ordinary forward hooks tap them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from voxgate.model.hparams import Hyperparameters
from voxgate.model.vocabulary import AUDIO
from voxgate.runtime.attention import Past
from voxgate.runtime.frontend import LogMel
from voxgate.runtime.layers import Block, Embedding, Linear, Mlp, Norm, Stem
from voxgate.runtime.text.tokenizer import Tokenizer
from voxgate.runtime.weights import Weights


class Encoder(nn.Module):
    def __init__(self, weights: Weights, hp: Hyperparameters) -> None:
        super().__init__()
        self.mel = LogMel(weights / "frontend", hp.mel_max)
        weights = weights / "enc"
        self.embedder = Stem(weights / "conv")
        self.positions = weights.floats("pos_emb.weight") if hp.family.whisper_encoder else None
        self.block = nn.ModuleList(Block(weights / f"blocks.{n}", hp.encoder) for n in range(hp.encoder.layers))
        self.norm = Norm(weights / ("ln_post" if hp.family.whisper_encoder else "final_norm"), hp.encoder.eps)

    def forward(self, mel: Tensor, past: Past | None = None, context: dict[int, Tensor] | None = None) -> Tensor:
        """A whole 30 s chunk (2507), or the next frames after `past` and `context` (Realtime)."""
        x = self.embedder(mel, context)
        if self.positions is not None:
            x = x + self.positions
        span = past.advance(len(x)) if past else None
        for n, block in enumerate(self.block):
            x = block(x, [(span, past.caches[n])] if past else [])
        return self.norm(x)


class Projector(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, self.first.matrix.shape[1]))


class Splice(nn.Module):
    """2507: the audio takes the place of its placeholders."""

    def forward(self, embedded: Tensor, audio: Tensor, ids: Tensor) -> Tensor:
        places = (ids == AUDIO).nonzero().flatten()[: len(audio)]  # one that the model generates stays a token
        return embedded.index_put((places,), audio) if len(audio) else embedded


class Add(nn.Module):
    """Realtime: every position is a token plus 80 ms of audio."""

    def forward(self, embedded: Tensor, audio: Tensor, ids: Tensor) -> Tensor:
        return embedded + audio


@dataclass(frozen=True)
class Step:
    """One recording's share of a pass through the decoder."""

    past: Past
    ids: Sequence[int]
    audio: Tensor
    draft: Sequence[int] = ()  # guesses at the tokens that follow `ids`
    predicts: bool = True  # whether any token follows
    scales: list[Tensor] | None = None  # the same for all steps of a pass


class Decoder(nn.Module):
    def __init__(self, weights: Weights, hp: Hyperparameters) -> None:
        super().__init__()
        self.token_emb = Embedding(weights / "token_embd")
        self.audio_injected = Add() if hp.family.streams else Splice()
        self.block = nn.ModuleList(Block(weights / f"blocks.{n}", hp.decoder) for n in range(hp.decoder.layers))
        self.out_before_head = Norm(weights / "output_norm", hp.decoder.eps)
        self.logits_raw = Linear(weights / ("token_embd" if hp.family.tied_head else "output"))
        if hp.family.streams:
            self.time_frequencies = weights.floats("time_embed.inv_freq")

    def ffn_scales(self, delay: int) -> list[Tensor]:
        """Realtime: how the delay scales each block's FFN input."""
        angles = delay * self.time_frequencies
        condition = torch.cat([angles.cos(), angles.sin()])[None]
        return [1 + block.get_submodule("ada")(condition) for block in self.block]

    def _embed(self, step: Step) -> Tensor:
        tokens = torch.tensor([*step.ids, *step.draft], device=step.audio.device)
        return self.audio_injected(self.token_emb(tokens), step.audio, tokens)

    def forward(self, steps: Sequence[Step]) -> tuple[Tensor, ...]:
        """What the head reads, for each step."""
        x, scales = torch.cat([self._embed(step) for step in steps]), steps[0].scales
        lengths = [len(step.ids) + len(step.draft) for step in steps]
        spans = [step.past.advance(length) for step, length in zip(steps, lengths, strict=True)]
        for n, block in enumerate(self.block):
            parts = [(span, step.past.caches[n]) for span, step in zip(spans, steps, strict=True)]
            x = block(x, parts, scales[n] if scales else None)
        return self.out_before_head(x).split(lengths)

    def pick(self, hidden: Tensor) -> list[int]:
        """The greedy choice after each row."""
        return self.logits_raw(hidden).argmax(1).tolist()


class Model(nn.Module):
    """Holds no state of a run, so one model serves any number of them."""

    def __init__(self, weights: Weights, hp: Hyperparameters, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.hp, self.tokenizer, self.device = hp, tokenizer, weights.device
        self.enc = Encoder(weights, hp)
        self.proj = Projector(weights / "proj.linear_1", weights / "proj.linear_2")
        self.dec = Decoder(weights / "dec", hp)
