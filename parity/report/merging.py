"""One list of faults from those of the file and of each clip."""

import re
from collections.abc import Iterable, Sequence

from voxgate.files.findings import Finding
from voxgate.parity.result import Blame, Fault


def _series(finding: Finding) -> str:
    """What is the same for a mistake that the converter made in every block."""
    return re.sub(r"(blocks|blk)\.\d+\.", "blocks.", finding.message)


def _says_no_more(fault: Fault, kept: Fault) -> bool:
    if fault.suspects:
        return fault.has_the_details_of(kept) and bool(kept.suspects) and set(kept.suspects) <= set(fault.suspects)
    return not kept.suspects and fault.gate == kept.gate and (fault.audio != kept.audio or fault == kept)


def merged(faults: Iterable[Fault], order: Sequence[str], findings: Sequence[Finding] = ()) -> tuple[Fault, ...]:
    """Each fault once, in execution order, from the clip that names it best and shows it first."""
    kept: list[Fault] = []
    for fault in sorted(faults, key=lambda fault: (len(fault.suspects), order.index(fault.gate))):
        if not any(_says_no_more(fault, other) for other in kept):
            kept.append(fault)
    shown = {_series(finding) for fault in kept for finding in fault.findings}
    for finding in findings:
        if _series(finding) not in shown:
            shown.add(_series(finding))
            message, weights = f"In the file, {finding.message}.", (finding.weight,) if finding.weight else ()
            kept.append(Fault(finding.gate, message, weights=weights, blame=Blame.FILE, findings=(finding,)))
    return tuple(sorted(kept, key=lambda fault: (order.index(fault.gate), not fault.suspects)))
