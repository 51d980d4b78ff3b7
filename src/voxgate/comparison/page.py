"""A comparison as one self-contained HTML page."""

import html
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxgate.comparison import summary
from voxgate.comparison.result import Comparison, FileResult, Interval, Unfinished
from voxgate.support.markup import rendered
from voxgate.support.terminal import one_line

_WIDTH, _HEIGHT = 400, 220
_SMALLEST_KL, _LONGEST_LABEL = 1e-8, 16
_UNFINISHED = '<!doctype html>\n<meta charset="utf-8">\n<title>voxgate compare: not finished</title>\n<p>{}</p>\n'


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


@dataclass(frozen=True)
class _Measure:
    """What a plot has up its side."""

    title: str
    height: Callable[[float], float]  # from 0 at the bottom to 1 at the top
    ticks: dict[float, str]
    bound: float | None
    of: Callable[[FileResult], tuple[float, Interval]]  # a file's point, and the ends of its line

    def y(self, value: float) -> float:
        return round(_HEIGHT * (1 - self.height(value)), 1)


def _word_error_rate(found: Comparison) -> _Measure:
    rates = [rate for file in found.files for rate in (file.wer, *(file.wer_interval or ()))]
    ticks = _linear_axis(max(*rates, found.max_wer or 0, 0.01))
    return _Measure(
        title="WER against the source, with its 95% interval",
        height=lambda rate: rate / ticks[-1],
        ticks={tick: f"{100 * tick:g}%" for tick in ticks},
        bound=found.max_wer,
        of=lambda file: (file.wer, file.wer_interval),
    )


def _power(divergence: float) -> float:
    return math.log10(min(max(divergence, _SMALLEST_KL), 100))


def _divergence(found: Comparison) -> _Measure:
    values = [value for file in found.files for value in (file.kl_mean, file.kl_p99)]
    powers = list(map(_power, values if found.max_kl is None else [*values, found.max_kl]))
    low = math.floor(min(powers))
    high = max(math.ceil(max(powers)), low + 1)
    return _Measure(
        title="Mean KL divergence, with a line to its 99th percentile",
        height=lambda divergence: (_power(divergence) - low) / (high - low),
        ticks={10.0**n: f"1e{n}" for n in range(low, high + 1)},
        bound=found.max_kl,
        of=lambda file: (file.kl_mean, (file.kl_mean, file.kl_p99)),
    )


def _plot(found: Comparison, measure: _Measure) -> dict[str, Any]:
    sizes = _linear_axis(1.1 * max(file.bytes for file in found.files))
    unit, unit_name = (1e9, "GB") if sizes[-1] >= 1e9 else (1e6, "MB")

    def x(size: float) -> float:
        return round(_WIDTH * size / sizes[-1], 1)

    points = []
    for file, label in zip(found.files, _labels(found.files), strict=True):
        value, ends = measure.of(file)
        span = list(map(measure.y, ends or ()))
        points.append({"file": file, "label": label, "x": x(file.bytes), "y": measure.y(value), "span": span})
    return {
        "title": measure.title,
        "points": points,
        "bound": None if measure.bound is None else measure.y(measure.bound),
        "across": [(x(size), f"{size / unit:g} {unit_name}") for size in sizes],
        "up": [(measure.y(value), label) for value, label in measure.ticks.items()],
    }


def as_html(found: Comparison | Unfinished) -> str:
    if isinstance(found, Unfinished):
        return _UNFINISHED.format(html.escape(one_line(found.error)))
    plots = [_plot(found, measure(found)) for measure in (_word_error_rate, _divergence)]
    views = {"plots": plots, "width": _WIDTH, "height": _HEIGHT}
    return rendered(Path(__file__).with_suffix(".html"), found=found, summary=summary, **views)
