"""From a seed to a plant."""

import math
from dataclasses import replace
from functools import lru_cache
from random import Random

from tests.generated import choices, numbers, rows, weights
from tests.generated.port import Port
from tests.generated.sources import Source, hyperparameters
from tests.helpers import relative

SMALLEST_CHANGE = 1e-4  # relative L2, at the first gate
MOST_DRAWS = 50


def kinds(model):
    hp = hyperparameters(model)
    return numbers.kinds(hp) | choices.kinds(hp) | weights.kinds(hp) | rows.kinds(hp)


def kind_of(seed, model):
    """Each lap of seeds has every kind once. So do the even seeds of two laps, and the odd ones."""
    names = list(kinds(model))
    lap = seed // len(names)
    turn = lap if len(names) % 2 == 0 else 0
    return names[(seed + turn) % len(names)]


@lru_cache(4)
def clean_gates(source):
    return Port(source).run()


def change_at_first_gate(planted):
    port = Port(planted.source)
    planted.edit(port)
    found = port.run(until=planted.gate)[planted.gate]
    right = clean_gates(planted.source)[planted.gate]
    return relative(found, right) if found.shape == right.shape else math.inf


def plant(seed, model):
    kind = kind_of(seed, model)
    draw, random = kinds(model)[kind], Random(f"{model} {seed}")
    for redraws in range(MOST_DRAWS):
        drawn = draw(random, Source(model))
        if drawn.may_be_faint or change_at_first_gate(drawn) >= SMALLEST_CHANGE:
            return replace(drawn, redraws=redraws)
    raise AssertionError(f"No draw of {kind} changes {model}.")
