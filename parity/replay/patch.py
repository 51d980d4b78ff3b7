"""A change to how a stage runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Patch:
    """A change to how a stage runs: imitated rounding, a fault, or a KV cache."""

    calls: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)  # a torch function: f(original, *args)
    product: Callable[..., Tensor] | None = None  # any weight product: f(weight's stored type, original, *args)
    attributes: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # of any module that has them
    # By a regular expression for the module's name, which is empty for the stage's own: f(module, forward, *args)
    modules: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    weights: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None  # returns the ones to replace
    kwargs: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # likewise
    rope: Mapping[str, Any] = field(default_factory=dict)  # settings, which add to those of other patches
    around: Callable[..., Tensor] | None = None  # f(run, *inputs)
