"""Find the value of a wrong number: on ever finer grids, then by least squares, and then as few digits as fit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from voxgate.parity.explain.residuals import Fit, Residuals, energy
from voxgate.parity.replay import Form, Hypothesis, Number, Scale

_GRID, _ZOOMS, _DESCENTS = 11, 6, 12
_RIPPLE = 7  # RoPE's fastest pair comes round in so many positions, which gives false minima
_PROMISING = 0.3  # a likeness
_AS_GOOD = 1.02  # times the least residual


def _with_value(hypothesis: Hypothesis, form: Form, value: float) -> Hypothesis:
    assert form.number
    refitted = replace(form.number.at(value), only=form.only)
    return replace(hypothesis, forms=tuple(refitted if other is form else other for other in hypothesis.forms))


def _to_axis(number: Number, value: float) -> float:
    """Grids are fine near the right value, and coarse far from it."""
    return math.log(value) if number.scale is Scale.LOGARITHMIC else math.asinh(value - number.right)


def _from_axis(number: Number, places: Iterable[float]) -> list[float]:
    if number.scale is Scale.LOGARITHMIC:
        return [math.exp(place) for place in places]
    values = [number.right + math.sinh(place) for place in places]
    return [round(value) for value in values] if number.scale is Scale.WHOLE else values


class _Grids:
    def __init__(self, residuals: Residuals, start: Hypothesis, number: Number) -> None:
        assert number.span
        self.residuals, self.start, self.number, self.span = residuals, start, number, number.span
        self.tried: dict[float, Fit] = {}

    def add(self, values: Iterable[float]) -> list[float]:
        """Returns those within the span, the best first."""
        within = [value for value in dict.fromkeys(values) if self.span[0] <= value <= self.span[1]]
        fresh = [value for value in within if value not in self.tried]
        options = [self.start.with_forms(self.number.at(value)) for value in fresh]
        self.tried |= zip(fresh, self.residuals.fits(self.start, options), strict=True)
        return sorted(within, key=lambda value: self.tried[value].residual)

    def _zoom(self, value: float, step: float) -> None:
        number = self.number
        for _ in range(_ZOOMS):
            step /= 3
            near = self.add([value, *_from_axis(number, _to_axis(number, value) + step * np.array([-2, -1, 1, 2]))])
            value = near[0]
        centre = None
        while number.scale is Scale.WHOLE and centre != value:
            centre, value = value, self.add(value + change for change in range(-_RIPPLE, _RIPPLE + 1))[0]

    def search(self, guesses: Sequence[float], effort: int) -> Fit | None:
        low, high = (_to_axis(self.number, end) for end in self.span)
        places, step = np.linspace(low, high, _GRID * effort + 2, retstep=True)
        coarse = self.add([*guesses, *self.number.usual, *_from_axis(self.number, places[1:-1])])
        if max(fit.likeness for fit in self.tried.values()) < _PROMISING:
            return None
        for value in coarse[:effort]:
            self._zoom(value, float(step))
        return min(self.tried.values(), key=lambda fit: fit.residual)


def _moved(hypothesis: Hypothesis, places: Sequence[int], changes: Iterable[float]) -> Hypothesis:
    for place, change in zip(places, changes, strict=True):
        form = hypothesis.forms[place]
        assert form.number and form.value is not None
        least = 0 if form.number.scale is Scale.LOGARITHMIC else -math.inf
        hypothesis = _with_value(hypothesis, form, max(form.value + change, least))
    return hypothesis


def _first_step(form: Form, error: float) -> float:
    """For a derivative: small where the error is large, and otherwise large enough to stand out from the noise."""
    assert form.number and form.value is not None
    size = max(abs(form.value), abs(form.number.right))
    return size * (1e-4 if error > 1e-3 else 1e-2 if error > 1e-4 else 0.5)


def descended(residuals: Residuals, hypothesis: Hypothesis, known: Hypothesis) -> Fit:
    """By Gauss and Newton, in all the numbers at once that are not whole and were not `known`."""
    free = (
        form.number and form.number.scale is not Scale.WHOLE and form not in known.forms for form in hypothesis.forms
    )
    places, (left,) = [place for place, is_free in enumerate(free) if is_free], residuals.vectors([hypothesis])
    if left is None or not places:
        return Fit(hypothesis, energy(left))
    steps = [_first_step(hypothesis.forms[place], residuals.per_row(energy(left))) for place in places]
    for _ in range(_DESCENTS):
        nudged = residuals.vectors(
            [_moved(hypothesis, [place], [step]) for place, step in zip(places, steps, strict=True)]
        )
        slopes = [left - vector for vector in nudged if vector is not None]
        if len(slopes) < len(places):
            break
        matrix = torch.stack(slopes).double()
        shares = np.linalg.lstsq((matrix @ matrix.T).cpu().numpy(), (matrix @ left.double()).cpu().numpy())[0]
        expected = float(shares @ (matrix @ left.double()).cpu().numpy())
        if expected < 1e-4 * energy(left):
            break
        for damping in (1, 0.25):
            moved = _moved(hypothesis, places, (damping * shares * steps).tolist())
            (after,) = residuals.vectors([moved])
            if after is not None and energy(after) < energy(left):
                break
        else:
            break
        gain, hypothesis, left = 1 - energy(after) / energy(left), moved, after
        if gain < 0.03:
            break
    return Fit(hypothesis, energy(left))


def fitted(residuals: Residuals, start: Hypothesis, number: Number, guesses: Sequence[float], effort: int) -> Fit:
    """`start` with the number at the value that fits best. More `effort` gives a finer grid, and more starts."""
    origins = [] if number.scale is Scale.WHOLE else [start.with_forms(number.at(number.right))]
    if number.span and (coarse := _Grids(residuals, start, number).search(guesses, effort)):
        origins.append(coarse.hypothesis)
    fits = [descended(residuals, origin, start) for origin in origins]
    return min(fits, key=lambda fit: fit.residual, default=Fit(start, math.inf))


def _rounded(number: Number, value: float) -> list[float]:
    """The plainest first."""
    usual = [usual for usual in number.usual if math.isclose(usual, value, rel_tol=0.2)]
    zero = [0.0] * (abs(value) < 0.1 * abs(number.right))
    return list(dict.fromkeys([*zero, *usual, *(float(f"{value:.{digits}e}") for digits in range(7))]))


def plainest(residuals: Residuals, fit: Fit, known: Hypothesis) -> Fit:
    """With each new value in as few digits as fit the port equally well."""
    for form in fit.hypothesis.forms:
        if form.number and form.number.scale is not Scale.WHOLE and form.value is not None and form not in known.forms:
            options = [_with_value(fit.hypothesis, form, value) for value in _rounded(form.number, form.value)]
            fits = (Fit(option, energy(residuals.vectors([option])[0])) for option in options)
            as_good = _AS_GOOD * fit.residual + residuals.floor / 400
            fit = next((other for other in fits if other.residual <= as_good), fit)
    return fit
