"""Tolerance files: `{"<gate>": {"max_abs": …, "mean_abs": …}}`, as transcribe.cpp writes them."""

from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.model.gates import Graph, inner_gates, step_of
from voxgate.model.hparams import Hyperparameters
from voxgate.parity.result import ClipResult, Fault, Status
from voxgate.support.settings import Settings

_MEASURES = ("max_abs", "mean_abs")


class Tolerances:
    """Further bounds on the accumulated error. They can fail a gate, and never excuse one."""

    def __init__(self, path: Path, hp: Hyperparameters) -> None:
        file = Settings.read(path)
        self._name, self._inner = path.name, set(inner_gates(hp))
        self._outer = Graph(hp, hp.family.streams).names
        self._bounds: list[tuple[str, str, float]] = []
        for pattern in (key for key in file.values if not key.startswith("_")):
            if step_of(pattern) is None and not any(
                fnmatchcase(gate, pattern) for gate in (*self._outer, *self._inner)
            ):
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

    def apply(self, clip: ClipResult) -> ClipResult:
        """A bound that many gates break is one fault, at the first."""
        results, faults = {result.name: result for result in clip.gates}, dict[str, Fault]()
        for name, (pattern, key, bound) in product(list(results), self._bounds):
            result = results[name]
            if not (result.accumulated and self._bounded_by(pattern, name)):
                continue
            result = replace(result, limit_origin=f"{result.limit_origin}; {key} {bound:g} from {self._name}")
            if result.status is Status.PASS and (found := getattr(result.accumulated, key)) > bound:
                message = f"Its accumulated {key} is {found:.2e}, over the {bound:g} in {self._name}."
                result = replace(result, status=Status.FAIL, message=message)
                faults.setdefault(pattern, Fault(name, message, audio=clip.audio))
            results[name] = result
        return replace(clip, gates=tuple(results.values()), faults=(*clip.faults, *faults.values()))
