"""Read a mel's floor off the port: one level for the whole clip, or one for each feed."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.arithmetic import Format
from voxgate.model.hparams import CHUNK_SAMPLES, HOP, TOKEN_MEL_FRAMES
from voxgate.parity.catalogue.front_end import floored_at, floored_by_feed
from voxgate.parity.catalogue.numbers import floor_depth
from voxgate.parity.reference import Case
from voxgate.parity.replay import Form

_DEPTH, _SILENCE = 8, -10  # in log10 of the energy
_LONGEST_FEED = CHUNK_SAMPLES // HOP


def _of_the_clip(case: Case, levels: Tensor, slack: float) -> list[Form]:
    """One clip cannot tell a fixed level from a depth under its maximum. The rounder number wins, or else the depth."""
    floor, fixed_maximum = float(levels.min()), case.hp.mel_max
    span = float(levels.max()) - floor
    if span < 1 or abs(span - _DEPTH) < slack:  # an empty mel, or one that is floored by its own maximum
        return []
    depth = span if fixed_maximum is None else fixed_maximum - floor
    readings = [(depth, floor_depth().at), *[(floor, floored_at)] * (fixed_maximum is None)]
    for step in (0.5, 0.05):
        rounded = ((round(step * round(value / step), 2), value, form_for) for value, form_for in readings)
        if forms := [form_for(plain) for plain, value, form_for in rounded if abs(plain - value) <= slack]:
            return forms
    return [floor_depth().at(round(depth, 4))]


def _by_feed(case: Case, levels: Tensor, slack: float) -> list[Form]:
    """A frame shows its floor if several of its bins lie at its lowest level."""
    lowest, peaks = levels[: 2 * _LONGEST_FEED].aminmax(dim=1)
    is_floored = (levels[: len(lowest)] == lowest[:, None]).sum(1) > 2
    if not is_floored.any() or lowest[is_floored].max() - lowest[is_floored].min() <= slack:
        return []

    def misfit(feeds: tuple[int, int]) -> float:
        first, size = feeds
        later = F.pad(peaks[first:], (0, (first - len(peaks)) % size), value=_SILENCE).view(-1, size).amax(1)
        maxima = torch.cat([peaks[:first].max().expand(first), later.repeat_interleave(size)])[: len(peaks)]
        floors = (maxima - _DEPTH).clamp(min=_SILENCE)
        gaps = torch.where(is_floored, (floors - lowest).abs(), floors - lowest)
        return float((gaps > slack).sum())

    sizes = sorted(range(1, min(len(peaks), _LONGEST_FEED + 1)), key=lambda size: size % TOKEN_MEL_FRAMES > 0)
    prompt = len(case.prompt) * TOKEN_MEL_FRAMES  # a stream's first feed may be the prompt's audio
    after_a_prompt = [(prompt, size) for size in sizes if case.rules.can_stream and size < prompt < len(peaks)]
    return [floored_by_feed(*min([*zip(sizes, sizes, strict=True), *after_a_prompt], key=misfit))]


def floor_forms(case: Case, mel: Tensor, stored_in: Format) -> Iterator[Form]:
    levels, slack = 4 * mel - 4, 1e-4 + 8 * 2.0**-stored_in.bits
    yield from _of_the_clip(case, levels, slack)
    yield from _by_feed(case, levels, slack)
