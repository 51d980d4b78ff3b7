"""No row, no direction and no lucky draw decides a gate."""

from types import SimpleNamespace as Stub

import numpy as np
import pytest
import torch

from tests import hf_port
from tests.helpers import (
    SHORT,
    VERDICT_ONLY,
    assert_passes,
    checked,
    copy_model,
    dumped,
    editing_tensors,
    excerpt,
    faults_of,
    hf_model,
    lopsided_adapter,
    model,
    rewritten,
)
from voxgate.api import Build
from voxgate.audio import load_audio
from voxgate.files.dumps import Dump
from voxgate.fixtures.shapes import SHAPES
from voxgate.model.arithmetic import Arithmetic
from voxgate.parity.measure import Comparison, distance
from voxgate.parity.measure.comparison import settled
from voxgate.parity.measure.deviation import Baseline
from voxgate.parity.replay import Hypothesis
from voxgate.request import Request

BF16 = Hypothesis(Arithmetic.parse("bf16"))
BLOCK, BEFORE = "dec.block.1.out", "dec.block.0.out"


def judged(found, clean, draw, **options):
    """The comparison after as many imitations as it asks for. `draw()` is one."""
    at = Comparison(found, Baseline(clean), (1, 1), distance(found, clean), **options)
    replayer = Stub(replay=lambda _, variations: [draw() for _ in variations])
    return settled(replayer, None, BF16, at.widened([draw() for _ in range(3)]))


@pytest.fixture
def clean():
    torch.manual_seed(0)
    return torch.randn(200, 64)


def test_noise_that_is_one_random_number_fails_no_port(clean):
    def draw():
        return clean[:1] + 0.01 * torch.randn(()) * clean[1:2]

    results = [judged(draw(), clean[:1], draw) for _ in range(1500)]
    assert all(at.holds for at in results)
    assert sum(len(at.imitations) > 3 for at in results) > 15  # which the first three alone would have failed
    assert not any(judged(clean[:1] + 0.2 * clean[1:2], clean[:1], draw).holds for _ in range(20))


def test_an_unlucky_step_is_drawn_again_beside_a_wrong_one(clean):
    sizes, along = iter([0.002] * 3 + [0.01] * 15), clean[5:7]
    found = clean[:2] + torch.tensor([[0.02], [50]]) * along
    at = judged(found, clean[:2], lambda: clean[:2] + next(sizes) * along, each_row_alone=True)
    assert [at.row(step).holds for step in (0, 1)] == [True, False]


def test_a_gain_just_over_the_floor_is_judged_alike_without_shortcuts(tmp_path):
    rewritten(BLOCK, lambda rows: rows * (1 + 2.4e-5 * (np.arange(len(rows))[:, None] < 0.55 * len(rows))))(
        dumped("2507", tmp_path)
    )
    options = {"candidate": tmp_path, "gate": [BLOCK], **VERDICT_ONLY}
    assert checked("2507", **options).verdict == checked("2507", **options, shortcuts=False).verdict


def test_steady_noise_needs_no_further_imitations(clean):
    def draw(size=0.01):
        return clean + size * torch.randn_like(clean)

    at = judged(draw(0.04), clean, draw)
    assert (at.holds, len(at.imitations)) == (False, 3)


def test_noise_of_many_dimensions_and_of_an_unsteady_size_is_drawn_again(clean):
    sizes = iter([0.01, 0.002, 0.005, *[0.02] * 15])
    assert judged(
        clean + 0.04 * torch.randn_like(clean), clean, lambda: clean + next(sizes) * torch.randn_like(clean)
    ).holds


def test_a_noisy_row_neither_fails_a_port_nor_shields_the_others(clean):
    def draw(sizes=0.001):
        return clean + torch.where(torch.arange(200)[:, None] == 7, 0.3, sizes) * torch.randn_like(clean)

    assert judged(draw(), clean, draw).holds
    assert not judged(draw(0.005), clean, draw).holds
    at = judged(draw(torch.where(torch.arange(200)[:, None] == 90, 0.01, 0.001)), clean, draw)
    assert (at.holds, at.wrong_rows) == (False, [90])


def test_a_huge_row_hides_no_error_in_the_others(tmp_path):
    def off_after_the_first(rows):
        assert (rows[0] ** 2).sum() > 0.9 * (rows**2).sum()
        return np.concatenate([rows[:1], rows[1:] * 1.00005])

    rewritten(BLOCK, off_after_the_first)(dumped("sharp-2507", tmp_path))
    assert faults_of(checked("sharp-2507", candidate=tmp_path, gate=[BLOCK], **VERDICT_ONLY)) == [(BLOCK, None)]


def test_a_common_shift_of_the_logits_is_no_fault_and_hides_none(tmp_path):
    rewritten("dec.logits_raw", lambda logits: torch.tensor(logits).log_softmax(-1).numpy())(dumped("2507", tmp_path))
    assert_passes(checked("2507", candidate=tmp_path, request=Request(max_tokens=12)))
    rewritten("dec.logits_raw", lambda logits: logits + 1e-4 * (-1) ** np.arange(4096))(tmp_path)
    assert checked("2507", candidate=tmp_path, **VERDICT_ONLY).first_failure == "dec.logits_raw"


@pytest.fixture(scope="module")
def in_bf16(tmp_path_factory):
    return Dump(hf_port.dump(model("2602"), load_audio(SHORT), tmp_path_factory.mktemp("bf16"), "bfloat16"))


TRENDS = {
    "a gain, of": lambda rows, start: 1.003 * rows,
    "a gain on what the blocks add": lambda rows, start: rows + 0.012 * (rows - start),
    "a bias": lambda rows, start: rows + 0.003 * rows.std() * (-1) ** np.arange(rows.shape[1]),
}


@pytest.mark.parametrize("trend", TRENDS)
def test_a_trend_fails_far_below_the_limit(trend, in_bf16, tmp_path):
    start = in_bf16.read(BEFORE)
    hf_port.save({BEFORE: start, BLOCK: TRENDS[trend](in_bf16.read(BLOCK), start)}, tmp_path)
    report = checked("2602", candidate=tmp_path, arithmetic="bf16", gate=[BLOCK], **VERDICT_ONLY)
    (gate,) = (gate for gate in report.gates if gate.error)
    assert not report.passed and trend in gate.message and gate.error.rel_l2 < 0.6 * gate.limit


def test_an_update_that_rounding_swallows_is_no_gain(tmp_path):
    source = copy_model("2602", tmp_path / "weak")
    with editing_tensors(source / "model.safetensors") as tensors:
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            weight = tensors[f"language_model.model.layers.1.{name}.weight"]
            weight[:] = weight * 0.006
    hf_port.dump(source, load_audio(SHORT), tmp_path / "dump", "bfloat16")
    report = checked(source, candidate=tmp_path / "dump", arithmetic="bf16", gate=[BLOCK], **VERDICT_ONLY)
    assert report.verdict != "fail"


@pytest.mark.slow
def test_the_engine_on_a_fine_tune_with_a_lopsided_head(tmp_path):
    source = lopsided_adapter(tmp_path / "adapter")
    for seconds in (1, 2, 3, 4):
        options = {"build": Build("q8_0"), "engine": "transcribe-cpp", "gate": ["dec.logits_raw"], **VERDICT_ONLY}
        assert_passes(checked(source, excerpt(seconds), **options))


@pytest.fixture(scope="module")
def trained():
    return hf_model(model("trained-2507"))


def on_trained_weights(hf, folder, patterns):
    gates = hf_port.generated_gates(hf, model("trained-2507"), load_audio(excerpt(11)), max_new_tokens=9)
    hf_port.save(gates, folder, patterns)
    return checked("trained-2507", excerpt(11), candidate=folder, request=Request(max_tokens=9), **VERDICT_ONLY)


@pytest.mark.slow
def test_float32_passes_across_undumped_blocks_of_trained_weights(trained, tmp_path):
    report = on_trained_weights(trained, tmp_path, hf_port.specified(SHAPES["trained-2507"]))
    assert_passes(report)
    assert max(gate.share_of_limits for gate in report.gates if gate.error) < 0.5


@pytest.mark.slow
def test_a_small_gain_behind_a_trained_outlier_fails(trained, tmp_path):
    with trained.model.language_model.layers[16].mlp.register_forward_hook(lambda _, __, rows: 1.0005 * rows):
        assert faults_of(on_trained_weights(trained, tmp_path, hf_port.FULL)) == [("dec.block.16.out", None)]
