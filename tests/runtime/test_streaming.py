"""The Realtime runtime beside HF's own `generate`, offline and streaming."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers import LONG, SHORT, dumped, gguf, hf_inputs, hf_model, model, relative
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.model.gates import DEFAULT_STEPS, Graph
from voxgate.request import Request
from voxgate.runtime.tap import tapped


@pytest.mark.slow
@pytest.mark.parametrize("delay", [80, 480, 2400])
@pytest.mark.parametrize(("name", "clip"), [("tiny-2602", SHORT), ("2602", LONG)])
def test_tokens_equal_those_of_generate(name, clip, delay):
    samples, request = load_audio(clip), Request(delay_ms=delay)
    inputs = hf_inputs(model(name), samples, request)
    wanted = hf_model(model(name)).generate(**inputs, eos_token_id=None, do_sample=False)[0].tolist()
    found = runtime.transcribe(runtime.load(gguf(name)), samples, request)
    assert found.prompt + found.tokens == wanted
    assert len(set(found.tokens)) >= 15


@cache
def offline(length):
    with tempfile.TemporaryDirectory() as folder:
        runtime.transcribe(runtime.load(gguf("2602")), load_audio(LONG)[:length], dump=Path(folder))
        dump = Dump(Path(folder))
        return {gate: dump.read(gate) for gate in dump.names - {"text"}}, dump.text()


@pytest.mark.slow
@settings(max_examples=15)
@given(st.sampled_from([1, 1280, 20_001]), st.lists(st.integers(1, 9) | st.integers(1, 4000), min_size=1, max_size=8))
@example(3000, [1])
@example(24 * 16000, [1279, 1, 30_000, 7])  # across both windows
def test_any_feed_sizes_give_the_offline_tensors_and_text(length, sizes):
    samples, loaded = load_audio(LONG)[:length], runtime.load(gguf("2602"))
    cuts = np.cumsum(np.resize(sizes, length))
    with tempfile.TemporaryDirectory() as folder:
        with tapped(loaded, Path(folder), False, DEFAULT_STEPS, Graph(loaded.hp).names) as tap:
            stream = runtime.Stream(loaded)
            text = "".join(map(stream.feed, np.split(samples, cuts[cuts < length]))) + stream.finish()
            tap.record(stream.transcript())
        gates, wanted = offline(length)
        assert (text.strip(), stream.tokens) == (wanted, gates["tokens"].tolist())
        assert max(relative(Dump(Path(folder)).read(gate), rows) for gate, rows in gates.items()) < 2e-5


def test_streamed_logits_equal_hfs_streaming_mode(tmp_path):
    samples, folder = load_audio(SHORT), model("2602")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    first = processor(samples[: 7 * 1280 + 40], is_streaming=True, is_first_audio_chunk=True, return_tensors="pt")

    def features():
        yield first.input_features
        for start in range(7 * 1280 - 200, len(samples) - 1680, 1280):
            piece = samples[start : start + 1680]
            yield processor(piece, is_streaming=True, is_first_audio_chunk=False, return_tensors="pt").input_features

    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "num_delay_tokens": 6}
    wanted = torch.cat(
        hf_model(folder).generate(input_ids=first.input_ids, input_features=features(), **options).logits
    )
    request = Request(stream=True, stream_chunk_ms=33)
    runtime.transcribe(runtime.load(gguf("2602")), samples, request, dump=tmp_path, dump_steps=range(len(wanted)))
    assert len(wanted) > 35
    for step, logits in enumerate(wanted):
        assert relative(Dump(tmp_path).read("stream.logits_raw" + f".gen{step}" * bool(step)), logits) < 2e-5


def test_a_token_comes_with_the_first_sample_that_decides_it():
    stream, samples = runtime.Stream(runtime.load(gguf("2602"))), load_audio(SHORT)
    counts = []
    for piece in np.split(samples[: 8 * 1280 + 40], [7 * 1280 + 39, 7 * 1280 + 40, 8 * 1280 + 39]):
        stream.feed(piece)
        counts.append(len(stream.tokens))
    assert counts == [0, 1, 1, 2]
    stream.finish()
    assert stream.finish() == ""
    with pytest.raises(VoxgateError, match="finished"):
        stream.feed(samples)


def test_what_a_stream_holds_is_bounded_by_its_windows():
    stream = runtime.Stream(runtime.load(gguf("2602")))
    for _ in range(3):
        stream.feed(load_audio(LONG))
    for past in (stream._encoder, stream._decoder):
        assert past.position > 4 * past.window
        assert all(cache.store.shape[2] < 2 * past.window for cache in past.caches)
    assert len(stream._pending) < 2 * 1280


def test_decoding_goes_on_through_eos(monkeypatch, tmp_path):
    loaded, wanted = runtime.load(gguf("2602")), Dump(dumped("2602", tmp_path)).read("tokens")
    monkeypatch.setattr(loaded.dec, "pick", lambda hidden: [2] * len(hidden))
    found = runtime.transcribe(loaded, load_audio(SHORT))
    assert (found.tokens, found.text, found.stop_reason) == ([2] * len(wanted), "", "end_of_audio")
