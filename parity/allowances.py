"""What the user accepts: faults by their ids and values, conventions that would otherwise need proof, and gates."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from voxgate.errors import VoxgateError
from voxgate.parity.result import WIDENING, Convention, Evidence, Fault

_CONVENTIONS = {convention.id: convention for convention in WIDENING}


@dataclass(frozen=True)
class Allowances:
    entries: Iterable[str]  # each is CAUSE or CAUSE=VALUE

    @property
    def conventions(self) -> set[Convention]:
        return {_CONVENTIONS[entry] for entry in self.entries if entry in _CONVENTIONS}

    def validate(self, ids: Collection[str]) -> None:
        for entry in (entry for entry in self.entries if entry not in _CONVENTIONS):
            pattern, has_value, value = entry.partition("=")
            if not any(fnmatchcase(id, pattern) for id in ids):
                raise VoxgateError(f"--allow {pattern} matches no fault's id, such as stem-gelu-tanh or 'padding-*'.")
            if has_value and not value:
                raise VoxgateError(f"--allow {entry} has no value. Give one, as in --allow dec-norm-eps=1e-6.")

    def cover(self, fault: Fault) -> bool:
        return any(_covers(entry, fault) for entry in self.entries)


def allowed_gate(gate: Evidence, audio: str) -> Fault:
    """Its entry in the report, whose value is its error."""
    error = gate.error.rel_l2 if gate.error else None
    finding = (
        f"It is off by {error:.1e}, within its limits." if error is not None and gate.within_limits else gate.message
    )
    message = f"--allow-gate covers it. {finding}".strip()
    return Fault(gate.name, message, first_row=gate.first_row, value=error, blame=None, audio=audio)


def _covers(entry: str, fault: Fault) -> bool:
    pattern, _, value = entry.partition("=")
    if not value:
        return any(fnmatchcase(id, pattern) for id in fault.suspects)
    return bool(fault.suspects) and fnmatchcase(fault.suspects[0], pattern) and _has_value(fault, value)


def _has_value(fault: Fault, value: str) -> bool:
    """The value is the first suspect's number or text, or a glob for its tensor."""
    if value == fault.value or any(fnmatchcase(weight, value) for weight in fault.weights):
        return True
    try:
        return fault.has_number(float(value))
    except ValueError:
        return False
