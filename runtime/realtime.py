"""Voxtral Realtime: one token for every 80 ms of audio. Offline decoding is this stream, fed in large pieces."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from voxgate.audio.samples import checked
from voxgate.errors import VoxgateError
from voxgate.model.hparams import HOP, LEFT_PAD_TOKENS, N_FFT, RIGHT_PAD_TOKENS, SAMPLE_RATE, TOKEN_SAMPLES
from voxgate.model.vocabulary import BOS, STREAMING_PAD
from voxgate.request import Request
from voxgate.runtime.attention import Past
from voxgate.runtime.decoding import Run, alone
from voxgate.runtime.drafts import Drafts
from voxgate.runtime.loudness import Loudness
from voxgate.runtime.model import Model, Step
from voxgate.runtime.text.tokenizer import TextDecoder
from voxgate.runtime.text.transcript import StopReason, Transcript, cut_short
from voxgate.runtime.text.word_times import timed_words

PIECE_TOKENS = 96  # the most that the encoder takes at once
_PADS = Drafts(filler=STREAMING_PAD)
_OVERLAP = N_FFT - HOP  # samples that a token's last window shares with the next token
_LOOK_AHEAD = N_FFT // 2 - HOP  # how far that window reaches past its token


def most_samples(model: Model, request: Request) -> int:
    padding = LEFT_PAD_TOKENS + request.delay(model.hp) + RIGHT_PAD_TOKENS
    return (model.hp.decoder.positions - padding) * TOKEN_SAMPLES


class Stream:
    """Feed 16 kHz mono samples in pieces of any size, and get each bit of text as soon as it is known."""

    def __init__(
        self, model: Model, delay_ms: int | None = None, max_tokens: int | None = None, drafts: Drafts = _PADS
    ) -> None:
        request = Request(stream=True, delay_ms=delay_ms, max_tokens=max_tokens)
        request.validate(model.hp)
        self.model, self.delay = model, request.delay(model.hp)
        self.prompt = [BOS] + [STREAMING_PAD] * (LEFT_PAD_TOKENS + self.delay)
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self._max_tokens, self._room, self._drafts = max_tokens, most_samples(model, request), drafts
        self._heard = 0
        self._loudness = Loudness()
        # The padding at both ends is silence, so the reflection of a centred STFT is silence too.
        self._pending = np.zeros(N_FFT // 2 + LEFT_PAD_TOKENS * TOKEN_SAMPLES, np.float32)
        self._conv_context: dict[int, Tensor] = {}
        self._encoder, self._decoder = Past(model.hp.encoder, model.device), Past(model.hp.decoder, model.device)
        self._audio = torch.empty(0, model.hp.decoder.width, device=model.device)  # encoded, and not yet decoded
        self._scales = model.dec.ffn_scales(self.delay)
        self._ending: StopReason | None = None  # these two are known once the audio has ended
        self._positions: int | None = None
        self._text = TextDecoder(model.tokenizer)

    def feed(self, samples: np.ndarray) -> str:
        """Returns the new text. After `max_tokens`, or with the context full, `stop_reason` is set."""
        if self.stop_reason == "end_of_audio":
            raise VoxgateError("This stream has finished. Start a new one.")
        self.hear(samples)
        return alone(self.model, self.decoding())

    def finish(self) -> str:
        """Flush the delay, and return the last text."""
        self.end_audio()
        return alone(self.model, self.decoding())

    def transcript(self, start: float = 0.0) -> Transcript:
        """`start` is the time of the first sample."""
        if not self.stop_reason:
            raise VoxgateError("The stream is still open. Call finish() first.")
        tokenizer, seconds = self.model.tokenizer, self._heard / SAMPLE_RATE
        text, words = tokenizer.decode(self.tokens).strip(), timed_words(self.tokens, tokenizer, seconds, start)
        has_text = [bool(tokenizer.piece(token)) for token in self.tokens]
        warnings = self._loudness.wrong_level() + self._loudness.unanswered(has_text, start)
        warnings += cut_short(self.stop_reason)
        return Transcript(text, self.tokens, self.stop_reason, seconds, self.prompt, words, warnings)

    @property
    def undecoded(self) -> int:
        return len(self._audio)

    def drop_undecoded(self) -> None:
        self._audio = self._audio[:0]

    def hear(self, samples: np.ndarray) -> None:
        """Encode, and leave the decoding for later."""
        if self.stop_reason or self._ending:
            return
        samples = checked(samples)
        fitting = samples[: self._room - self._heard]
        self._heard += len(fitting)
        self._loudness.add(fitting)
        self._consume(fitting)
        if len(fitting) < len(samples):
            self.end_audio("context")

    def end_audio(self, reason: StopReason = "end_of_audio") -> None:
        if self.stop_reason or self._ending:
            return
        padding = -self._heard % TOKEN_SAMPLES + (self.delay + RIGHT_PAD_TOKENS) * TOKEN_SAMPLES
        self._ending, self._positions = reason, LEFT_PAD_TOKENS + (self._heard + padding) // TOKEN_SAMPLES
        self._consume(np.zeros(padding + _LOOK_AHEAD, np.float32))
        self._encoder.caches.clear()

    @torch.inference_mode()
    def _consume(self, samples: np.ndarray) -> None:
        model, encoded = self.model, [self._audio]
        self._pending = np.concatenate([self._pending, samples])
        while count := min((len(self._pending) - _OVERLAP) // TOKEN_SAMPLES, PIECE_TOKENS):
            piece = torch.from_numpy(self._pending[: count * TOKEN_SAMPLES + _OVERLAP]).to(model.device)
            self._pending = self._pending[count * TOKEN_SAMPLES :]
            encoded.append(model.proj(model.enc(model.enc.mel(piece), self._encoder, self._conv_context)))
        self._audio = torch.cat(encoded)

    def _next_step(self) -> Step:
        position = self._decoder.position
        ids = self.prompt[position : position + len(self._audio)] or self.tokens[-1:]
        end = position + len(ids)
        # The last position has no audio after it, so what it predicts is no token of this clip.
        past_prompt, is_last = end >= len(self.prompt), end == self._positions
        predicts = past_prompt and not is_last
        room = len(self._audio) - len(ids) - (self._positions is not None)
        if self._max_tokens:
            room = min(room, self._max_tokens - len(self.tokens) - 1)
        draft = self._drafts.after(self.tokens, max(room, 0)) if predicts else []
        return Step(self._decoder, ids, self._audio[: len(ids) + len(draft)], draft, predicts, self._scales)

    def decoding(self, advance: Callable[[float], None] = lambda seconds: None) -> Run[str]:
        """Decode all that has been heard, and return the new text."""
        known = len(self.tokens)
        while len(self._audio) and not self.stop_reason:
            step = self._next_step()
            if step.predicts and len(self.tokens) == self._max_tokens:
                self.stop_reason = "max_tokens"
                break
            picks = yield step
            self.tokens += picks
            self._audio = self._audio[len(step.ids) + max(len(picks) - 1, 0) :]
            advance(len(picks) * TOKEN_SAMPLES / SAMPLE_RATE)
        self.stop_reason = self.stop_reason or self._ending
        return self._text.add(self.tokens[known:], final=bool(self.stop_reason))
