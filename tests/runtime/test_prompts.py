"""The runtime's tokenizer and prompts equal mistral-common's, on the whole vocabulary."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from voxgate.convert.tekken import vocabulary_keys
from voxgate.fixtures.configs import write_configs
from voxgate.fixtures.shapes import SHAPES
from voxgate.parity.reference.prompts import Prompter
from voxgate.request import Request
from voxgate.runtime.chunked import prompt_ids
from voxgate.runtime.text.tokenizer import TextDecoder, Tokenizer
from voxgate.support.settings import Settings

NAMES = {"en": "English", "fr": "French", "de": "German", "es": "Spanish"}
NAMES |= {"it": "Italian", "pt": "Portuguese", "nl": "Dutch", "hi": "Hindi"}
SECOND = np.zeros(16000, np.float32)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    write_configs(SHAPES["full-2507"], folder := tmp_path_factory.mktemp("tekken"))
    keys = vocabulary_keys(Settings.read(folder / "tekken.json"), SHAPES["full-2507"])
    return Tokenizer(keys["tokenizer.ggml.tokens"]), Prompter(folder / "tekken.json")


def test_every_mode_and_language(both):
    ours, theirs = both
    requests = [Request(), Request(translate=True)]
    requests += [request for code in NAMES for request in (Request(language=code), Request(target_language=code))]
    for request in requests:
        assert prompt_ids(ours, request, 1) == theirs.encode(SECOND, request)[0]
    assert prompt_ids(ours, Request(), 2) == theirs.encode(np.zeros(480_001, np.float32), Request())[0]
    assert [Request(target_language=code).instruction for code in NAMES] == [
        f"Translate this to {n}." for n in NAMES.values()
    ]
    assert len(prompt_ids(ours, Request(), 1)) == 380
    assert prompt_ids(ours, Request(language="nl"), 1)[-5:] == [4, 9909, 24082, 1108, 34]


@given(st.text(min_size=1) | st.text(" \n\r\tAa1'/é́[]さ", min_size=1))
@example("Say [AUDIO] and </s>, then [/INST]")
@example("  two  spaces, 12345 DIGITSandCase\r\n\n")
@example(" ")
def test_any_instruction(both, text):
    ours, theirs = both
    assert prompt_ids(ours, Request(prompt=text), 1) == theirs.encode(SECOND, Request(prompt=text))[0]
    assert ours.decode(ours.encode(text)) == text


@settings(max_examples=200)
@given(st.lists(st.integers(0, 131071) | st.integers(1128, 1255) | st.just(32)))
def test_any_tokens_decode_alike_whole_or_one_by_one(both, tokens):
    ours, theirs = both
    decoder = TextDecoder(ours)
    streamed = "".join(decoder.add([token]) for token in tokens) + decoder.add([], final=True)
    assert streamed == ours.decode(tokens) == theirs.text(tokens)
