"""Faults that are drawn at random and planted in transformers' own model. `benchmarks.naming` runs many more."""

import pytest

from tests.generated.drawing import kind_of, kinds
from tests.generated.trial import judge, trial
from tests.generated.uncovered import UNCOVERED
from tests.helpers import FAMILIES, checked, faults_of
from tests.planted import after, masked, planted_dump

# fmt: off
IN_FLOAT32 = {  # the seed, and the kind of fault that it draws
    1: "rope-scale", 6: "query-unscaled", 8: "mel-floor", 11: "window-too-narrow", 15: "enc-activation",
    16: "norm-layer", 21: "norm-after", 22: "attention-missing", 26: "block-repeated", 29: "ada-activation",
    31: "weight-scaled", 36: "rows-shifted", 41: "rows-missing", 43: "feed-context-lost-in-stem",
    46: "query-position-offset", 50: "query-scaled-twice", 51: "query-unscaled", 56: "enc-activation",
    57: "window-too-wide", 61: "proj-activation", 64: "ffn-residual-missing", 66: "ffn-missing",
    71: "attention-repeated", 76: "weight-heads-reordered-for-rope", 78: "weight-from-sibling",
    81: "weight-from-other-block", 85: "rows-repeated",
}
# fmt: on
IN_GGML = {5: "attention-scale", 31: "weight-scaled", 45: "rope-theta", 105: "enc-activation", 114: "weight-dropped"}
DRAWS = [(kind, seed, "f32") for seed, kind in IN_FLOAT32.items()]
DRAWS += [(kind, seed, "ggml") for seed, kind in IN_GGML.items()]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed", "arithmetic"), DRAWS)
def test_a_drawn_fault_is_placed_and_named(kind, seed, arithmetic):
    family = FAMILIES[seed % 2]
    assert kind_of(seed, family) == kind
    score = trial(seed, family, arithmetic)
    assert score.placed and score.named and not (score.misnamed or score.surplus), str(score)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_benchmarks_seeds_draw_every_kind(family):
    assert {kind_of(seed, family) for seed in range(FAMILIES.index(family), 200, 2)} == set(kinds(family))


@pytest.mark.slow
@pytest.mark.parametrize(
    "description", ["RoPE on three pairs only", "attention and FFN in parallel", "a tanh after the second convolution"]
)
def test_a_fault_that_nothing_covers_is_placed_at_its_operation_and_not_named(description):
    ((place, plant),) = [row for row in UNCOVERED if row[1].description == description]
    assert faults_of(judge(plant, inner=[place]).report) == [(plant.inner_gate, None)]


@pytest.mark.slow
def test_numbers_that_are_wrong_together_are_fitted_together(tmp_path):
    def unnormalised(loaded, _):
        after(loaded.enc.mel, lambda mel: mel * 4 - 4)

    planted_dump("2602", tmp_path, unnormalised, masked("enc", lambda q, k, _: (k > q) | (q - k >= 188)))
    found = {(fault.cause, fault.value) for fault in checked("2602", candidate=tmp_path, gate=["enc"]).faults}
    assert found == {("mel-offset", 0), ("mel-scale", 1), ("enc-window-too-narrow", 188)}


@pytest.mark.slow
def test_an_epsilon_that_noise_cannot_tell_from_zero_is_given_no_value():
    (fault,) = trial(139, "2602", "ggml").report.faults
    assert (fault.cause, fault.value) == ("enc-norm-eps", None)
