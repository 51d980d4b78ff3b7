"""The faults in how much of the audio a port has. Most change a gate's length, and are tried only where it is wrong."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.family import REALTIME
from voxgate.model.gates import ENCODED, MEL, PROJECTED, STEM
from voxgate.model.hparams import (
    CHUNK_FRAMES,
    CHUNK_SAMPLES,
    FRAMES_PER_TOKEN,
    HOP,
    LEFT_PAD_TOKENS,
    RIGHT_PAD_TOKENS,
    TOKEN_SAMPLES,
)
from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay import Form, KnownFault, Patch
from voxgate.parity.replay import patches as p

Run = Callable[[Tensor], Tensor]
_LEFT = LEFT_PAD_TOKENS * TOKEN_SAMPLES
_WINDOW_FRAMES = 2  # a streaming port may hold back the frames whose windows reach past its last sample


@dataclass(frozen=True)
class Ending:
    """How many frames a port makes of audio that ends at some sample, and what their last windows hold."""

    frames: int
    audio_end: int
    is_reflected: bool  # if not, they hold silence

    def __call__(self, run: Run, samples: Tensor) -> Tensor:
        reflected_at = max(self.frames * HOP, self.audio_end)
        count = reflected_at if self.is_reflected else max(len(samples), (self.frames + _WINDOW_FRAMES) * HOP)
        return run(F.pad(samples, (0, count - len(samples))))[: self.frames]

    @property
    def patch(self) -> p.MakePatch:
        return p.around(lambda _, run, samples: self(run, samples))


def _later_samples_silent(case: Case, run: Run, samples: Tensor) -> Tensor:
    first_chunk = CHUNK_SAMPLES // HOP
    silenced = run(F.pad(samples[:CHUNK_SAMPLES], (0, len(samples) - CHUNK_SAMPLES)))
    return torch.cat([run(samples)[:first_chunk], silenced[-1].expand_as(silenced[first_chunk:])])


def _later_frames_zero(case: Case, run: Run, samples: Tensor) -> Tensor:
    mel = run(samples).clone()
    mel[CHUNK_SAMPLES // HOP :] = 0
    return mel


def _pooled(frames: Tensor) -> Tensor:
    return F.avg_pool1d(frames.T, 2).T


def _pooled_by_chunk(case: Case, stage: Stage) -> Patch:
    """Each chunk is then projected alone, so the frames that do not fill its last token are lost."""

    def whole_tokens(frames: Tensor) -> Tensor:
        chunks = frames.split(CHUNK_FRAMES // 2)
        return torch.cat([chunk[: len(chunk) - len(chunk) % FRAMES_PER_TOKEN] for chunk in chunks])

    change = _pooled if stage.gate == ENCODED else whole_tokens
    return p.around(lambda _, run, frames: run(change(frames)))(case, stage)


def _first_convolution_strided(left_pad: int) -> p.MakePatch:
    def convolve(original: Callable[..., Tensor], x: Tensor, *args: object) -> Tensor:
        weight, bias, stride, *rest = args
        return original(x[..., 2 - left_pad :] if stride == (1,) else x, weight, bias, (2,), *rest)

    return p.call(F.conv1d, convolve)


# fmt: off
LAST_FRAME = KnownFault("mel-last-frame-kept", "Drop the last STFT frame.", MEL)
LEFT_MISSING = KnownFault("padding-left-missing", "Put 32 tokens of silence before the audio.", MEL,
                          (p.around(lambda _, run, samples: run(samples[_LEFT:])),
                           p.around(lambda _, run, samples: run(samples)[_LEFT // HOP :])), REALTIME)
LEFT_MISCOUNTED = KnownFault("padding-left-miscounted", "The audio follows that many tokens of silence. Put 32 before "
                             "it in Realtime, and none in 2507.", MEL)
RIGHT_MISSING = KnownFault("padding-right-missing", "Fill the last 30 s with silence in 2507. In Realtime, fill the "
                           "last token, then add delay + 11 tokens.", MEL)
TO_A_CHUNK = KnownFault("padding-right-to-30-s", "Realtime has no chunks of 30 s: add only delay + 11 tokens of "
                        "silence.", MEL)
UNFILLED = KnownFault("padding-last-token-unfilled",
                      "Fill the audio's last token with silence, before the delay + 11 tokens of it.", MEL,
                      needs="audio that ends inside a token")
MISCOUNTED = KnownFault("padding-right-miscounted",
                        "Add delay + 11 tokens of silence: a constant number fits one delay only.", MEL,
                        needs="another delay than the default")
CHUNK_SURPLUS = KnownFault("padding-chunk-surplus",
                           "Pad only to the next multiple of 30 s: add no chunk of silence.", MEL,
                           needs="a clip of exactly 30 s, in some ports. Use --thorough to test that")
CHUNK_MISSING = KnownFault("padding-chunk-missing", "Fill the last chunk with silence; do not drop it.", MEL,
                           needs="a clip of over 30 s")
CHUNK_SILENT = KnownFault("chunk-silent", "Give the encoder every chunk's own audio: it hears only the first.", MEL,
                          (p.around(_later_samples_silent), p.around(_later_frames_zero)),
                          needs="a clip of over 30 s")
STRIDED = KnownFault("stem-both-stride-2", "Only the second convolution has stride 2.", STEM,
                     (_first_convolution_strided(2), _first_convolution_strided(1)))
POOLED = KnownFault("proj-pooled", "Stack four frames into a token; do not pool them as well.",
                    f"{ENCODED} {PROJECTED}")
# fmt: on
POOLED_FORMS = [
    Form(POOLED, _pooled_by_chunk, only=frozenset([ENCODED, PROJECTED])),
    *(Form(POOLED, p.around(lambda _, run, x: run(_pooled(x))), only=frozenset([at])) for at in (ENCODED, PROJECTED)),
]
RESIZING = [
    LAST_FRAME,
    LEFT_MISSING,
    LEFT_MISCOUNTED,
    RIGHT_MISSING,
    TO_A_CHUNK,
    UNFILLED,
    MISCOUNTED,
    CHUNK_SURPLUS,
    CHUNK_MISSING,
    CHUNK_SILENT,
    STRIDED,
    POOLED,
]


def _of_the_end(case: Case, frames: int, audio_end: int) -> tuple[KnownFault, float | None] | None:
    """The slip that leaves the mel so many frames, and for a miscount the tokens of silence."""
    right = (audio_end + case.rules.right_pad_samples(audio_end, case.delay)) // HOP
    token, silence, fills_chunks = TOKEN_SAMPLES // HOP, frames - audio_end / HOP, frames * HOP % CHUNK_SAMPLES == 0
    if frames == right + 1:
        return LAST_FRAME, None
    if -_WINDOW_FRAMES - 1 < silence < token:
        return RIGHT_MISSING, None
    if case.rules.pads_to_chunks:
        return (CHUNK_SURPLUS, None) if frames > right and fills_chunks else None
    if -_WINDOW_FRAMES < silence - (case.delay + RIGHT_PAD_TOKENS) * token <= 1:
        return UNFILLED, None
    if silence <= 0:
        return None
    return (TO_A_CHUNK, None) if fills_chunks else (MISCOUNTED, silence // token)


def ending_forms(case: Case, frames: int, audio_end: int) -> Iterator[Form]:
    if found := _of_the_end(case, frames, audio_end):
        fault, value = found
        yield from (Form(fault, Ending(frames, audio_end, way).patch, value) for way in (False, True))


def cut_after(frames: int) -> Form:
    """For a port that dumped only the first chunks. It may never have heard the rest."""

    def cut(case: Case, run: Run, samples: Tensor) -> Tensor:
        return torch.cat([run(samples[: frames * HOP]), run(samples)[frames:]])

    return Form(CHUNK_MISSING, p.around(cut))


def resizing_forms(case: Case, frames: int) -> Iterator[Form]:
    """For a gate whose length stands for this many mel frames."""
    yield from ending_forms(case, frames, case.rules.left_pad_samples + len(case.samples))
    yield from (*LEFT_MISSING.forms, *STRIDED.forms)
    yield from POOLED_FORMS
