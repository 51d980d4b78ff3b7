"""Which lengths a right port may dump, on plain values."""

import pytest

from voxgate.fixtures.shapes import SHAPES
from voxgate.model.gates import Graph
from voxgate.parity.family_rules import Extent, Progress, rules_for


@pytest.mark.parametrize(
    ("family", "gate", "rows", "full", "progress", "conventions"),
    [
        ("2507", "enc.out", 3000, 3000, "STOPPED", []),
        ("2507", "enc.out", 1500, 3000, "STOPPED", ["first-chunks"]),
        ("2507", "enc.out", 2996, 3000, "STOPPED", None),
        ("2507", "dec.block.0.out", 39, 50, "STOPPED", []),
        ("2507", "dec.block.0.out", 12, 50, "STOPPED", None),
        ("2507", "dec.out_before_head", 12, 50, "STOPPED", ["logit-rows-only"]),
        ("2602", "enc.out", 396, 400, "UNPROVED", ["last-position-unrun"]),
        ("2602", "enc.mel.in", 792, 800, "UNPROVED", None),
        ("2602", "enc.mel.in", 792, 800, "ALL_TOKENS", ["last-position-unrun"]),
        ("2602", "enc.out", 200, 400, "STOPPED", ["audio-ends-with-tokens"]),
        ("2602", "enc.out", 200, 400, "ALL_TOKENS", None),
        ("2602", "dec.block.0.out", 39, 100, "ALL_TOKENS", ["prompt-only"]),
        ("2602", "dec.block.0.out", 98, 100, "ALL_TOKENS", None),
    ],
)
def test_a_length(family, gate, rows, full, progress, conventions):
    hp, extent = SHAPES[f"tiny-{family}"], Extent(39, 100, Progress[progress], tokens_known=True)
    length = rules_for(hp).length(Graph(hp)[gate], rows, full, extent)
    assert (None if length is None else [convention.id for convention in length]) == conventions
