"""The faults on the way from a recording to 16 kHz mono. Only a file that the port resamples by itself shows them."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from voxgate.model.gates import MEL
from voxgate.parity.reference import Case
from voxgate.parity.replay import KnownFault
from voxgate.parity.replay import patches as p
from voxgate.parity.replay import resampling as r


def _fault(id: str, remedy: str, *ways: Callable[[Case], Tensor]) -> KnownFault:
    patches = (p.around(lambda case, run, _, way=way: run(way(case))) for way in ways)
    return KnownFault(id, remedy, MEL, tuple(patches), needs="another rate or stereo, as in the probe of --thorough")


_FILTER = "Resample with a low-pass filter, such as soxr's: sound above 8 kHz folds down onto the speech."
_ALIGNMENTS = (r.aligned_at_the_start, r.aligned_at_centres, r.aligned_at_both_ends)
# fmt: off
RESAMPLER = [
    _fault("resampler-linear", _FILTER, *(partial(r.interpolated, places=places) for places in _ALIGNMENTS)),
    _fault("resampler-nearest", _FILTER, *(partial(r.interpolated, snap=snap) for snap in (np.floor, np.round))),
    _fault("channels-not-averaged", "Take the mean of the channels, not one of them.",
           *(partial(r.unmixed, mix=mix) for mix in (lambda x: x[:, 0], lambda x: x[:, -1]))),
    _fault("channels-summed", "Take the mean of the channels, not their sum.",
           partial(r.unmixed, mix=lambda x: x.sum(1))),
]
# fmt: on
RESAMPLER_FORMS = [form for fault in RESAMPLER for form in fault.forms]
