"""How well a report finds and names a plant."""

from dataclasses import dataclass

from tests.generated.plants import Plant
from voxgate.parity.result import Report

NAMED_WITHIN = 0.02
MISNAMED_BEYOND = {"f32": 0.02, "ggml": 0.2}


def _value_fits(answer, value, tolerance):
    if answer.under is not None and abs(value) < answer.under:
        return True
    return abs(value - answer.value) <= tolerance * abs(answer.value)


def _agrees(fault, answer, tolerance):
    """Nothing that the fault states is wrong. It may leave its value or its weight out."""
    if answer.cause not in fault.suspects or fault.weight not in (None, answer.weight):
        return False
    return answer.value is None or fault.value is None or _value_fits(answer, fault.value, tolerance)


def _names(fault, answer):
    has_value = answer.value is None or fault.value is not None
    has_weight = answer.weight_optional or fault.weight == answer.weight
    return has_value and has_weight and _agrees(fault, answer, NAMED_WITHIN)


@dataclass(frozen=True)
class Score:
    plant: Plant
    report: Report
    gate: str  # where the first failure should be
    arithmetic: str
    seconds: float  # that the check took

    @property
    def missed(self):
        return not self.report.faults

    @property
    def placed(self):
        return self.report.first_failure == self.gate

    @property
    def surplus(self):
        return len(self.report.faults) > 1

    @property
    def _given_answers(self):
        return [answer for answer in self.plant.answers if not self.missed and _names(self.report.faults[0], answer)]

    @property
    def named(self):
        return bool(self._given_answers)

    @property
    def named_by_identity(self):
        return self.named and all(answer.by_identity for answer in self._given_answers)

    @property
    def misnamed(self):
        """An unexplained fault states nothing, so it is not misnamed."""
        tolerance = MISNAMED_BEYOND[self.arithmetic]
        explained = [fault for fault in self.report.faults if fault.suspects]
        return any(not any(_agrees(fault, answer, tolerance) for answer in self.plant.answers) for fault in explained)

    @property
    def outcome(self):
        if self.missed:
            return f"MISSED ({self.report.verdict})"
        words = {
            "MISNAMED": self.misnamed,
            "MISPLACED": not self.placed,
            "named": self.named and not self.named_by_identity,
            "named by identity": self.named_by_identity,
            "unnamed": not self.named and not self.misnamed,
            "surplus": self.surplus,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    def __str__(self):
        answer = self.plant.answers[0] if self.plant.answers else "unexplained"
        expected = _located(answer, self.gate, self.plant.first_row)
        found = "; ".join(map(_described, self.report.faults[:3])) or "nothing"
        more = f" and {len(self.report.faults) - 3} more" if self.report.faults[3:] else ""
        columns = [self.plant.description, f"expected {expected}", f"found {found}{more}", self.outcome]
        return " | ".join([*columns, f"{self.seconds:.1f} s"])


def _located(what, gate, row):
    return f"{what} at {gate}" if row is None else f"{what} at {gate} row {row}"


def _described(fault):
    value = None if fault.value is None else f"{fault.value:.5g}"
    words = ("/".join(fault.suspects) or "unexplained", value, fault.weight)
    return _located(" ".join(filter(None, words)), fault.gate, fault.first_row)
