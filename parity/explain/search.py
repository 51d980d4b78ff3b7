"""Which faults bring the reference closest to a port. This only proposes; a replay must then prove them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations

from voxgate.model.gates import MEL, Side
from voxgate.model.hparams import HOP, TOKEN_SAMPLES
from voxgate.parity.catalogue.listed import listed
from voxgate.parity.catalogue.numbers import position_offset
from voxgate.parity.catalogue.resampler import RESAMPLER_FORMS
from voxgate.parity.catalogue.resizing import cut_after, resizing_forms
from voxgate.parity.catalogue.rows import Misplaced
from voxgate.parity.catalogue.structure import skipping
from voxgate.parity.explain import fitting
from voxgate.parity.explain import signatures as evidence
from voxgate.parity.explain.residuals import Lead, Residuals
from voxgate.parity.measure import distances
from voxgate.parity.replay.forms import Form
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.replay.replayer import Scene, Subject, every

RIVALS = 5
MANY_BLOCKS = 8  # between two dumped gates
_LARGE_WIDTH, _ROWS_OF_A_LARGE_BLOCK = 1024, 96
_LEAST_GAIN = 0.02  # of the squared residual, for a further form to be worth a try


def applicable(scene: Scene, subject: Subject, assumed: Assumptions, forms: Iterable[Form]) -> list[Form]:
    """The forms that would change the subject, and be a further fault under these assumptions."""
    stages, had = scene.segment(subject).stages, {form.place for form in assumed.forms if not form.only}
    return [
        form
        for form in forms
        if form.place not in had
        and form not in assumed.forms
        and any(form.reaches(scene.case, s) and assumed.arithmetic[s.side] not in form.fault.right_in for s in stages)
    ]


def misplaced(scene: Scene, subject: Subject, assumed: Assumptions) -> Misplaced:
    """Beside all of the reference's rows, even if a right port need not dump them all."""
    to_the_end = replace(subject, rows=slice(subject.rows.start, None))
    clean, *imitations = scene.replay(to_the_end, assumed.variations)
    found, limits = scene.found(subject), distances.Limits.derive(clean, imitations)
    count, above_noise = min(len(found), len(clean)), max(distances.TENSOR_FLOOR, distances.MARGIN * limits.row_noise)
    return Misplaced(subject.stage, found, clean, distances.wrong_rows(found[:count], clean[:count], above_noise))


def sampled_rows(subject: Subject) -> int:
    """How many rows a search takes of a block of real size. 0 is all, as of any other."""
    stack = subject.stage.stack
    return _ROWS_OF_A_LARGE_BLOCK if stack and stack.width >= _LARGE_WIDTH and not subject.misfit else 0


class Search:
    """Among the listed faults."""

    rounds = 4
    wrong_rows = 0  # that a sample of the rows should hold, if not `sampled_rows`

    def __init__(self, scene: Scene, subject: Subject, start: Assumptions) -> None:
        self.scene, self.subject, self._start = scene, subject, start
        self.rivals: list[Form] = []  # the runners-up

    def _stride(self) -> int:
        """For a sample that shows the error as all rows do."""
        found, wanted = self.scene.found(self.subject), self.wrong_rows or sampled_rows(self.subject)
        if not wanted:
            return evidence.stride_for(found)
        (clean,) = self.scene.replay(self.subject, [self._start.exact])
        errors = distances.row_errors(found, clean).square()
        wrong_rows = int((errors.sum().square() / errors.square().sum()).nan_to_num(1))
        stride = max(wrong_rows // wanted | 1, evidence.stride_for(found))
        return stride if every(stride, errors).mean() > errors.mean() / 3 else 1

    @cached_property
    def residuals(self) -> Residuals:
        return Residuals(self.scene, self.subject, 1 if self.subject.misfit else self._stride())

    def with_each(self, start: Assumptions, forms: Iterable[Form]) -> list[Lead]:
        usable = applicable(self.scene, self.subject, start, forms)
        return self.residuals.leads(start, [start.with_forms(form) for form in usable])

    def best(self, options: Sequence[Assumptions]) -> Lead:
        return self.residuals.best(options[0], options)

    def resized(self, start: Assumptions) -> Lead:
        """With the fault that gives the port's length, if there is one."""
        frames = len(self.scene.found(self.subject)) * TOKEN_SAMPLES // HOP // self.subject.gate.rows_per_token
        leads = [self.best([start]), *self.with_each(start, resizing_forms(self.scene.case, frames))]
        best = min(leads, key=lambda lead: lead.residual)
        moved = self.with_each(start, misplaced(self.scene, self.subject, start).forms())
        return next((lead for lead in moved if lead.residual < best.residual / 2 - self.residuals.floor), best)

    def listed_forms(self) -> Iterator[Form]:
        case, subject = self.scene.case, self.subject
        yield from listed(case)
        yield from RESAMPLER_FORMS if case.original else ()
        for block in self.scene.segment(subject).whole_blocks:
            if block is subject.stage or block.gate not in self.scene.anchors:
                yield skipping(block)
        if subject.gate.name == MEL and not case.hp.family.streams and subject.until < case.audio_tokens:
            yield cut_after(subject.rows.stop)
        if subject.gate.step is not None:
            yield from map(position_offset(Side.DECODER, len(case.prompt)).at, (1, -1))

    def _one_step_on(self, lead: Lead) -> Lead:
        start = lead.assumed
        singles = sorted(self.with_each(start, self.listed_forms()), key=lambda one: one.residual)
        if not singles:
            return lead
        self.rivals += [single.assumed.forms[-1] for single in singles[:RIVALS]]
        if singles[0].residual < lead.residual / 10:
            return singles[0]
        # Two gross faults do not add up, so neither need help by itself.
        alike = [one.assumed.forms[-1] for one in sorted(singles, key=lambda one: -one.likeness) if one.likeness > 0.2]
        pairs = [start.with_forms(a, b) for a, b in combinations(alike[:RIVALS], 2) if a.place != b.place]
        best_pair = self.residuals.best(start, pairs)
        return best_pair if best_pair.residual < 0.8 * singles[0].residual else singles[0]

    def _refitted(self, lead: Lead, known: Assumptions) -> Lead:
        """A usual value may only be near the port's. But with another fault left, a fit would take up some of that."""
        closer = fitting.descended(self.residuals, lead.assumed, known)
        return fitting.plainest(self.residuals, closer, known) if closer.residual < 0.9 * lead.residual else lead

    def leads(self, known: Assumptions) -> Iterator[Assumptions]:
        """Ever more faults, for as long as they help."""
        lead = self.best([known])
        for _ in range(self.rounds):
            further = self._one_step_on(lead)
            if not self._helps(further, lead):
                return
            lead = further
            yield self._refitted(lead, known).assumed

    def _helps(self, further: Lead, lead: Lead) -> bool:
        """After many blocks, almost any fault helps a little, and a round takes a pass of them all for each."""
        is_deep = len(self.scene.segment(self.subject).blocks) > MANY_BLOCKS
        return further.residual < (0.5 if is_deep else 1 - _LEAST_GAIN) * lead.residual
