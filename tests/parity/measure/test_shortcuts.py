"""Speed changes no verdict: not the shortcuts, not the cache, not a selection of gates."""

import math
import os
from unittest import mock

import pytest
import torch

from tests import sensitivity
from tests.helpers import (
    FAMILIES,
    LONG,
    SHORT,
    EditedGguf,
    checked,
    copy_model,
    dumped,
    editing_tensors,
    excerpt,
    faults_of,
    gguf,
    model,
    relative,
)
from tests.planted import BY_LABEL, planted_dump
from voxgate import api
from voxgate.audio import load_audio
from voxgate.engines.bundled import RUNTIME
from voxgate.errors import VoxgateError
from voxgate.model.gates import HIDDEN, PROJECTED
from voxgate.parity.measure import search
from voxgate.parity.measure.port_text import PortText
from voxgate.parity.reference import weights
from voxgate.parity.reference.model import Reference
from voxgate.parity.replay import loaded as loading
from voxgate.parity.replay import savings, tree
from voxgate.parity.replay.loaded import Loaded
from voxgate.parity.replay.trace import Trace
from voxgate.request import Request
from voxgate.runtime.layers import Norm

EVERY_WAY = [
    "mel-filterbank-htk (2507)",
    "enc-bias-dropped from q (2507)",
    "dec-norms-swapped (2507)",
    "ada-stale-delay (2602)",
]


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", ["f32", "ggml"])
@pytest.mark.parametrize("label", EVERY_WAY)
def test_a_planted_fault_is_judged_alike_in_every_way(label, arithmetic):
    """`python -m tests.sensitivity --every-way` does this for all plants."""
    outcome = sensitivity.run(BY_LABEL[label], arithmetic, every_way=True)
    assert len(outcome.other_ways) == 2 and not outcome.depends_on_the_way


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gate"), [("wide-2507", "enc.block.0.out"), ("wide-2602", "dec.out_before_head")])
def test_an_unlisted_number_under_the_noise_is_found_either_way(name, gate, tmp_path):
    """In the encoder, the first rows and the first gate show only that it is not the usual wrong value.

    In the decoder it gives the last norm a gain.
    """
    side = gate[:3]

    def wrong_eps(loaded, _):
        for module in getattr(loaded, side).modules():
            if isinstance(module, Norm):
                module.eps = 3e-5

    dump, request = planted_dump(name, tmp_path, wrong_eps), Request(max_tokens=12 if side == "enc" else None)
    for shortcuts in (True, False):
        report = checked(name, candidate=dump, arithmetic="f16", shortcuts=shortcuts, request=request)
        assert faults_of(report) == [(gate, f"{side}-norm-eps")]


@pytest.fixture
def stages_run(monkeypatch):
    """The gate of each stage that the reference runs, with whether it was patched."""
    runs, run = [], Loaded.run

    def noted(loaded, inputs, patches=(), rows=None):
        runs.append((loaded.stage.gate, bool(patches)))
        return run(loaded, inputs, patches, rows)

    monkeypatch.setattr(Loaded, "run", noted)
    return runs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_right_float32_dump_costs_no_block_once_the_reference_is_cached(family, stages_run, tmp_path):
    options = {"candidate": dumped(family, tmp_path), "screen": False}
    assert checked(family, **options).passed and not any(patched for _, patched in stages_run)
    stages_run.clear()
    assert checked(family, **options).passed and {gate for gate, _ in stages_run} == {"logits"}
    assert checked(family, **options, shortcuts=False).passed and ("enc.block.2.out", True) in stages_run


def test_an_unchanged_encoder_is_not_paid_for_again(stages_run, tmp_path):
    source = copy_model("2602", tmp_path / "tuned")
    options = {"engine": "transcribe-cpp", "screen": False}
    assert checked(source, excerpt(1), **options).passed
    with editing_tensors(source / "model.safetensors") as tensors:
        tensors["language_model.model.layers.1.mlp.up_proj.weight"] *= 1.5
    stages_run.clear()
    assert checked(source, excerpt(1), **options).passed
    assert {gate[:3] for gate, _ in stages_run} == {"dec", "log"}


def change_one_byte(path, at):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(at, os.SEEK_END)
        file.write(bytes([byte ^ 0x80]))  # a sign
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("arithmetic", ["f32", "ggml"])
@pytest.mark.parametrize("file", ["m/model.safetensors", "dump/enc.block.1.out.f32"])
def test_one_changed_byte_is_seen_though_size_and_time_are_kept(file, arithmetic, tmp_path):
    source, dump = copy_model("2602", tmp_path / "m"), dumped("2602", tmp_path / "dump")
    assert checked(source, candidate=dump, arithmetic=arithmetic, screen=False).passed
    change_one_byte(tmp_path / file, -1)
    assert not checked(source, candidate=dump, arithmetic=arithmetic, screen=False).passed


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gate_runs_and_reads_only_what_leads_to_it(family, stages_run, tmp_path):
    edited = EditedGguf(gguf(family))
    edited.change(lambda weight: 2 * weight, "enc.blocks.2.attn.v.weight")
    wrong = edited.write(tmp_path / "wrong.gguf")
    report = checked(family, gguf=wrong, gate=["enc.block.1"], shortcuts=False)
    assert report.passed and [gate.name for gate in report.gates] == ["enc.block.1.out"]
    assert max(gate for gate, _ in stages_run if "block" in gate) == "enc.block.1.out"
    for gate in ("enc.block.2", "proj.out", "dec.block.0"):
        assert checked(family, gguf=wrong, gate=[gate], screen=False).findings
        assert checked(family, gate=[gate, "prompt.ids"], screen=False).passed


def test_a_runtime_that_dies_is_reported_and_replaced(monkeypatch):
    child = RUNTIME.prepare()
    with monkeypatch.context() as patch:
        patch.setattr(child.process.stdin, "flush", child.process.kill, raising=False)
        with pytest.raises(VoxgateError, match=r"The runtime stopped\. It was killed by signal 9"):
            checked("2602", excerpt(1), screen=False)
    assert checked("2602", excerpt(1), screen=False).passed


def case_of(family, clip):
    checkpoint = api.open_checkpoint(model(family))
    return Reference(checkpoint.files, checkpoint.hp).case(load_audio(clip), Request())


@pytest.mark.parametrize("family", FAMILIES)
def test_some_rows_of_a_block_equal_those_of_the_whole(family):
    case, rows = case_of(family, LONG), slice(5, None, 31)
    for block in (one for one in case.stages if one.block == 1):
        x = torch.randn(3000, block.stack.width, generator=torch.Generator().manual_seed(0))
        loaded = loading.loaded(case.reference, block)
        whole, some = loaded.run([x]), loaded.run([x], rows=rows)
        assert relative(some[rows], whole[rows]) < 1e-6 and relative(some, whole) > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ways_for_large_models_decode_alike(family, monkeypatch):
    case = case_of(family, SHORT)
    audio = Trace(case)[PROJECTED]
    wanted = search.greedy(case, audio, 12)
    for module, name in ((savings, "LARGE"), (loading, "LARGE"), (weights, "LARGE"), (tree, "_KEPT_WIDENED")):
        monkeypatch.setattr(module, name, 5000)
    monkeypatch.setattr(savings, "_TILE", 9000)
    assert search.greedy(case_of(family, SHORT), audio, 12) == wanted


@pytest.mark.parametrize("rows", [1, 4, 5])
def test_a_product_with_stored_weights_is_that_with_widened_ones(rows, monkeypatch):
    monkeypatch.setattr(savings, "_TILE", 9000)
    x, weight, bias = torch.randn(1, rows, 1001), torch.randn(37, 1001).bfloat16(), torch.randn(37)
    with savings.faster_products():
        found = torch.nn.functional.linear(x, weight, bias)
    assert relative(found, x.double() @ weight.double().T + bias) < 1e-6


def test_a_text_is_followed_in_few_passes_and_as_a_whole_pass_would(stages_run):
    case = case_of("speaking-2507", LONG)
    trace, prompter = Trace(case), case.reference.prompter
    tokens = search.greedy(case, trace[PROJECTED], 200)
    port_text = PortText(prompter, prompter.text(tokens).strip(), False, False, (), eos_must_end=True)
    for draft in (port_text.usual_tokens_after, lambda *given: [*port_text.usual_tokens_after(*given)[:3], 1000, 1001]):
        guessing = mock.Mock(wraps=port_text, most_tokens=port_text.most_tokens, usual_tokens_after=draft)
        stages_run.clear()
        spelling = search.spelling_path(case, trace[PROJECTED], guessing, {}, math.inf, 1)
        assert spelling.tokens == tokens and stages_run.count(("logits", False)) < len(tokens) / 2
        trace.decode(tokens[:-1], [0])
        assert relative(spelling.hidden, trace[HIDDEN]) < 1e-5
