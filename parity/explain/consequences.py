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
    case, graph, found = measured.replayer.case, measured.replayer.graph, {}
    if not case.rules.token_for_each_audio_row:
        return {}
    too_long: list[str] = []
    for region in (region for region in measured.regions if region.gate.is_activation):
        gate, right = gates[region.gate.name], case.audio_tokens * region.gate.rows_per_token
        causes = [name for name in too_long if name in graph.ancestors(gate.name)]
        if region.has_wrong_length and region.count > right and not all(map(is_allowed, gate.faults)):
            too_long.append(gate.name)
        elif causes and gate.faults and (gate.first_row or 0) >= right:
            shown = ", ".join(fault.cause or "a fault" for fault in gate.faults)
            note = f"In rows that only the too long {causes[0]} gives, {gate.name} shows {shown}. Try a longer clip."
            found[gate.name] = replace(gate.following(causes), note=note)
    return found
