"""Whether a port has one of the conventions that widen a limit.

Any small fault fits under a wider limit, so that proves nothing. But each of these conventions moves a gate in a
direction that can be replayed, and a fault has no reason to follow it.
"""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from voxgate.model.arithmetic import FLOAT32
from voxgate.model.gates import MEL, Side
from voxgate.model.hparams import FRAMES_PER_TOKEN
from voxgate.parity import policy
from voxgate.parity.explain.coarser import is_beyond_chance
from voxgate.parity.measure import row_sizes
from voxgate.parity.reference import Case, Stage
from voxgate.parity.replay import Hypothesis, Patch, Region, Replayer
from voxgate.parity.replay.ggml_imitation import SUMMED_ROWS, attention_summed_in_f16
from voxgate.parity.replay.imitation import first_summed_in_f16
from voxgate.parity.result import WIDENING, Convention


def possible(replayer: Replayer, region: Region, hypothesis: Hypothesis) -> list[Convention]:
    """Those that would widen the region's limits further."""
    segment, arithmetic = replayer.segment(region), hypothesis.arithmetic
    causal = [block for block in segment.blocks if block.stack and block.stack.rope_theta]
    sums_in_f16 = any(arithmetic[block.side].sums_attention_in_f16 for block in causal)
    rounds_blocks = replayer.has_decoder_gates and arithmetic.dec != FLOAT32
    applies = {
        Convention.DIRECT_DFT: MEL in segment.names,
        Convention.SHORT_BATCHES: sums_in_f16,
        Convention.ALL_BATCHES: sums_in_f16,
        Convention.SECOND_PASS: rounds_blocks and not region.gate.is_activation,
    }
    return [one for one in WIDENING if applies[one] and one not in hypothesis.conventions]


def _further_f16_sums(region: Region, without: Hypothesis, wider: Hypothesis, case: Case, stage: Stage) -> list[Patch]:
    """In the last of the region's rows that only the wider hypothesis sums in F16."""
    first, known = (first_summed_in_f16(case, one.conventions) for one in (wider, without))
    if first == known or not (stage.stack and stage.stack.rope_theta):
        return []
    per_token = FRAMES_PER_TOKEN if stage.side is Side.ENCODER else 1
    stop = per_token * int(min(region.until, math.inf if known is None else known, case.hp.decoder.positions))
    return [attention_summed_in_f16(None, slice(max(first or 0, stop - SUMMED_ROWS), stop), stage.stack.window)]


def _replays(replayer: Replayer, region: Region, without: Hypothesis, wider: Hypothesis) -> Iterator[Tensor]:
    """The region with no other rounding than the convention's own, which is done just as a port does it."""

    def variation(case: Case, stage: Stage) -> list[Patch]:
        return _further_f16_sums(region, without, wider, case, stage) + without.exact(case, stage)

    yield from replayer.under(wider, region).replay(region, [variation])
    if Convention.SECOND_PASS in wider.conventions - without.conventions:  # which may have run the encoder again too
        yield from replayer.with_only([MEL]).replay(region, [variation])


def _follows(replayer: Replayer, region: Region, without: Hypothesis, clean: Tensor, replay: Tensor) -> bool:
    """Whether the port's error is like that of the replay, in the rows that this moves.

    Logits from a second pass lack the rounding that the dumped blocks have, so there it is that rounding reversed.
    """
    error, moved = replayer.found(region) - clean, replay - clean
    weights = (moved.norm(dim=1) / row_sizes(clean).square())[:, None]

    def likeness(other: Tensor) -> Tensor:
        return torch.cosine_similarity((error * weights).flatten(), (other * weights).flatten(), 0, 1e-60)

    def of_other_draws() -> Tensor:
        variations = [without.exact, *without.imitations[: policy.NOISE_SAMPLES]]
        exact, *imitated = replayer.replay(region, variations)
        return torch.stack([likeness(rows - exact) for rows in imitated])

    return is_beyond_chance(float(likeness(moved)), of_other_draws)


def _lies_where_a_direct_dft_errs(replayer: Replayer, region: Region, wider: Hypothesis) -> bool:
    """Each port rounds its angles in another order. But all of them err in the quiet bins of loud frames.

    That shows only in the mel. Without one, the convention is granted.
    """
    if region.gate.name != MEL:
        return True
    clean, *imitated = replayer.replay(region, wider.variations)
    errors = [(rows - clean).abs().flatten() for rows in (replayer.found(region), *imitated)]
    pair = torch.stack([errors[0], torch.stack(errors[1:]).mean(0)])
    return float(torch.corrcoef(pair)[0, 1]) >= policy.LEAST_LIKENESS


def _is_proved(replayer: Replayer, region: Region, without: Hypothesis, convention: Convention) -> bool:
    wider = without.with_conventions(convention)
    (clean,) = replayer.under(without, region).replay(region, [without.exact])
    if clean.shape != replayer.found(region).shape:
        return False
    if convention is Convention.DIRECT_DFT:
        return _lies_where_a_direct_dft_errs(replayer, region, wider)
    replays = _replays(replayer, region, without, wider)
    return any(_follows(replayer.under(wider, region), region, without, clean, replay) for replay in replays)


def widened(
    replayer: Replayer, region: Region, hypothesis: Hypothesis, declared: Collection[Convention]
) -> Iterator[Hypothesis]:
    """With one more convention each time, of those that are declared or proved."""
    for convention in possible(replayer, region, hypothesis):
        if convention in declared or _is_proved(replayer, region, hypothesis, convention):
            hypothesis = hypothesis.with_conventions(convention)
            yield hypothesis
