"""Faults that are drawn at random and planted in transformers' own model. `benchmarks.naming` runs many more."""

import pytest

from tests.generated.drawing import kind_of, kinds
from tests.generated.trial import judge, trial
from tests.generated.uncovered import UNCOVERED
from tests.helpers import FAMILIES, checked, faults_of
from tests.planted import after, masked, planted_dump

FLOAT32_SEEDS, ROUNDED_SEEDS = range(1, 86, 7), (5, 31, 45, 105, 114)


@pytest.mark.parametrize(
    ("seed", "arithmetic"), [*((seed, "f32") for seed in FLOAT32_SEEDS), *((seed, "ggml") for seed in ROUNDED_SEEDS)]
)
def test_a_drawn_fault_is_placed_and_named(seed, arithmetic):
    score = trial(seed, FAMILIES[seed % 2], arithmetic)
    assert score.placed and score.named and not (score.misnamed or score.surplus), str(score)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_benchmarks_seeds_draw_every_kind(family):
    assert {kind_of(seed, family) for seed in range(FAMILIES.index(family), 200, 2)} == set(kinds(family))


@pytest.mark.parametrize("number", [8, 17, 24])
def test_a_fault_that_nothing_covers_is_placed_at_its_operation_and_not_named(number):
    place, plant = UNCOVERED[number]
    assert faults_of(judge(plant, inner=[place]).report) == [(plant.inner_gate, None)]


def test_numbers_that_are_wrong_together_are_fitted_together(tmp_path):
    def unnormalised(loaded, _):
        after(loaded.enc.mel, lambda mel: mel * 4 - 4)

    planted_dump("2602", tmp_path, unnormalised, masked("enc", lambda q, k, _: (k > q) | (q - k >= 188)))
    found = {(fault.cause, fault.value) for fault in checked("2602", candidate=tmp_path, gate=["enc"]).faults}
    assert found == {("mel-offset", 0), ("mel-scale", 1), ("enc-window-too-narrow", 188)}
