"""Drafts and batches give the tokens and the tensors of plain decoding, in fewer passes."""

import random

import pytest

from tests.helpers import LONG, SHORT, excerpt, gguf, relative
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.files.dumps import Dump
from voxgate.request import Request

MODELS = ["2507", "2602", "speaking-2507", "speaking-2602"]


def counted(name):
    """The model, and a list that gets the number of rows in each pass of its decoder."""
    loaded, rows = runtime.load(gguf(name)), []
    loaded.dec.out_before_head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    return loaded, rows


def request_for(name):
    return Request(max_tokens=40 if name == "2507" else None)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("wrong", [0, 0.1, 1])
def test_a_draft_changes_no_token_and_no_gate(name, wrong, tmp_path):
    def run(folder, draft):
        return runtime.transcribe(loaded, samples, request_for(name), dump=tmp_path / folder, draft=draft)

    (loaded, rows), samples, chance = counted(name), load_audio(LONG), random.Random(0)
    plain = run("plain", None)
    passes, positions = len(rows), sum(rows)
    assert run("drafted", [token ^ (chance.random() < wrong) for token in plain.tokens]) == plain
    assert {0: len(rows) - passes <= 5, 0.1: len(rows) < 1.7 * passes, 1: len(rows) == 2 * passes}[wrong]
    assert wrong < 1 or sum(rows) == 2 * positions + 8  # one short draft was wasted
    found, wanted = Dump(tmp_path / "drafted"), Dump(tmp_path / "plain")
    assert found.names == wanted.names
    assert max(relative(found.read(gate), wanted.read(gate)) for gate in wanted.names - {"text"}) < 1e-5


def test_pads_are_drafted_only_where_they_come():
    passes = {}
    for name in ("speaking-2602", "2602"):
        loaded, rows = counted(name)
        found = runtime.transcribe(loaded, load_audio(LONG))
        passes[name] = len(rows) / len(found.tokens), sum(rows) / len(found.prompt + found.tokens)
        assert found == runtime.transcribe(loaded, load_audio(LONG), draft=None)
    assert passes["speaking-2602"][0] < 0.6 and passes["2602"][1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_batch_gives_each_recording_its_own_transcript(name):
    (loaded, rows), request = counted(name), request_for(name)
    files = [SHORT, excerpt(1), LONG, "gone.wav", excerpt(2), excerpt(16)]
    found = list(runtime.transcribe_many(loaded, [*files, load_audio(SHORT)], request))
    together = len(rows)
    assert "gone.wav: No such file" in str(found.pop(3))
    assert found == [runtime.transcribe(loaded, load_audio(f), request) for f in (*files, SHORT) if f != "gone.wav"]
    assert together < len(rows) - together or name == "speaking-2602"


@pytest.mark.parametrize("cap", [1, 7, 30])
@pytest.mark.parametrize("name", ["speaking-2507", "speaking-2602"])
def test_a_cap_holds_under_a_draft(name, cap):
    loaded, samples = runtime.load(gguf(name)), load_audio(LONG)
    tokens = runtime.transcribe(loaded, samples).tokens
    found = runtime.transcribe(loaded, samples, Request(max_tokens=cap), draft=tokens)
    assert (found.tokens, found.stop_reason) == (tokens[:cap], "max_tokens")
