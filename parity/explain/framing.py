"""Fit a port's front end as a whole: which samples it heard, where it put them, and how it padded its convolutions.

These faults are gross and do not add up, so that no one of them need bring the reference closer by itself. They are
proposed together, before the search among the listed faults, which then finds the floor and the rest.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from voxgate.model.gates import MEL, STEM, TOKENS
from voxgate.model.hparams import CHUNK_SAMPLES, HOP, SAMPLE_RATE, TOKEN_MEL_FRAMES, TOKEN_SAMPLES
from voxgate.parity.catalogue import front_end, resizing
from voxgate.parity.catalogue.front_end import Seam
from voxgate.parity.explain.alignment import Alignment, Placement
from voxgate.parity.explain.residuals import Fit
from voxgate.parity.explain.search import Search
from voxgate.parity.reference import WHISPER_STEM, Case, Stage
from voxgate.parity.replay import Form, Hypothesis, Patch, Region, Replayer
from voxgate.parity.replay import patches as p

_FAR_CLOSER = 0.1  # of the squared error may be left


def _at_offset(case: Case, offset: int, count: int) -> Form:
    """For audio of `count` samples. Less than a token is a slip in the framing, and more is one in the padding."""
    right = case.rules.left_pad_samples
    patch = p.around(lambda _, run, samples: run(front_end.padded(case, samples[right : right + count], offset)))
    if abs(offset - right) < TOKEN_SAMPLES or offset < 0:
        return Form(front_end.SHIFTED, patch, offset - right)
    if not offset:
        return Form(resizing.LEFT_MISSING, patch)
    return Form(resizing.LEFT_MISCOUNTED, patch, offset / TOKEN_SAMPLES)


def _ended(form: Form, ending: resizing.Ending) -> Form:
    """A length that merely follows from a fault is part of that fault."""

    def make(case: Case, stage: Stage) -> Patch:
        patch = form.make(case, stage)
        own = patch.around or (lambda run, samples: run(samples))
        return replace(patch, around=lambda run, samples: own(lambda moved: ending(run, moved), samples))

    return replace(form, make=make)


class _Framing:
    def __init__(self, replayer: Replayer, region: Region) -> None:
        self.case, self.region, self.found = replayer.case, region, replayer.found(region)
        self._tokens = replayer.reader.ids_if_sound(TOKENS) or []

    def _sources(self) -> Iterator[tuple[Tensor, list[Form]]]:
        """The audio that the port may have heard, and the fault if it did."""
        case, left = self.case, self.case.rules.left_pad_samples
        yield case.padded[left : left + len(case.samples)], []
        if case.original and (rate := case.original[1]) != SAMPLE_RATE:
            audio = torch.from_numpy(case.original[0].mean(1)).to(case.padded)
            patch = p.around(lambda _, run, __: run(front_end.padded(case, audio, left)))
            yield audio, [Form(front_end.RATE_IGNORED, patch, rate)]

    def _natural_lengths(self, count: int, offset: int, seam: Seam | None) -> set[int]:
        """In frames, for a port whose padding on the right is as it should be."""
        case, delay = self.case, seam.delay if seam else 0
        starts = {case.rules.left_pad_samples, offset, offset + delay}
        silences = {start: case.rules.right_pad_samples(start + count, case.delay) for start in starts}
        ends = {start + count + silence for start in (offset, offset + delay) for silence in silences.values()}
        if abs(offset - case.rules.left_pad_samples) < TOKEN_SAMPLES:
            ends.add(case.rules.left_pad_samples + count + silences[case.rules.left_pad_samples])
        return {end // HOP for end in ends}

    def _frames(self, natural: set[int]) -> int:
        """With those that a right port need not dump."""
        frames, case = len(self.found), self.case
        if frames in natural:
            return frames
        if not self.region.has_wrong_length:
            return len(case.padded) // HOP
        has_every_token = len(case.prompt) + len(self._tokens) > frames // TOKEN_MEL_FRAMES
        with_the_last = frames + TOKEN_MEL_FRAMES
        is_last_unrun = case.rules.token_for_each_audio_row and has_every_token and with_the_last in natural
        return with_the_last if is_last_unrun else frames

    def _placed(self, audio: Tensor, heard: list[Form], placement: Placement) -> Iterator[list[Form]]:
        """A later form is given the samples before an earlier one is."""
        case, right = self.case, self.case.rules.left_pad_samples
        offset, seam = placement.offset, placement.seam
        forms = [*([seam.form] if seam else []), *[_at_offset(case, offset, len(audio))] * (offset != right), *heard]
        natural, audio_end = self._natural_lengths(len(audio), offset, seam), offset + len(audio)
        frames = self._frames(natural)
        if frames not in natural:  # the port may have counted its silence from either end
            ends = dict.fromkeys([audio_end, audio_end + (seam.delay if seam else 0)])
            endings = [form for end in ends for form in resizing.ending_forms(case, frames, end)]
            yield from ([ending, *forms] for ending in sorted(endings, key=lambda form: form.value is not None))
            return
        kept = len(self.found) if self.region.has_wrong_length else frames
        for is_reflected in (False, True):
            yield [_ended(forms[0], resizing.Ending(kept, audio_end, is_reflected)), *forms[1:]]

    def options(self) -> Iterator[list[Form]]:
        """None unless the port's samples clearly lie elsewhere. They differ only in how the mel ends."""
        right, sources = self.case.rules.left_pad_samples, list(self._sources())
        alignments = [Alignment(self.case, self.found, audio) for audio, _ in sources]
        placements = [alignment.fit(right) for alignment in alignments]
        best = min(range(len(sources)), key=lambda n: placements[n].error)
        (audio, heard), placement = sources[best], placements[best]
        lost = max(-placement.offset, abs(placement.seam.delay) if placement.seam else 0)
        is_in_view = 2 * lost < len(audio) and placement.offset < len(self.found) * HOP  # silence fits any empty mel
        if is_in_view and placement.error < _FAR_CLOSER * alignments[0].at(right).error:
            yield from self._placed(audio, heard, placement)


def _closest(search: Search, start: Hypothesis, options: Iterable[Sequence[Form]]) -> Fit:
    """The first of several that give one tensor."""
    fits = search.residuals.fits(start, [start.with_forms(*forms) for forms in options])
    least = min((one.residual for one in fits), default=math.inf)
    return next((one for one in fits if one.residual <= least + search.residuals.floor), Fit(start, math.inf))


def reframed(search: Search, start: Hypothesis, fit: Fit) -> Fit:
    """`start` with the front end that the port shows, or else `fit`, which may explain a length in another way."""
    replayer, region = search.replayer, search.region
    segment, is_long = replayer.segment(region), len(replayer.case.samples) > CHUNK_SAMPLES
    if region.gate.name != MEL:
        shows_the_stem = segment.hosts & {STEM, WHISPER_STEM} and len(segment.blocks) <= 1
        padded = _closest(search, start, front_end.convolution_paddings(replayer.case) if shows_the_stem else ())
        return padded if padded.residual < _FAR_CLOSER * fit.residual else fit
    apart = _closest(search, start, [[front_end.WINDOWS_APART_FORM]] * (is_long and region.has_wrong_length))
    if apart.residual < fit.residual:
        return apart
    # A wrong floor can outweigh a shift, so the alignment's word counts unless `fit` leaves far less.
    placed = _closest(search, start, _Framing(replayer, region).options())
    return placed if _FAR_CLOSER * placed.residual < fit.residual + search.residuals.floor else fit
