"""What a check's probes did not exercise, so that a pass says nothing of it."""

from collections.abc import Collection, Iterator, Sequence

from voxgate.engines.engine import Knob
from voxgate.errors import some
from voxgate.model.hparams import CHUNK_SAMPLES, FRAMES_PER_TOKEN, TOKEN_SAMPLES, Hyperparameters
from voxgate.parity.family_rules import rules_for
from voxgate.parity.result import ClipResult

_NEEDS = {Knob.DELAY: "{delay_ms}", Knob.FEED: "{feed_samples}", Knob.RATE: "a dump of enc.mel.in"}


def _by_length(hp: Hyperparameters, clips: Sequence[ClipResult]) -> Iterator[str]:
    encoder, decoder = hp.encoder.window, hp.decoder.window
    longest = max((clip.audio_tokens for clip in clips), default=0)
    encoded = max((clip.reach.encoder for clip in clips), default=0)
    decoded = max((clip.reach.decoder for clip in clips), default=0)

    def too_short(tokens: float) -> str:
        return "no clip" if longest <= tokens else "no compared tensor"

    if rules_for(hp).pads_to_chunks and encoded <= (chunk := CHUNK_SAMPLES // TOKEN_SAMPLES):
        yield f"{too_short(chunk)} goes past 30 s, so chunking was not tested."
    if encoder and encoded <= (window := encoder / FRAMES_PER_TOKEN):
        yield f"{too_short(window)} crosses the encoder's window of {encoder} frames."
    if decoder and decoded <= decoder:
        yield f"no compared tensor crosses the decoder's window of {decoder} positions."


def _of_the_steps(clips: Sequence[ClipResult]) -> Iterator[str]:
    if names := [clip.audio for clip in clips if clip.reach.prompt_rows_only]:
        yield (
            f"the decoder's blocks at any decoding step, on {some(names)}. The port dumped only the prompt's rows, "
            "so only its later logits and its tokens show whether its KV cache is right."
        )


def not_exercised(hp: Hyperparameters, clips: Sequence[ClipResult], varied: Collection[Knob]) -> list[str]:
    gaps = [*_by_length(hp, clips), *_of_the_steps(clips)]
    left = [knob for knob in Knob if knob.applies_to(hp) and knob not in varied]
    if varied:
        gaps += [f"{knob}, for which --thorough needs --run with {_NEEDS[knob]}." for knob in left]
    else:
        gaps.append(f"{', '.join(left)}. --thorough adds those, with --run.")
    return [f"Not exercised: {gap}" for gap in gaps]
