"""What every view says: the verdict in sentences, and the table of gates."""

from collections import defaultdict
from collections.abc import Iterator

from voxgate.errors import some
from voxgate.parity.result import (
    Blame,
    Distance,
    Fault,
    GateResult,
    LogitAgreement,
    Report,
    Screened,
    Status,
    Verdict,
)

DIFFERS = "differs"
_FINDINGS_SHOWN = 8


def title(report: Report) -> str:
    file = f" running {report.file}" if report.file else ""
    return f"{report.source}: {report.candidate}{file}, {report.arithmetic} arithmetic"


def _place(fault: Fault) -> str:
    row = f", from row {fault.first_row}" if fault.first_row else ""
    return fault.gate + row + (f", on {fault.audio}" if fault.audio else "")


def _having(report: Report, status: Status) -> list[GateResult]:
    return [result for result in report.gates if result.status is status]


def headline(report: Report) -> str:
    if report.verdict is Verdict.ERROR:
        return "ERROR: the check could not run"
    if report.verdict is Verdict.INCONCLUSIVE:
        undecided = some(result.name for result in _having(report, Status.UNDECIDED))
        return f"INCONCLUSIVE: no fault was found, but the dump does not decide {undecided}"
    if report.passed:
        count = len(_having(report, Status.PASS))
        return f"PASS: {count} gate{'s hold' if count > 1 else ' holds'} on {some(clip.audio for clip in report.clips)}"
    if not report.faults:
        return "FAIL: this check proves nothing"
    others = len(report.faults) - 1
    return f"FAIL at {_place(report.faults[0])}" + (f", and {others} more fault{'s' * (others > 1)}" if others else "")


def _in_full(fault: Fault) -> str:
    """Its ids, its value and its tensors. The value is that of the first id."""
    first, *others = fault.suspects
    if fault.value is not None:
        first += f" ({fault.value!r})" if isinstance(fault.value, str) else f" ({fault.value:g})"
    tensors = f", in {' or '.join(fault.weights)}" if fault.weights else ""
    return " or ".join([first, *others]) + tensors


def cause_of(fault: Fault) -> str:
    """The sentences on a fault's cause and its remedy, if there is anything to say."""
    if len(fault.suspects) > 1:
        return f"Cause: {_in_full(fault)}, which this audio cannot tell apart. {fault.remedy}"
    if fault.cause:
        return f"Cause: {_in_full(fault)}. {fault.remedy}"
    return f"Cause: the {fault.blame}." if fault.blame in (Blame.FILE, Blame.DUMP) else ""


def describe(fault: Fault) -> str:
    return f"{fault.message} {cause_of(fault)}".strip()


def numbered_faults(report: Report) -> Iterator[str]:
    measured = {result.name for result in report.gates if result.error}
    for number, fault in enumerate(report.faults, 1):
        unexplained = " Cause: unexplained." if fault.gate in measured and not cause_of(fault) else ""
        yield f"{number}. {_place(fault)}: {describe(fault)}{unexplained}"


def _of_the_file(report: Report) -> Iterator[str]:
    alone = all(fault.blame is Blame.FILE for fault in report.faults)
    exonerated = f", not {report.candidate}" if alone else " as well"
    yield f"The file is at fault{exonerated}: {report.file} differs from the checkpoint. Convert it again."
    yield from (f"In the file, {finding.message}." for finding in report.findings[:_FINDINGS_SHOWN])
    if len(report.findings) > _FINDINGS_SHOWN:
        yield f"`voxgate verify --source` lists all {len(report.findings)} of the file's faults."


def _changed_tokens(report: Report) -> Iterator[str]:
    if changed := [(clip.audio, token) for clip in report.clips for token in clip.changed_tokens]:
        (audio, first), steps = changed[0], sum(clip.steps for clip in report.clips)
        yield (
            f"The file's types change {len(changed)} of {steps} tokens: on {audio}, token {first.step} is "
            f"{first.from_file!r} where the checkpoint gives {first.from_checkpoint!r}. That is no fault of the port, "
            "and is not judged here. `voxgate compare` shows what it does to the words."
        )


def _open_questions(report: Report) -> Iterator[str]:
    gates_with: defaultdict[str, list[str]] = defaultdict(list)
    for result in _having(report, Status.UNDECIDED):
        gates_with[result.message].append(result.name)
    for message, names in gates_with.items():
        yield f"{some(names)} {'are' if len(names) > 1 else 'is'} undecided. {message}"


def explanation(report: Report) -> Iterator[str]:
    """Why it did not pass, and what to do; or how much a pass is worth."""
    if report.error:
        yield report.error
    if report.findings:
        yield from _of_the_file(report)
    yield from report.problems
    yield from numbered_faults(report)
    yield from _open_questions(report)
    if report.passed:
        limits = [
            (result.limit, result.name, clip.audio) for clip in report.clips for result in clip.gates if result.limit
        ]
        limit = " The widest limit is {:.1e}, at {}, on {}.".format(*max(limits)) if limits else ""
        yield f"Judged as {report.arithmetic} arithmetic ({report.arithmetic_origin}).{limit}"
    yield from _changed_tokens(report)


def accepted(report: Report) -> Iterator[str]:
    for entry in report.accepted:
        if entry.blame:
            yield f"Allowed at {entry.gate}: {_in_full(entry)}."
        else:
            yield f"Accepted at {entry.gate}: {entry.message}"


def _not_compared(report: Report) -> Iterator[str]:
    clips_without: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for clip in report.clips:
        clips_without[tuple(gate.name for gate in clip.gates if gate.status is Status.ABSENT)].append(clip.audio)
    for absent, clips in clips_without.items():
        where = f" on {some(clips)}" if len(clips_without) > 1 else ""
        if absent:
            yield f"Not compared{where}, since the port did not dump them: {some(absent, 6)}."


def remarks(report: Report) -> Iterator[str]:
    """What the verdict does not cover, and what the file's types cost."""
    yield from accepted(report)
    yield from _not_compared(report)
    if given := dict.fromkeys(name for clip in report.clips for name in clip.taken_as_given):
        yield f"Not selected, and so taken as right where other gates were recomputed from them: {some(given, 6)}."
    if screened := report.screened:
        open_questions = [fault for fault, verdict in screened.items() if verdict is Screened.CANNOT_TELL]
        ruled_out = sum(verdict is Screened.ABSENT for verdict in screened.values())
        unsure = (
            f" Cannot tell at this precision, from these gates: {', '.join(open_questions)}." if open_questions else ""
        )
        yield f"Screening ruled out {ruled_out} known faults.{unsure}"
    if costs := [result.quantised_logits for clip in report.clips for result in clip.gates if result.quantised_logits]:
        divergence = sum(cost.kl_divergence for cost in costs) / len(costs)
        yield (
            f"The file's types, which are not judged, cost a mean KL divergence of {divergence:.1e} over "
            f"{len(costs)} steps. Its worst tensor is off by {report.conversion_error:.1e}."
        )
    yield from report.notes
    if report.clips and all(clip.reference_reused for clip in report.clips):
        yield "The reference was reused from the cache."


def _figure(value: Distance | float | None) -> str:
    value = value.rel_l2 if isinstance(value, Distance) else value
    return "" if value is None else f"{value:.1e}" if value else "0"


def _agreement(whose: str, logits: LogitAgreement | None) -> dict[str, str]:
    divergence, top = (_figure(logits.kl_divergence), "same" if logits.same_top1 else DIFFERS) if logits else ("", "")
    return {f"{whose} KL": divergence, f"{whose} top-1": top}


def _cells(result: GateResult, numbers: list[str]) -> dict[str, str]:
    return {
        "gate": result.name,
        "status": f"FAIL ({', '.join(numbers)})" if numbers and result.wrong else result.status.value,
        "error": _figure(result.error),
        "limit": _figure(result.limit),
        "worst row": _figure(result.error and result.error.worst_row),
        "row limit": _figure(result.row_limit),
        "accumulated": _figure(result.accumulated),
        **_agreement("port", result.logits),
        "quantisation": _figure(result.quantisation),
        **_agreement("file", result.quantised_logits),
    }


def table(report: Report) -> tuple[list[str], list[tuple[GateResult, list[str]]]]:
    """The headings, and a row for each compared gate in execution order. Empty columns are left out."""
    numbers: defaultdict[str, list[str]] = defaultdict(list)
    for number, fault in enumerate(report.faults, 1):
        numbers[fault.gate].append(str(number))
    rows = [(r, _cells(r, numbers[r.name])) for r in report.gates if r.status is not Status.ABSENT]
    headings = [heading for heading in (rows[0][1] if rows else ()) if any(cells[heading] for _, cells in rows)]
    return headings, [(result, [cells[heading] for heading in headings]) for result, cells in rows]
