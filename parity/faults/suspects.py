"""Which known faults bring the reference closest to a port. This only proposes; a replay must then prove them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch.nn.functional as F

from voxgate.model.hparams import HOP, TOKEN_SAMPLES
from voxgate.parity.faults import evidence
from voxgate.parity.faults.catalogue import FORMS, skipping
from voxgate.parity.faults.forms import Form
from voxgate.parity.faults.resizing import resizing_forms
from voxgate.parity.judging.assumptions import Assumptions
from voxgate.parity.judging.distances import row_sizes
from voxgate.parity.judging.scene import Scene, Subject, every

_ROUNDS = 4
_RIVALS = 5
_LEAST_GAIN = 0.02  # of the squared residual, for a further form to be worth a try


@dataclass(frozen=True)
class Lead:
    assumed: Assumptions
    residual: float  # squared, with each row counted by its own size
    likeness: float = 0  # the cosine between what it changes and what the port does


def applicable(scene: Scene, subject: Subject, assumed: Assumptions, forms: Sequence[Form] = FORMS) -> list[Form]:
    """The forms that would change the subject, and be a further fault under these assumptions."""
    stages, had = scene.segment(subject).stages, {form.fault for form in assumed.forms if not form.only}
    return [
        form
        for form in forms
        if form.fault not in had
        and form not in assumed.forms
        and any(form.reaches(scene.case, s) and assumed.arithmetic[s.side] not in form.fault.right_in for s in stages)
    ]


class Search:
    def __init__(self, scene: Scene, subject: Subject) -> None:
        self.scene, self.subject = scene, subject
        found = scene.found(subject)
        self._rows, self._stride = len(found), 1 if subject.misfit else evidence.stride_for(found)
        self._found = every(self._stride, found)
        self._sizes = row_sizes(self._found)[:, None]
        self.rivals: list[Form] = []  # the runners-up

    def ranked(self, options: Sequence[Assumptions]) -> list[Lead]:
        """The best first. Likeness is to what the port changes from the first option."""
        outputs = self.scene.replay(self.subject, [option.exact for option in options], self._stride)
        leads, unexplained = [], None
        for option, rows in zip(options, outputs, strict=True):
            if rows.shape != self._found.shape or not rows.isfinite().all():
                leads.append(Lead(option, math.inf))
                continue
            left = ((self._found - rows) / self._sizes).flatten()
            unexplained = left if unexplained is None else unexplained
            likeness = F.cosine_similarity(unexplained - left, unexplained, dim=0, eps=1e-30)
            leads.append(Lead(option, float(left.square().sum()), float(likeness)))
        return sorted(leads, key=lambda lead: lead.residual)

    def resized(self, start: Assumptions) -> Lead:
        """With the fault that gives the port's length, if there is one."""
        frames = self._rows * TOKEN_SAMPLES // HOP // self.subject.gate.rows_per_token
        forms = applicable(self.scene, self.subject, start, list(resizing_forms(self.scene.case, frames)))
        return self.ranked([start, *(start.with_forms(form) for form in forms)])[0]

    def _one_step_on(self, lead: Lead) -> Lead:
        start, blocks = lead.assumed, self.scene.segment(self.subject).blocks
        unseen = [block for block in blocks if block is self.subject.stage or block.gate not in self.scene.anchors]
        forms = applicable(self.scene, self.subject, start, [*FORMS, *map(skipping, unseen)])
        singles = [one for one in self.ranked([start, *map(start.with_forms, forms)]) if one.assumed != start]
        if not singles:
            return lead
        self.rivals += [single.assumed.forms[-1] for single in singles[:_RIVALS]]
        if singles[0].residual < lead.residual / 10:
            return singles[0]
        # Two gross faults do not add up, so neither need help by itself.
        alike = [one.assumed.forms[-1] for one in sorted(singles, key=lambda one: -one.likeness) if one.likeness > 0.2]
        pairs = [start.with_forms(a, b) for a, b in combinations(alike[:_RIVALS], 2) if a.fault != b.fault]
        best_pair = self.ranked(pairs)[0] if pairs else lead
        return best_pair if best_pair.residual < 0.8 * singles[0].residual else singles[0]

    def leads(self, lead: Lead) -> Iterator[Assumptions]:
        """Ever more faults, for as long as they help."""
        for _ in range(_ROUNDS):
            further = self._one_step_on(lead)
            if not further.residual < (1 - _LEAST_GAIN) * lead.residual:
                return
            lead = further
            yield lead.assumed
