"""What a check's probes did not exercise, so that a pass says nothing of it."""

from collections.abc import Collection, Iterator, Sequence

from voxgate.engines.engine import Knob
from voxgate.model.gates import HIDDEN, Graph, Side
from voxgate.model.hparams import CHUNK_SAMPLES, FRAMES_PER_TOKEN, TOKEN_SAMPLES, Hyperparameters
from voxgate.parity.family_rules import rules_for
from voxgate.parity.result import ClipResult

_NEEDS = {Knob.DELAY: "{delay_ms}", Knob.FEED: "{feed_samples}", Knob.RATE: "a dump of enc.mel.in"}


def _by_length(hp: Hyperparameters, clips: Sequence[ClipResult]) -> Iterator[str]:
    encoder, decoder = hp.encoder.window, hp.decoder.window
    longest = max((clip.audio_tokens for clip in clips), default=0)
    attended = {gate.name for gate in Graph(hp) if gate.stack and gate.side is Side.DECODER} | {HIDDEN}
    decoded = max((result.rows for clip in clips for result in clip.gates if result.name in attended), default=0)
    if rules_for(hp).pads_to_chunks and longest * TOKEN_SAMPLES == CHUNK_SAMPLES:
        yield "no clip is over 30 s, so chunking was never used."
    if encoder and longest * FRAMES_PER_TOKEN <= encoder:
        yield f"no clip crosses the encoder's window of {encoder} frames."
    if decoder and decoded <= decoder:
        yield f"no compared tensor crosses the decoder's window of {decoder} positions."


def not_exercised(hp: Hyperparameters, clips: Sequence[ClipResult], varied: Collection[Knob]) -> list[str]:
    gaps = list(_by_length(hp, clips))
    left = [knob for knob in Knob if knob.applies_to(hp) and knob not in varied]
    if varied:
        gaps += [f"{knob}, for which --thorough needs --run with {_NEEDS[knob]}." for knob in left]
    else:
        gaps.append(f"{', '.join(left)}. --thorough adds those, with --run.")
    return [f"Not exercised: {gap}" for gap in gaps]
