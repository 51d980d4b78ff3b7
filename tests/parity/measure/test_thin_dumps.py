"""Leaving gates out of a dump changes what can be said, but never turns a verdict into its opposite."""

import numpy as np
import pytest

from tests import hf_port
from tests.helpers import LONG, SHORT, assert_passes, checked, dumped, faults_of, keep_gates, model, rewritten
from tests.planted import (
    after,
    cache_axes_swapped,
    flushed,
    fusion,
    masked,
    picking,
    planted_dump,
    right_padding,
    skewed,
    unfilled,
)
from voxgate.audio import load_audio
from voxgate.files.dumps import Dump
from voxgate.request import Request

IDS = ("tokens", "dec.token_emb", "dec.audio_injected")


def without(folder, *gates):
    keep_gates(folder, *Dump(folder).names - set(gates))
    return folder


def judged(name, folder, audio=SHORT, **options):
    return checked(name, audio, candidate=folder, screen=False, **options)


@pytest.mark.parametrize("patch", [unfilled, right_padding(10)])
def test_short_padding_fails_without_tokens(patch, tmp_path):
    (fault,) = judged("2602", without(planted_dump("2602", tmp_path, patch), "tokens")).faults
    assert fault.gate == "enc.mel.in" and fault.cause.startswith("padding-")


@pytest.mark.slow
def test_every_row_is_compared_without_ids(tmp_path):
    planted_dump("2602", tmp_path, masked("dec", lambda q, k, window: k > q), audio=LONG)
    (fault,) = judged("2602", without(tmp_path, *IDS, "text"), LONG).faults
    assert (fault.cause, fault.first_row) == ("dec-window-ignored", 300)


def test_rows_that_do_not_fit_the_guessed_tokens_stay_open(tmp_path):
    assert_passes(judged("2602", without(dumped("2602", tmp_path), *IDS)))
    planted_dump("2602", tmp_path / "other", picking(1, from_step=30))
    assert judged("2602", without(tmp_path / "other", *IDS, "text")).verdict == "inconclusive"


@pytest.mark.parametrize(("family", "cap"), [("2507", 12), ("2602", 20)])
def test_transformers_passes_without_tokens_and_on_a_part_of_its_gates(family, cap, tmp_path):
    hf_port.dump(model(family), load_audio(SHORT), tmp_path, max_new_tokens=cap)
    assert_passes(judged(family, tmp_path, request=Request(max_tokens=cap), gate=["enc"]))
    assert_passes(judged(family, without(tmp_path, "tokens"), request=Request(max_tokens=cap)))


def test_allowing_a_way_of_choosing_hides_no_other_fault(tmp_path):
    planted_dump("2507", tmp_path, picking(1), cache_axes_swapped)
    keep_gates(tmp_path, "dec.logits_raw", "tokens")
    assert judged("2507", tmp_path, allow=["tokens-not-argmax"]).verdict == "inconclusive"


def test_ids_read_from_a_wrong_gate_are_not_blamed(tmp_path):
    planted_dump("2602", tmp_path, fusion(lambda x, audio, ids: (0 * x, audio, ids)))
    assert faults_of(judged("2602", without(tmp_path, *IDS[:2]))) == [("dec.audio_injected", "audio-spliced")]


@pytest.mark.parametrize("family", ["2507", "2602"])
def test_tokens_that_begin_with_the_prompt(family, tmp_path):
    prompt = Dump(dumped(family, tmp_path)).read("prompt.ids")
    rewritten("tokens", lambda ids: np.concatenate([prompt, ids]))(tmp_path)
    (fault,) = judged(family, tmp_path, request=Request(max_tokens=12 if family == "2507" else None)).faults
    assert (fault.gate, fault.message) == ("tokens", "It begins with the prompt. Dump only the generated ids.")


def test_a_stream_that_dies_in_a_pause_is_no_repeat_guard(tmp_path):
    pause = 32
    planted_dump("speaking-2602", tmp_path, flushed(lambda tokens: tokens[:10] + [pause] * 6))
    assert "tokens-repeat-guard" not in dict(faults_of(judged("speaking-2602", tmp_path))).values()


def test_another_delay_is_one_fault(tmp_path):
    (fault,) = judged("2602", dumped("2602", tmp_path, request=Request(delay_ms=960))).faults
    assert fault.gate == "prompt.ids" and "--delay-ms 960" in fault.message


def test_a_gross_fault_after_undumped_blocks_has_its_own_entry(tmp_path):
    def two_faults(loaded, _):
        after(loaded.dec.block[0].ffn, skewed())
        after(loaded.dec.out_before_head, lambda rows: rows.roll(1, 1))

    without(planted_dump("2602", tmp_path, two_faults), "dec.block.1.out", "dec.block.2.out")
    assert faults_of(judged("2602", tmp_path)) == [("dec.block.0.out", None), ("dec.out_before_head", None)]


def test_a_tensor_named_text_is_no_text(tmp_path):
    np.save(without(dumped("2602", tmp_path), "text") / "text.npy", [1.0])
    assert "Not gates of this model, so left alone: text.npy." in judged("2602", tmp_path).notes
