"""What a clip's comparisons cover. A long clip shows nothing of rows that were not dumped."""

from collections.abc import Collection

from voxgate.model.gates import PROMPT, TEXT, TOKENS, Axis, Side
from voxgate.parity.measure.blame import all_steps
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.replay import Region
from voxgate.parity.result import Reach


def _through(measured: Measured, region: Region, side: Side) -> float:
    """The last audio token or position that the region depends on through this side's blocks."""
    case, gate = measured.replayer.case, measured.gates[region.gate.name]
    if not gate.rows or all(block.side is not side for block in measured.replayer.segment(region).blocks):
        return 0
    if side is not region.gate.side and not case.rules.token_for_each_audio_row:
        return case.audio_tokens  # all of it is in the prompt
    return region.since + gate.rows / region.gate.rows_per_token if region.gate.is_activation else region.until


def reach(measured: Measured) -> Reach:
    def furthest(regions: list[Region], side: Side) -> float:
        return max((_through(measured, region, side) for region in regions), default=0)

    regions, prompt = measured.regions, len(measured.replayer.case.prompt)
    decoder_rows = furthest([region for region in regions if region.gate.axis is Axis.POSITION], Side.DECODER)
    return Reach(furthest(regions, Side.ENCODER), furthest(regions, Side.DECODER), 0 < decoder_rows <= prompt)


def taken_as_given(measured: Measured, judged: Collection[str]) -> tuple[str, ...]:
    """The port's gates from which others were recomputed, and which were not judged themselves."""
    replayer = measured.replayer
    regions = measured.regions + [all_steps(measured)] * (TOKENS in judged or TEXT in judged)
    inputs = {name for region in regions for name in replayer.port_inputs(region)}
    if replayer.case.prompt != replayer.trace.case.prompt and PROMPT in replayer.reader.dump:
        inputs.add(PROMPT)
    return tuple(name for name in replayer.graph.names if name in inputs and name not in judged)
