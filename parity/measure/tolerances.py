"""Tolerance files: `{"<gate>": {"max_abs": …, "mean_abs": …}}`, as transcribe.cpp writes them."""

from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.model.gates import Graph, inner_gates, step_of
from voxgate.model.hparams import Hyperparameters
from voxgate.parity.family_rules import rules_for
from voxgate.parity.result import Evidence, Fault
from voxgate.support.settings import Settings

_MEASURES = ("max_abs", "mean_abs")


class Tolerances:
    """Further bounds on the accumulated error. They can fail a gate, and never excuse one."""

    def __init__(self, path: Path, hp: Hyperparameters) -> None:
        file = Settings.read(path)
        self._name, self._inner = path.name, set(inner_gates(hp))
        self._outer = Graph(hp, rules_for(hp).can_stream).names
        self._bounds: list[tuple[str, str, float]] = []
        for pattern in (key for key in file.values if not key.startswith("_")):
            matches = any(fnmatchcase(gate, pattern) for gate in (*self._outer, *self._inner))
            if step_of(pattern) is None and not matches:
                raise VoxgateError(f"{path} names {pattern}, which is no gate of this model. Correct or remove it.")
            entry = file.section(pattern)
            for key, bound in entry.values.items():
                if key.startswith("_"):
                    continue
                if key not in _MEASURES or type(bound) not in (int, float) or not bound >= 0:
                    raise entry.refuse(key, "an entry takes max_abs and mean_abs, as numbers from 0 up")
                self._bounds.append((pattern, key, bound))

    def _bounded_by(self, pattern: str, name: str) -> bool:
        """A glob for the blocks' outputs is not meant for their inner gates, whose values have other sizes."""
        for_others = name in self._inner and any(fnmatchcase(gate, pattern) for gate in self._outer)
        return fnmatchcase(name, pattern) and not for_others

    def apply(self, counted: dict[str, Evidence]) -> tuple[dict[str, Evidence], list[Fault]]:
        """A bound that many gates break is one fault, at the first."""
        gates, faults = dict(counted), dict[str, Fault]()
        for name, (pattern, key, bound) in product(counted, self._bounds):
            gate = gates[name]
            if gate.is_allowed or not (gate.accumulated and self._bounded_by(pattern, name)):
                continue
            found = getattr(gate.accumulated, key)
            gate = replace(gate, limit_origin=f"{gate.limit_origin}; {key} {bound:g} from {self._name}")
            if found > bound and not (gate.is_wrong or gate.open_question):
                message = f"Its accumulated {key} is {found:.2e}, over the {bound:g} in {self._name}."
                gate = replace(gate, within_limits=False, message=message)
                faults.setdefault(pattern, Fault(name, message))
            gates[name] = gate
        return gates, list(faults.values())
