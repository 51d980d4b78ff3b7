"""Whether a gate fails only because the port rounds more coarsely than was declared."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from voxgate.model.gates import Side
from voxgate.parity.arithmetic import Arithmetic, Rounding
from voxgate.parity.faults.evidence import NOISE_SAMPLES
from voxgate.parity.judging.assumptions import Assumptions
from voxgate.parity.judging.distances import row_sizes
from voxgate.parity.judging.imitation import HALVES
from voxgate.parity.judging.scene import Scene, Subject

_SIGNIFICANT = 6  # times the spread by chance


def _options(scene: Scene, subject: Subject, declared: Arithmetic) -> Iterator[Arithmetic]:
    segment = scene.segment(subject)
    sides = [side for side in reversed(Side) if any(stage.side is side for stage in segment.stages)]
    for changed in [[side] for side in sides] + [sides] * (len(sides) > 1):
        for rounding in list(Rounding)[1:]:
            option = declared
            for side in changed:
                option = option.on(side, rounding)
            # An exact replay of ARM's sums is too slow for many blocks.
            on_arm = any(Rounding.GGML_ARM in (option[side], declared[side]) for side in sides)
            if option != declared and not (on_arm and len(segment.blocks) > 1):
                yield option


def _likeness(scene: Scene, subject: Subject, declared: Assumptions, coarser: Assumptions) -> float:
    """How far the port's error is the very error of that rounding; 0 if no further than by chance.

    Any small fault fits under a wider limit. But only a port that rounds so will round the same values the same way.
    """
    variations = [declared.exact, declared.imitated(None), *map(coarser.imitated, [None, *range(NOISE_SAMPLES)])]
    clean, as_declared, *rounded = scene.replay(subject, variations)
    found, sizes = scene.found(subject), row_sizes(clean)[:, None]
    left = ((found - as_declared) / sizes).flatten()
    cosines = [torch.cosine_similarity(left, ((rows - clean) / sizes).flatten(), 0, 1e-30) for rows in rounded]
    likeness, by_chance = float(cosines[0]), float(torch.stack(cosines[1:]).square().mean().sqrt())
    half = HALVES.get(coarser.arithmetic[subject.gate.side])
    if half and half is not HALVES.get(declared.arithmetic[subject.gate.side]) and torch.equal(half(found), found):
        return 1 + likeness  # the dump itself is in 16 bits
    return likeness if likeness > _SIGNIFICANT * by_chance else 0


def coarser_rounding(scene: Scene, subject: Subject, declared: Assumptions) -> Assumptions | None:
    """The assumptions with the arithmetic that the port shows, if the subject holds under it."""
    options = (replace(declared, arithmetic=option) for option in _options(scene, subject, declared.arithmetic))
    holding = [option for option in options if scene.compare(subject, option).holds]
    likeness = {option: _likeness(scene, subject, declared, option) for option in holding}
    best = max(holding, key=likeness.__getitem__, default=None)
    return best if best and likeness[best] else None
