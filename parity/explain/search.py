"""Which listed faults bring the reference closest to a port. This only proposes, and `naming` then proves.

Each round replays every fault that could apply, keeps the one that leaves the smallest residual, and fits any number in
it. The rounds go on for as long as they help.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations

from voxgate.model.gates import MEL, Side
from voxgate.model.hparams import CHUNK_SAMPLES, HOP, TOKEN_SAMPLES
from voxgate.parity.catalogue.front_end import WINDOWS_APART_FORM
from voxgate.parity.catalogue.listed import listed
from voxgate.parity.catalogue.numbers import position_offset
from voxgate.parity.catalogue.resampler import RESAMPLER_FORMS
from voxgate.parity.catalogue.resizing import CHUNK_SILENT, cut_after, resizing_forms
from voxgate.parity.catalogue.rows import Misplaced, past_the_audio
from voxgate.parity.catalogue.structure import skipping
from voxgate.parity.explain import fitting, signatures
from voxgate.parity.explain.floors import floor_forms
from voxgate.parity.explain.residuals import Fit, Residuals
from voxgate.parity.measure import Comparison, distances
from voxgate.parity.replay import Form, Hypothesis, Region, Replayer, strided

RIVALS = 5
MANY_BLOCKS = 8  # between two dumped gates
_LARGE_WIDTH, _ROWS_OF_A_LARGE_BLOCK = 1024, 96
_LEAST_GAIN = 0.02  # of the squared residual, for a further form to be worth a try


def applicable(replayer: Replayer, region: Region, hypothesis: Hypothesis, forms: Iterable[Form]) -> list[Form]:
    """The forms that would change the region, and be a further fault under this hypothesis."""
    stages, had = replayer.segment(region).stages, {form.place for form in hypothesis.forms if not form.only}
    return [
        form
        for form in forms
        if form.place not in had
        and form not in hypothesis.forms
        and any(
            form.reaches(replayer.case, s) and hypothesis.arithmetic[s.side].results not in form.fault.right_in
            for s in stages
        )
    ]


def misplaced(replayer: Replayer, region: Region, hypothesis: Hypothesis) -> Misplaced:
    """Beside all of the reference's rows, even if a right port need not dump them all."""
    to_the_end = replace(region, has_wrong_length=True)
    outputs = replayer.replay(to_the_end, hypothesis.variations)
    at = Comparison.of(replayer, region, outputs)
    wrong = distances.wrong_rows(at.found, at.clean, at.limits.above_noise)
    return Misplaced(region.stage, replayer.found(region), outputs[0], wrong)


def sampled_rows(region: Region) -> int:
    """How many rows a search takes of a block of real size. 0 is all, as of any other."""
    stack = region.stage.stack
    return _ROWS_OF_A_LARGE_BLOCK if stack and stack.width >= _LARGE_WIDTH and not region.has_wrong_length else 0


class Search:
    """Among the listed faults."""

    rounds = 4
    wrong_rows = 0  # how many wrong rows a sample should hold. With 0, `sampled_rows` decides

    def __init__(self, replayer: Replayer, region: Region, start: Hypothesis) -> None:
        self.replayer, self.region, self._start = replayer, region, start
        self.rivals: list[Form] = []  # the runners-up

    def _stride(self) -> int:
        """For a sample that shows the error as all rows do."""
        found, wanted = self.replayer.found(self.region), self.wrong_rows or sampled_rows(self.region)
        if not wanted:
            return signatures.stride_for(found)
        (clean,) = self.replayer.replay(self.region, [self._start.exact])
        errors = distances.row_errors(found, clean).square()
        wrong_rows = int((errors.sum().square() / errors.square().sum()).nan_to_num(1))
        stride = max(wrong_rows // wanted | 1, signatures.stride_for(found))
        return stride if strided(stride, errors).mean() > errors.mean() / 3 else 1

    @cached_property
    def residuals(self) -> Residuals:
        return Residuals(self.replayer, self.region, 1 if self.region.has_wrong_length else self._stride())

    def with_each(self, start: Hypothesis, forms: Iterable[Form]) -> list[Fit]:
        usable = applicable(self.replayer, self.region, start, forms)
        return self.residuals.fits(start, [start.with_forms(form) for form in usable])

    def best(self, options: Sequence[Hypothesis]) -> Fit:
        return self.residuals.best(options[0], options)

    def resized(self, start: Hypothesis) -> Fit:
        """With the fault that gives the port's length, if there is one."""
        frames = len(self.replayer.found(self.region)) * TOKEN_SAMPLES // HOP // self.region.gate.rows_per_token
        forms = [*resizing_forms(self.replayer.case, frames), *past_the_audio(self.replayer.audio_rows)]
        fits = [self.best([start]), *self.with_each(start, forms)]
        best = min(fits, key=lambda fit: fit.residual)
        moved = self.with_each(start, misplaced(self.replayer, self.region, start).forms())
        return next((fit for fit in moved if fit.residual < best.residual / 2 - self.residuals.floor), best)

    @cached_property
    def _read_off_the_port(self) -> list[Form]:
        replayer, region = self.replayer, self.region
        if region.gate.name == MEL:
            return list(floor_forms(replayer.case, replayer.found(region), self._start.arithmetic.enc.storage))
        return list(past_the_audio(replayer.audio_rows))

    def listed_forms(self) -> Iterator[Form]:
        case, region = self.replayer.case, self.region
        yield from listed(case)
        yield from RESAMPLER_FORMS if case.original else ()
        for block in self.replayer.segment(region).whole_blocks:
            if block is region.stage or block.gate not in self.replayer.port_gates:
                yield skipping(block)
        if region.gate.name == MEL and case.rules.pads_to_chunks and region.until < case.audio_tokens:
            yield cut_after(region.rows.stop)
        if case.rules.pads_to_chunks and len(case.samples) > CHUNK_SAMPLES:
            yield from (*CHUNK_SILENT.forms, WINDOWS_APART_FORM)
        yield from self._read_off_the_port
        if region.gate.step is not None:
            yield from map(position_offset(Side.DECODER, len(case.prompt)).at, (1, -1))

    def _one_step_on(self, fit: Fit) -> Fit:
        start = fit.hypothesis
        singles = sorted(self.with_each(start, self.listed_forms()), key=lambda one: one.residual)
        if not singles:
            return fit
        self.rivals += [single.newest for single in singles[:RIVALS]]
        if singles[0].residual < fit.residual / 10:
            return singles[0]
        # Two gross faults do not add up, so neither need help by itself.
        by_likeness = sorted(singles, key=lambda one: -one.likeness)
        alike = [one.newest for one in by_likeness if one.likeness > 0.2]
        pairs = [start.with_forms(a, b) for a, b in combinations(alike[:RIVALS], 2) if a.place != b.place]
        best_pair = self.residuals.best(start, pairs)
        return best_pair if best_pair.residual < 0.8 * singles[0].residual else singles[0]

    def _refitted(self, fit: Fit, known: Hypothesis) -> Fit:
        """A usual value may only be near the port's. But with another fault left, a fit would take up some of that."""
        closer = fitting.descended(self.residuals, fit.hypothesis, known)
        return fitting.plainest(self.residuals, closer, known) if closer.residual < 0.9 * fit.residual else fit

    def fits(self, known: Hypothesis) -> Iterator[Hypothesis]:
        """Ever more faults, for as long as they help."""
        fit = self.best([known])
        for _ in range(self.rounds):
            further = self._one_step_on(fit)
            if not self._helps(further, fit):
                return
            fit = further
            yield self._refitted(fit, known).hypothesis

    def _helps(self, further: Fit, fit: Fit) -> bool:
        """After many blocks, almost any fault helps a little, and a round takes a pass of them all for each."""
        is_deep = len(self.replayer.segment(self.region).blocks) > MANY_BLOCKS
        return further.residual < (0.5 if is_deep else 1 - _LEAST_GAIN) * fit.residual
