"""Whether every block ran, for a port whose gates all hold.

A limit can be so wide that a skipped block would fit under it. Under such a limit, a block is cleared if it adds
clearly more than the limit allows, or if a replay without it does not fit the port. Any other block leaves its gate
open.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from voxgate.errors import some
from voxgate.parity import policy
from voxgate.parity.catalogue.structure import skipping
from voxgate.parity.explain import signatures
from voxgate.parity.explain.diagnosis import Hypotheses
from voxgate.parity.explain.naming import Cause, is_only_noise
from voxgate.parity.measure import Comparison, Limits, Measured, compare
from voxgate.parity.measure.isolating import influence
from voxgate.parity.reference import Stage
from voxgate.parity.replay import Hypothesis, Region, Replayer
from voxgate.parity.result import Evidence, Screened

OpenBlocks = dict[Stage, signatures.Estimate]  # with the estimate that each was skipped


def _could_hide(replayer: Replayer, region: Region, block: Stage, limits: Limits) -> bool:
    """Whether the limits are wide beside what the block adds. That is not known if another stack follows."""
    if limits.tensor <= policy.NARROW_LIMIT:
        return False
    last = replayer.segment(region).whole_blocks[-1]
    adds = influence(replayer.trace, block, last, region.since) if block.side is last.side is region.gate.side else 0
    return adds < policy.SAFE_INFLUENCE * limits.row


def _open_blocks(
    replayer: Replayer, region: Region, hypothesis: Hypothesis, limits: Limits, blocks: Sequence[Stage]
) -> OpenBlocks:
    """Those whose skipping is not ruled out: the port is within the limits of it, and its signature is open."""
    forms = {block: skipping(block) for block in blocks if _could_hide(replayer, region, block, limits)}
    if not forms:
        return {}
    replays = signatures.replays(replayer, region, hypothesis, list(forms.values()))
    samples, left_open = [signatures.GateSample(region.gate.name, replays)], {}
    at = Comparison.of(replayer, region, [replays.clean, *replays.imitations], replays.stride)
    for block, form in forms.items():
        as_skipped = at.beside(replays.faulty[form])
        if as_skipped.holds or as_skipped.may_be_chance:
            estimate = signatures.estimate(samples, {form: 1})
            ruled_out = estimate.verdict is Screened.ABSENT and estimate.share < policy.HALFWAY
            if not ruled_out and estimate.verdict is not Screened.NOT_EXERCISED:
                left_open[block] = estimate
    return left_open


def _doubted(
    replayer: Replayer, region: Region, hypothesis: Hypothesis, gate: Evidence, blocks: OpenBlocks
) -> Evidence:
    likeliest = max(blocks, key=lambda block: blocks[block].explained)
    form, error = skipping(likeliest), gate.error.rel_l2 if gate.error else 0
    is_present = blocks[likeliest].verdict is Screened.PRESENT
    if is_present and is_only_noise(compare(replayer, region, hypothesis.with_forms(form)), error):
        message = f"It is within its limits only because they are wide. Its error is that of skipping {likeliest.gate}."
        flagged = replace(gate, message=message)
        return replace(flagged, faults=(Cause(form, (form.fault,)).fault_at(flagged),), replayed=gate)
    message = f"Its limit of {gate.limit:.1e} is so wide that a skipped block would fit under it. "
    message += f"To decide it, dump {some((block.gate for block in blocks), 6)}."
    return replace(gate, message=message, open_question=True)


def doubts(measured: Measured, shown: Hypotheses, gates: Mapping[str, Evidence]) -> dict[str, Evidence]:
    """New evidence for each gate that leaves open whether some block ran."""
    replayer, settled, open_by_region = measured.replayer, set[str](), []
    for region in measured.regions:
        hypothesis, own = shown.by_gate[region.gate.name], [gates[gate.name] for gate in region.gates]
        limits = Limits(max(gate.limit or 0 for gate in own), max(gate.row_limit or 0 for gate in own))
        blocks = [block for block in replayer.segment(region).whole_blocks if block.gate not in settled]
        blocks = [block for block in blocks if skipping(block) not in hypothesis.forms]
        open_blocks = _open_blocks(replayer, region, hypothesis, limits, blocks)
        settled |= {block.gate for block in blocks if block not in open_blocks}
        open_by_region.append((region, hypothesis, open_blocks))
    found = {}
    for region, hypothesis, open_blocks in open_by_region:  # a later gate may have cleared a block
        if left := {block: estimate for block, estimate in open_blocks.items() if block.gate not in settled}:
            found[region.gate.name] = _doubted(replayer, region, hypothesis, gates[region.gate.name], left)
            settled |= {block.gate for block in left}
    return found
