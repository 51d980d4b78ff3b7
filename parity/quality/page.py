"""A comparison as one self-contained HTML page."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from voxgate.parity.quality import summary
from voxgate.parity.quality.result import Comparison, FileResult
from voxgate.parity.report.page import rendered

_WIDTH, _HEIGHT = 400, 220
_SMALLEST_KL, _LONGEST_LABEL = 1e-8, 16
Scale = Callable[[float], float]


def _linear_axis(most: float) -> list[float]:
    """Round values from 0 to past the largest."""
    unit = 10 ** math.floor(math.log10(most / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if most <= 5 * unit * factor)
    return [n * step for n in range(math.ceil(most / step) + 1)]


def _labels(files: list[FileResult]) -> list[str]:
    """What tells each name from the others, which is usually its type."""
    stems = [file.name.removesuffix(".gguf") for file in files]
    types = [stem.rpartition("-")[2] for stem in stems]
    return [label[-_LONGEST_LABEL:] for label in (types if len(set(types)) == len(types) else stems)]


def _plot(
    found: Comparison, title: str, y: Scale, ticks: dict[float, str], bound: float | None, of_wer: bool
) -> dict[str, Any]:
    sizes = _linear_axis(1.1 * max(file.bytes for file in found.files))
    points = [
        {
            "file": file,
            "label": label,
            "x": round(_WIDTH * file.bytes / sizes[-1], 1),
            "y": y(file.wer if of_wer else file.kl_mean),
            "span": [y(end) for end in (file.wer_interval if of_wer else (file.kl_mean, file.kl_p99)) or ()],
        }
        for file, label in zip(found.files, _labels(found.files), strict=True)
    ]
    unit, name = (1e9, "GB") if sizes[-1] >= 1e9 else (1e6, "MB")
    return {
        "title": title,
        "points": points,
        "bound": None if bound is None else y(bound),
        "across": [(round(_WIDTH * size / sizes[-1], 1), f"{size / unit:g} {name}") for size in sizes],
        "up": [(y(value), label) for value, label in ticks.items()],
    }


def _wer_plot(found: Comparison) -> dict[str, Any]:
    rates = [rate for file in found.files for rate in (file.wer, *(file.wer_interval or ()))]
    ticks = _linear_axis(max(*rates, found.max_wer or 0, 0.01))
    labels = {tick: f"{100 * tick:g}%" for tick in ticks}
    title = "WER against the source, with its 95% interval"
    return _plot(found, title, lambda rate: round(_HEIGHT * (1 - rate / ticks[-1]), 1), labels, found.max_wer, True)


def _kl_plot(found: Comparison) -> dict[str, Any]:
    def power(value: float) -> float:
        return math.log10(min(max(value, _SMALLEST_KL), 100))

    values = [value for file in found.files for value in (file.kl_mean, file.kl_p99)]
    powers = list(map(power, values if found.max_kl is None else [*values, found.max_kl]))
    low = math.floor(min(powers))
    high = max(math.ceil(max(powers)), low + 1)
    labels = {10.0**n: f"1e{n}" for n in range(low, high + 1)}
    title = "Mean KL divergence, with a line to its 99th percentile"
    return _plot(
        found, title, lambda kl: round(_HEIGHT * (high - power(kl)) / (high - low), 1), labels, found.max_kl, False
    )


def as_html(found: Comparison) -> str:
    views = {"plots": [_wer_plot(found), _kl_plot(found)], "width": _WIDTH, "height": _HEIGHT}
    return rendered(Path(__file__).with_suffix(".html"), found=found, summary=summary, **views)
