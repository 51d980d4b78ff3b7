"""Prompts, padding and text, all from mistral-common."""

import base64
import io
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from mistral_common.protocol.instruct.chunk import AudioChunk, TextChunk
from mistral_common.protocol.instruct.messages import UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.transcription.request import StreamingMode, TranscriptionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from voxgate.model.hparams import SAMPLE_RATE
from voxgate.request import Request
from voxgate.support.settings import Settings


class Prompter:
    def __init__(self, tekken: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            clean = Path(folder, "tekken.json")  # mistral-common takes no byte order mark
            clean.write_text(json.dumps(Settings.read(tekken).values))
            self._mistral: Any = MistralTokenizer.from_file(clean)
        self.tokenizer: Any = self._mistral.instruct_tokenizer.tokenizer

    def encode(self, samples: np.ndarray, request: Request) -> tuple[list[int], np.ndarray]:
        """The prompt and the padded samples."""
        wav = io.BytesIO()
        soundfile.write(wav, samples, SAMPLE_RATE, "FLOAT", format="WAV")  # 16 bits would round and clip them
        audio: Any = base64.b64encode(wav.getvalue()).decode()
        if request.instruction is not None:
            message = UserMessage(content=[AudioChunk(input_audio=audio), TextChunk(text=request.instruction)])
            encoded = self._mistral.encode_chat_completion(ChatCompletionRequest(messages=[message]))
        else:
            realtime = self._mistral.instruct_tokenizer.audio_encoder.audio_config.is_streaming
            fields: dict[str, Any] = {"language": request.language, "target_streaming_delay_ms": request.delay_ms}
            mode = StreamingMode.OFFLINE if realtime else StreamingMode.DISABLED
            encoded = self._mistral.encode_transcription(TranscriptionRequest(audio=audio, streaming=mode, **fields))
        return encoded.tokens, encoded.audios[0].audio_array

    def piece(self, token: int) -> bytes:
        """A token's bytes; none for a control token."""
        return self.tokenizer.id_to_byte_piece(token)

    def text(self, tokens: Iterable[int]) -> str:
        # Control ids go first: mistral-common would break a character whose bytes stand on both sides of one.
        return self.tokenizer.decode([token for token in tokens if token >= self.tokenizer.num_special_tokens])
