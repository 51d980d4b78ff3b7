"""Runs llama.cpp once and dumps it, in a process of its own, since its errors abort."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cffi import CDefError

from voxgate.engines.llama_cpp.builds import find_build
from voxgate.engines.llama_cpp.library import Library
from voxgate.engines.llama_cpp.nodes import NodeTap
from voxgate.engines.llama_cpp.orders import Orders
from voxgate.engines.llama_cpp.session import Session
from voxgate.engines.worker import serve
from voxgate.errors import VoxgateError
from voxgate.files.dumps import DumpWriter
from voxgate.files.layouts.llama_cpp import LlamaCppLayout
from voxgate.files.model_files import ModelFiles
from voxgate.model.gates import PROMPT, TOKENS, logits_gate
from voxgate.model.vocabulary import AUDIO
from voxgate.request import Request

_NO_TOKEN, _STEP_FAILED = -1, -2


def _chunks(session: Session, samples: np.ndarray, opening: str) -> Iterator[Any]:
    """How mtmd cuts up the prompt as far as the audio's end."""
    c, ffi = session.c, session.ffi
    data = opening.encode() + ffi.string(c.mtmd_default_marker())
    characters, text = ffi.new("char[]", data), ffi.new("mtmd_input_text *")
    text.text, text.add_special, text.parse_special = characters, True, True
    if hasattr(text, "text_len"):
        text.text_len = len(data)
    clip = c.mtmd_bitmap_init_from_audio(len(samples), ffi.from_buffer("float[]", samples))
    chunks = c.mtmd_input_chunks_init()
    session.succeeded(c.mtmd_tokenize(session.audio, chunks, text, [clip], 1) == 0, "tokenise the audio")
    return (c.mtmd_input_chunks_get(chunks, n) for n in range(c.mtmd_input_chunks_size(chunks)))


def _after_the_audio(session: Session, request: Request) -> list[int]:
    if request.instruction is not None:
        return session.tokenise(request.instruction, controls=False) + session.tokenise("[/INST]", controls=True)
    hint = f"lang:{request.language}" if request.language else ""
    return session.tokenise(f"[/INST]{hint}[TRANSCRIBE]", controls=True)


def _feed_prompt(session: Session, samples: np.ndarray, request: Request, unpooled: bool) -> list[int]:
    """The unpooled projector wraps every chunk in [BEGIN_AUDIO] and [/INST]. Those rows are cut, and sent as ids."""
    c, prompt = session.c, list[int]()
    for chunk in _chunks(session, samples, "[INST][BEGIN_AUDIO]" if unpooled else "[INST]"):
        count = c.mtmd_input_chunk_get_n_tokens(chunk)
        if c.mtmd_input_chunk_get_type(chunk) == c.MTMD_INPUT_CHUNK_TYPE_TEXT:
            ids = list(c.mtmd_input_chunk_get_tokens_text(chunk, session.ffi.new("size_t *"))[0:count])
            session.feed(ids)
        else:
            session.succeeded(c.mtmd_encode_chunk(session.audio, chunk) == 0, "encode the audio")
            rows = session.library.floats(c.mtmd_get_output_embd(session.audio), count, session.hp.decoder.width)
            rows = rows[1:-1] if unpooled else rows
            session.feed(rows)
            ids = [AUDIO] * len(rows)
        prompt += ids
    ending = _after_the_audio(session, request)
    session.feed(ending)
    return prompt + ending


class _Choices:
    """Greedy decoding, with the wanted logits dumped."""

    def __init__(self, session: Session, writer: DumpWriter, orders: Orders) -> None:
        self.session, self.writer, self.orders, self.tokens = session, writer, orders, list[int]()

    def choose(self) -> int:
        logits, step = self.session.logits(), len(self.tokens)
        for streamed in {False, self.orders.request.stream} if step in self.orders.steps else ():
            self.writer.append(logits_gate(step, streamed), logits)
        self.tokens.append(int(logits.argmax()))
        return self.tokens[-1]

    def record(self, stop_reason: str) -> None:
        self.writer.append(TOKENS, np.array(self.tokens), stop_reason=stop_reason)
        self.writer.write_text(self.session.spell(self.tokens))


def _answer(session: Session, choices: _Choices, most: int | None) -> str:
    while not session.ends_the_text(token := choices.choose()):
        if len(choices.tokens) == most:
            return "max_tokens"
        session.feed([token])
    return "eos"


def _stream(session: Session, choices: _Choices, samples: np.ndarray, feed: int) -> None:
    c = session.c
    stream = c.mtmd_audio_stream_init(session.audio, c.mtmd_audio_stream_params_default())
    session.succeeded(stream, "open a stream")

    def catch_up() -> None:
        while True:
            count = c.mtmd_audio_stream_step(stream, choices.tokens[-1] if choices.tokens else _NO_TOKEN)
            session.succeeded(count != _STEP_FAILED, "encode the audio")
            if count <= 0:
                return
            session.feed(
                session.library.floats(c.mtmd_audio_stream_get_output_embd(stream), count, session.hp.decoder.width)
            )
            choices.choose()

    for start in range(0, len(samples), feed):
        piece = samples[start : start + feed]
        c.mtmd_audio_stream_push(stream, session.ffi.from_buffer("float[]", piece), len(piece))
        catch_up()
    c.mtmd_audio_stream_flush(stream, True)
    catch_up()
    choices.tokens.pop()  # it would follow the audio's end


def run(orders: Orders) -> None:
    files, samples = ModelFiles.open(orders.gguf, orders.mmproj), np.fromfile(orders.samples, np.float32)
    assert isinstance(files.layout, LlamaCppLayout)
    hp, unpooled, request = files.hyperparameters(), files.layout.unpooled, orders.request
    library = Library(find_build(Path(orders.llama_lib)))
    if hp.family.streams and "mtmd_audio_stream_init" not in dir(library.c):
        raise VoxgateError("This build is from before it could run Realtime models. Use a newer one.")
    with DumpWriter(Path(orders.folder), "llama.cpp") as writer:
        session = Session(library, NodeTap(library, writer, hp, unpooled, orders.gates), hp, orders, len(samples))
        choices = _Choices(session, writer, orders)
        if hp.family.streams:
            _stream(session, choices, samples, request.feed_samples)
            choices.record("end")
        else:
            writer.append(PROMPT, np.array(_feed_prompt(session, samples, request, unpooled)))
            choices.record(_answer(session, choices, request.max_tokens))


def _run_given(given: Any) -> None:
    try:
        run(Orders(**given | {"request": Request(**given["request"])}))
    except (AttributeError, TypeError, CDefError) as error:
        unknown = " ".join(str(error).split())
        raise VoxgateError(
            f"Its interface is not one that voxgate knows ({unknown}). The docs list the builds that it has run."
        ) from None
    except OSError as error:  # such as a library that cannot be loaded
        raise VoxgateError(str(error)) from None


if __name__ == "__main__":
    serve(_run_given)
