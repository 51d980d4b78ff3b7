"""Voxtral 2507: the audio goes into the prompt in 30 s chunks, then the decoder answers."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.errors import VoxgateError
from voxgate.model.hparams import CHUNK_SAMPLES, HOP, N_FFT, SAMPLE_RATE, TOKEN_SAMPLES
from voxgate.model.vocabulary import AUDIO, BEGIN_AUDIO, BEGIN_INST, BOS, END_INST, EOS, TRANSCRIBE
from voxgate.request import Request
from voxgate.runtime.attention import Past
from voxgate.runtime.decoding import Run
from voxgate.runtime.drafts import Drafts
from voxgate.runtime.loudness import Loudness
from voxgate.runtime.model import Model, Step
from voxgate.runtime.text.tokenizer import Tokenizer
from voxgate.runtime.text.transcript import StopReason, Transcript, cut_short
from voxgate.support.terminal import progress

_CHUNK_TOKENS = CHUNK_SAMPLES // TOKEN_SAMPLES
_PREFILL_TOKENS = 512
_LOOP_TOKENS, _LOOP_REPEATS = 256, 8


def prompt_ids(tokenizer: Tokenizer, request: Request, chunks: int) -> list[int]:
    audio = [BOS, BEGIN_INST, BEGIN_AUDIO] + [AUDIO] * (_CHUNK_TOKENS * chunks)
    if request.instruction is not None:
        return [*audio, *tokenizer.encode(request.instruction), END_INST]
    hint = tokenizer.encode(f"lang:{request.language}") if request.language else []
    return [*audio, END_INST, *hint, TRANSCRIBE]


def require_room(model: Model, request: Request, chunks: int = 1) -> None:
    """Refuse a `--prompt` without which this much audio would fit."""
    context = model.hp.decoder.positions
    bare, whole = (len(prompt_ids(model.tokenizer, asked, chunks)) for asked in (Request(), request))
    if request.prompt and bare < context <= whole:
        raise VoxgateError(f"--prompt is too long: with the audio it takes {whole} tokens of {context}. Shorten it.")


def most_samples(model: Model, request: Request) -> int:
    """The longest audio whose prompt leaves room in the context."""
    room = model.hp.decoder.positions - len(prompt_ids(model.tokenizer, request, 0)) - 1
    return max(0, room // _CHUNK_TOKENS * CHUNK_SAMPLES)


def encode(model: Model, samples: np.ndarray) -> Tensor:
    chunks = math.ceil(len(samples) / CHUNK_SAMPLES)
    padded = F.pad(torch.tensor(samples, device=model.device), (0, chunks * CHUNK_SAMPLES - len(samples)))
    # Centred windows, less the last one. One mel for the whole clip: its maximum and its windows span the chunks.
    mel = model.enc.mel(F.pad(padded[None], (N_FFT // 2, N_FFT // 2 - HOP), "reflect")[0])
    audio = mel.new_empty(chunks, _CHUNK_TOKENS, model.hp.decoder.width)
    with progress("Encoding", chunks * CHUNK_SAMPLES / SAMPLE_RATE, "s of audio") as advance:
        for n, chunk in enumerate(mel.chunk(chunks)):
            audio[n] = model.proj(model.enc(chunk))
            advance(CHUNK_SAMPLES / SAMPLE_RATE)
    return audio.flatten(0, 1)


def _prefill(prompt: list[int], audio: Tensor, past: Past, draft: list[int]) -> Run[list[int]]:
    with progress("Reading the prompt", len(prompt), "tokens") as advance:
        for start in range(0, len(prompt), _PREFILL_TOKENS):
            ids, is_last = prompt[start : start + _PREFILL_TOKENS], start + _PREFILL_TOKENS >= len(prompt)
            heard, audio = audio[: ids.count(AUDIO)], audio[ids.count(AUDIO) :]
            picks = yield Step(past, ids, heard, draft if is_last else (), predicts=is_last)
            advance(len(ids))
    return picks


def _looping(tokens: list[int]) -> bool:
    recent = tokens[-_LOOP_TOKENS:]
    periods = range(1, _LOOP_TOKENS // _LOOP_REPEATS + 1)
    return len(recent) == _LOOP_TOKENS and any(recent[period:] == recent[:-period] for period in periods)


@dataclass(frozen=True)
class _Limit:
    max_tokens: int | None
    budget: int
    room: int  # in the context

    @property
    def most_tokens(self) -> int:
        return min(self.max_tokens or self.budget, self.room)


def _stop_reason(tokens: list[int], limit: _Limit) -> StopReason | None:
    if tokens[-1] == EOS:
        return "eos"
    if len(tokens) >= limit.room:
        return "context"
    if limit.max_tokens:
        return "max_tokens" if len(tokens) >= limit.max_tokens else None
    if _looping(tokens):
        return "repetition"
    return "budget" if len(tokens) >= limit.budget else None


def _decode(model: Model, prompt: list[int], audio: Tensor, limit: _Limit, drafts: Drafts) -> Run[list[int]]:
    past, tokens = Past(model.hp.decoder, model.device), list[int]()

    def draft() -> list[int]:
        guesses = drafts.after(tokens, limit.most_tokens - len(tokens) - 1)
        return guesses[: guesses.index(EOS)] if EOS in guesses else guesses

    picks = yield from _prefill(prompt, audio, past, draft())
    with progress("Decoding", None, "tokens") as advance:
        while True:
            for token in picks:
                tokens.append(token)
                if _stop_reason(tokens, limit):
                    return tokens
            advance(len(picks))
            picks = yield Step(past, tokens[-1:], audio[:0], draft())


def generate(model: Model, samples: np.ndarray, request: Request, drafts: Drafts) -> Run[Transcript]:
    chunks, seconds = math.ceil(len(samples) / CHUNK_SAMPLES), len(samples) / SAMPLE_RATE
    prompt = prompt_ids(model.tokenizer, request, chunks)
    limit = _Limit(request.max_tokens, request.token_budget(seconds), model.hp.decoder.positions - len(prompt))
    tokens = yield from _decode(model, prompt, encode(model, samples), limit, drafts)
    stop = _stop_reason(tokens, limit)
    assert stop
    loudness = Loudness()
    loudness.add(samples)
    text = model.tokenizer.decode(tokens).strip()
    return Transcript(text, tokens, stop, seconds, prompt, warnings=loudness.wrong_level() + cut_short(stop))
