"""What every view says: the verdict in sentences, and the table of gates."""

from collections.abc import Iterator

from voxgate.errors import some
from voxgate.parity.report.result import Error, GateResult, Report, Screened, Status

_FINDINGS_SHOWN = 8


def title(report: Report) -> str:
    file = f" running {report.file}" if report.file else ""
    return f"{report.source}: {report.candidate}{file}, {report.arithmetic} arithmetic"


def headline(report: Report) -> str:
    if not (failure := report.failure):
        count = sum(result.status is Status.PASS for result in report.gates)
        return f"PASS: {count} gate{'s hold' if count > 1 else ' holds'} on {some(clip.audio for clip in report.clips)}"
    if failure.gate is None:
        return "FAIL: this check proves nothing"
    row = failure.result.first_row if failure.result and failure.result.rows else None
    return (
        f"FAIL at {failure.gate}"
        + (f", from row {row}" if row else "")
        + (f", on {failure.audio}" if failure.audio else "")
    )


def explanation(report: Report) -> Iterator[str]:
    """Why it failed, and what to do."""
    if not (failure := report.failure):
        return
    if report.findings:
        exonerated = f", not {report.candidate}" if failure.blame == "file" else " as well"
        yield f"The file is at fault{exonerated}: {report.file} differs from the checkpoint. Convert it again."
        yield from (f"In the file, {finding.message}." for finding in report.findings[:_FINDINGS_SHOWN])
        if len(report.findings) > _FINDINGS_SHOWN:
            yield f"`voxgate verify --source` lists all {len(report.findings)} of the file's faults."
    yield from report.problems
    if failure.result:
        yield f"{failure.gate}: {failure.result.message}"
        for cause in failure.result.causes:
            ids = cause.split("|")
            if len(ids) > 1:
                yield f"Cause: {' or '.join(ids)}, which this audio cannot tell apart."
            yield from (f"Cause: {fault}. {report.remedies[fault]}" for fault in ids)
        if not failure.result.causes and failure.result.error and failure.blame != "file":
            yield "Cause: unexplained. No known fault reproduces this error."
            measured = [result.status for result in report.gates if result.error]
            if measured.count(Status.FAIL) > max(2, len(measured) / 4):
                yield (
                    f"Many gates fail, judged as {report.arithmetic} arithmetic. If the port rounds more than that, "
                    "pass --arithmetic" + ("." if report.file else "; if it read a quantised file, pass --gguf.")
                )


def remarks(report: Report) -> Iterator[str]:
    """What the verdict does not cover, and what the file's types cost."""
    by_status = {status: [result.name for result in report.gates if result.status is status] for status in Status}
    if absent := by_status[Status.ABSENT]:
        yield f"Not compared, since the port did not dump them: {some(absent, 6)}."
    if undecided := by_status[Status.UNDECIDED]:
        yield f"Undecided, for too many near-ties: {some(undecided)}. Dump `tokens` to decide them."
    if screened := report.screened:
        open_questions = [fault for fault, verdict in screened.items() if verdict is Screened.CANNOT_TELL]
        ruled_out = sum(verdict is Screened.ABSENT for verdict in screened.values())
        unsure = f" Cannot tell at this precision: {', '.join(open_questions)}." if open_questions else ""
        yield f"Screening ruled out {ruled_out} known faults.{unsure}"
    if costs := [result.quantised_logits for clip in report.clips for result in clip.gates if result.quantised_logits]:
        divergence, same = sum(cost.kl_divergence for cost in costs) / len(costs), sum(cost.same_top1 for cost in costs)
        yield (
            f"The file's types, which are not judged, cost a mean KL divergence of {divergence:.1e} and keep the top "
            f"token at {same} of {len(costs)} steps. Its worst tensor is off by {report.conversion_error:.1e}."
        )
    yield from report.notes
    if report.clips and all(clip.reference_reused for clip in report.clips):
        yield "The reference was reused from the cache."


def _figure(value: Error | float | None) -> str:
    value = value.rel_l2 if isinstance(value, Error) else value
    return "" if value is None else f"{value:.1e}" if value else "0"


def _cells(result: GateResult, first: bool) -> dict[str, str]:
    return {
        "gate": result.name,
        "status": "FAIL (first)" if first else result.status.value,
        "error": _figure(result.error),
        "limit": _figure(result.limit),
        "worst row": _figure(result.error and result.error.worst_row),
        "row limit": _figure(result.row_limit),
        "accumulated": _figure(result.accumulated),
        "quantisation": _figure(result.quantisation),
        "KL": _figure(result.logits.kl_divergence) if result.logits else "",
        "top-1": ("same" if result.logits.same_top1 else "differs") if result.logits else "",
    }


def table(report: Report) -> tuple[list[str], list[tuple[GateResult, list[str]]]]:
    """The headings, and a row for each compared gate in execution order. Empty columns are left out."""
    first = report.first_failure
    rows = [(r, _cells(r, r.name == first and r.wrong)) for r in report.gates if r.status is not Status.ABSENT]
    headings = [heading for heading in (rows[0][1] if rows else ()) if any(cells[heading] for _, cells in rows)]
    return headings, [(result, [cells[heading] for heading in headings]) for result, cells in rows]
