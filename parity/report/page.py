"""The report as one self-contained HTML page."""

import math
from pathlib import Path
from typing import Any

from voxgate.parity.report import summary, text
from voxgate.parity.result import GateResult, Report
from voxgate.support.markup import rendered

_WIDTH, _HEIGHT = 900, 230
_SECTIONS = {"enc.block.0.out": "encoder", "dec.block.0.out": "decoder", "dec.out_before_head": "logits"}
_SMALLEST = 1e-8
_HEAT_MAPS = 6


def _chart(report: Report) -> dict[str, Any] | None:
    """Error against depth, on a log scale."""
    results = [result for result in report.gates if result.error and result.accumulated and result.limit]
    if not results:
        return None
    series = {
        "limit": [result.limit or 0 for result in results],
        "accumulated": [result.accumulated.rel_l2 for result in results if result.accumulated],
        "error": [result.error.rel_l2 for result in results if result.error],
    }
    logs = {name: [math.log10(min(max(v, _SMALLEST), 1e4)) for v in values] for name, values in series.items()}
    low = math.floor(min(map(min, logs.values())))
    high = max(math.ceil(max(map(max, logs.values()))), low + 1)
    xs = [round((n + 0.5) * _WIDTH / len(results), 1) for n in range(len(results))]

    def y(value: float) -> float:
        return round(_HEIGHT * (high - value) / (high - low), 1)

    return {
        "lines": {
            name: " ".join(f"{x},{y(v)}" for x, v in zip(xs, logs[name], strict=True))
            for name in ("limit", "accumulated")
        },
        "points": list(zip(xs, map(y, logs["error"]), results, strict=True)),
        "decades": [(y(power), f"1e{power}") for power in range(low, high + 1)],
        "sections": [
            (x, _SECTIONS[result.name]) for x, result in zip(xs, results, strict=True) if result.name in _SECTIONS
        ],
    }


def _faulty_results(report: Report) -> list[GateResult]:
    """Of each gate that has a fault, the result on the clip that showed it."""
    results = {(result.name, clip.audio): result for clip in report.clips for result in clip.gates if result.heat_map}
    places = dict.fromkeys((fault.gate, fault.audio or "") for fault in report.faults)
    return [results[place] for place in places if place in results]


def _heat(result: GateResult) -> dict[str, Any]:
    assert result.heat_map
    grid = result.heat_map
    peak = max(max(map(max, grid)), _SMALLEST)
    # Two decades below the peak fade to nothing.
    cells = [
        (x, y, round(1 + math.log10(value / peak) / 2, 2))
        for x, column in enumerate(grid)
        for y, value in enumerate(column)
        if value > peak / 100
    ]
    return {"gate": result, "cells": cells, "width": len(grid), "height": len(grid[0]), "peak": peak}


def as_html(report: Report) -> str:
    heats = [_heat(result) for result in _faulty_results(report)[:_HEAT_MAPS]]
    views = {"chart": _chart(report), "heats": heats, "width": _WIDTH, "height": _HEIGHT}
    legend = text.LEGEND.replace("`", "")
    return rendered(Path(__file__).with_suffix(".html"), report=report, summary=summary, legend=legend, **views)
