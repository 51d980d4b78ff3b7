"""Compares each gate with what the reference makes of the port's own input to it."""

from voxgate.parity.measure.choices import Choice, first_departure, token_choices
from voxgate.parity.measure.comparison import Comparison, compare
from voxgate.parity.measure.distances import distance, row_sizes
from voxgate.parity.measure.limits import Limits
from voxgate.parity.measure.sweep import Measured

__all__ = ["Choice", "Comparison", "Limits", "Measured", "compare", "distance", "first_departure", "row_sizes"]
__all__ += ["token_choices"]
