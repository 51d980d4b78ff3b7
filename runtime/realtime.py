"""Voxtral Realtime: one token for every 80 ms of audio. Offline decoding is this stream, fed in large pieces."""

import numpy as np
import torch
from torch import Tensor

from voxgate.audio.samples import checked
from voxgate.errors import VoxgateError
from voxgate.model.hparams import HOP, LEFT_PAD_TOKENS, N_FFT, RIGHT_PAD_TOKENS, SAMPLE_RATE, TOKEN_SAMPLES
from voxgate.model.vocabulary import BOS, STREAMING_PAD
from voxgate.request import Request
from voxgate.runtime.attention import Past
from voxgate.runtime.loudness import Loudness
from voxgate.runtime.model import Model
from voxgate.runtime.text.tokenizer import TextDecoder
from voxgate.runtime.text.transcript import StopReason, Transcript, cut_short, timed_words

PIECE_TOKENS = 96  # the most that the encoder takes at once
_OVERLAP = N_FFT - HOP  # samples that a token's last window shares with the next token
_LOOK_AHEAD = N_FFT // 2 - HOP  # how far that window reaches past its token


def most_samples(model: Model, request: Request) -> int:
    padding = LEFT_PAD_TOKENS + request.delay(model.hp) + RIGHT_PAD_TOKENS
    return (model.hp.decoder.positions - padding) * TOKEN_SAMPLES


class Stream:
    """Feed 16 kHz mono samples in pieces of any size, and get each bit of text as soon as it is known."""

    def __init__(self, model: Model, delay_ms: int | None = None, max_tokens: int | None = None) -> None:
        request = Request(stream=True, delay_ms=delay_ms, max_tokens=max_tokens)
        request.validate(model.hp)
        self.model, self.delay = model, request.delay(model.hp)
        self.prompt = [BOS] + [STREAMING_PAD] * (LEFT_PAD_TOKENS + self.delay)
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self._max_tokens, self._room = max_tokens, most_samples(model, request)
        self._heard = 0
        self._loudness = Loudness()
        # The padding at both ends is silence, so the reflection of a centred STFT is silence too.
        self._pending = np.zeros(N_FFT // 2 + LEFT_PAD_TOKENS * TOKEN_SAMPLES, np.float32)
        self._conv_context: dict[int, Tensor] = {}
        self._encoder, self._decoder = Past(model.hp.encoder, model.device), Past(model.hp.decoder, model.device)
        self._scales = model.dec.ffn_scales(self.delay)
        self._positions: int | None = None  # known once the audio has ended
        self._text = TextDecoder(model.tokenizer)

    def feed(self, samples: np.ndarray) -> str:
        """Returns the new text. After `max_tokens`, or with the context full, `stop_reason` is set."""
        if self.stop_reason == "end_of_audio":
            raise VoxgateError("This stream has finished. Start a new one.")
        if self.stop_reason:
            return ""
        samples = checked(samples)
        fitting = samples[: self._room - self._heard]
        self._heard += len(fitting)
        self._loudness.add(fitting)
        text = self._consume(fitting)
        return text + self._end("context") if len(fitting) < len(samples) else text

    def finish(self) -> str:
        """Flush the delay, and return the last text."""
        return self._end("end_of_audio")

    def transcript(self, start: float = 0.0) -> Transcript:
        """`start` is the time of the first sample."""
        if not self.stop_reason:
            raise VoxgateError("The stream is still open. Call finish() first.")
        tokenizer, seconds = self.model.tokenizer, self._heard / SAMPLE_RATE
        text, words = tokenizer.decode(self.tokens).strip(), timed_words(self.tokens, tokenizer, seconds, start)
        has_text = [bool(tokenizer.piece(token)) for token in self.tokens]
        warnings = self._loudness.silence() + self._loudness.unanswered(has_text, start) + cut_short(self.stop_reason)
        return Transcript(text, self.tokens, self.stop_reason, seconds, self.prompt, words, warnings)

    def _end(self, reason: StopReason) -> str:
        text = ""
        if not self.stop_reason:
            padding = -self._heard % TOKEN_SAMPLES + (self.delay + RIGHT_PAD_TOKENS) * TOKEN_SAMPLES
            self._positions = LEFT_PAD_TOKENS + (self._heard + padding) // TOKEN_SAMPLES
            text = self._consume(np.zeros(padding + _LOOK_AHEAD, np.float32))
        self.stop_reason = self.stop_reason or reason
        return text + self._text.add([], final=True)

    @torch.inference_mode()
    def _consume(self, samples: np.ndarray) -> str:
        known = len(self.tokens)
        self._pending = np.concatenate([self._pending, samples])
        while not self.stop_reason and (count := min((len(self._pending) - _OVERLAP) // TOKEN_SAMPLES, PIECE_TOKENS)):
            piece = torch.from_numpy(self._pending[: count * TOKEN_SAMPLES + _OVERLAP]).to(self.model.device)
            self._pending = self._pending[count * TOKEN_SAMPLES :]
            self._decode(self.model.proj(self.model.enc(self.model.enc.mel(piece), self._encoder, self._conv_context)))
        return self._text.add(self.tokens[known:])

    def _decode(self, audio: Tensor) -> None:
        while len(audio) and not self.stop_reason:
            position = self._decoder.position
            ids = self.prompt[position : position + len(audio)] or self.tokens[-1:]
            hidden, audio = self.model.dec(ids, audio[: len(ids)], self._decoder, self._scales), audio[len(ids) :]
            # The last position has no audio after it, so what it predicts is no token of this clip.
            if len(self.prompt) <= self._decoder.position != self._positions:
                if len(self.tokens) == self._max_tokens:
                    self.stop_reason = "max_tokens"
                else:
                    self.tokens.append(self.model.dec.pick(hidden))
