"""Wrong gates that a right front end would not have given, though they are wrong for their own input."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from voxgate.model.gates import MEL
from voxgate.parity.catalogue.front_end import WINDOWS_APART
from voxgate.parity.measure import Measured
from voxgate.parity.result import Evidence, Fault


def after_a_restart(gates: Mapping[str, Evidence]) -> dict[str, Evidence]:
    """A port that takes each window apart dumps several runs as one, so its other wrong gates show nothing more."""
    if not (MEL in gates and any(fault.cause == WINDOWS_APART.id for fault in gates[MEL].faults)):
        return {}
    return {name: gate.following([MEL]) for name, gate in gates.items() if name != MEL and gate.is_wrong}


def in_surplus_rows(
    measured: Measured, gates: Mapping[str, Evidence], is_allowed: Callable[[Fault], bool]
) -> dict[str, Evidence]:
    """Those that are wrong only past the length that this clip should have, while that length counts as a fault."""
    case, found = measured.replayer.case, {}
    regions = [
        region for region in measured.regions if region.gate.is_activation and case.rules.token_for_each_audio_row
    ]
    right = {region: case.audio_tokens * region.gate.rows_per_token for region in regions}
    too_long = [one.gate.name for one in regions if one.has_wrong_length and one.count > right[one]]
    too_long = [name for name in too_long if not all(map(is_allowed, gates[name].faults))]
    for region in (region for region in regions if too_long and not region.has_wrong_length):
        gate = gates[region.gate.name]
        causes = [name for name in too_long if name in measured.replayer.graph.ancestors(gate.name)]
        if causes and gate.faults and (gate.first_row or 0) >= right[region]:
            shown = ", ".join(fault.cause or "a fault" for fault in gate.faults)
            note = (
                f"In rows that only the too long {causes[0]} gives, the port shows {shown}. A longer clip tests that."
            )
            found[gate.name] = replace(gate.following(causes), note=note)
    return found
