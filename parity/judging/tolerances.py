"""Tolerance files: `{"<gate>": {"max_abs": …, "mean_abs": …}}`, as transcribe.cpp writes them."""

from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.model.gates import step_of
from voxgate.parity.report.result import GateResult, Status
from voxgate.support.settings import Settings

_MEASURES = ("max_abs", "mean_abs")


class Tolerances:
    """Further bounds on the accumulated error. They can fail a gate, and never excuse one."""

    def __init__(self, path: Path, gates: list[str]) -> None:
        file = Settings.read(path)
        self._name = path.name
        self._bounds: list[tuple[str, str, float]] = []
        for pattern in (key for key in file.values if not key.startswith("_")):
            if step_of(pattern) is None and not any(fnmatchcase(gate, pattern) for gate in gates):
                raise VoxgateError(f"{path} names {pattern}, which is no gate of this model. Correct or remove it.")
            entry = file.section(pattern)
            for key, bound in entry.values.items():
                if key.startswith("_"):
                    continue
                if key not in _MEASURES or type(bound) not in (int, float) or not bound >= 0:
                    raise entry.refuse(key, "an entry takes max_abs and mean_abs, as numbers from 0 up")
                self._bounds.append((pattern, key, bound))

    def apply(self, results: list[GateResult]) -> None:
        for result, (pattern, key, bound) in product(results, self._bounds):
            if result.accumulated and fnmatchcase(result.name, pattern):
                result.limit_origin += f"; {key} {bound:g} from {self._name}"
                if result.status is Status.PASS and (found := getattr(result.accumulated, key)) > bound:
                    result.status = Status.FAIL
                    result.message = f"Its accumulated {key} is {found:.2e}, over the {bound:g} in {self._name}."
