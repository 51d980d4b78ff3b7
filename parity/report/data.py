"""The report for programs: JSON and JUnit."""

import json
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from voxgate import __version__
from voxgate.parity.report import summary
from voxgate.parity.result import Fault, GateResult, Report, Status, Verdict
from voxgate.support.terminal import printable


def _gate(result: GateResult) -> dict[str, Any]:
    fields = asdict(result)
    error = fields.pop("error") or dict.fromkeys(("rel_l2", "worst_row", "max_abs", "mean_abs"))
    del fields["heat_map"]
    return {"name": result.name, "status": result.status} | error | fields


def _fault(fault: Fault) -> dict[str, Any]:
    fields = {name: getattr(fault, name) for name in ("gate", "first_row", "cause", "value", "weight", "blame")}
    return fields | {
        "message": summary.describe(fault) if fault.blame else fault.message,
        "suspects": fault.suspects,
        "audio": fault.audio,
    }


def as_json(report: Report) -> str:
    first = report.faults[0] if report.faults else None
    content = {
        "verdict": report.verdict,
        "passed": report.passed,
        "faults": list(map(_fault, report.faults)),
        "accepted": list(map(_fault, report.accepted)),
        "first_failure": report.first_failure,
        "first_row": first and first.first_row,
        "cause": report.cause,
        "causes": report.causes,
        "blame": first and first.blame,
        "explanation": list(summary.explanation(report)),
        "notes": list(summary.remarks(report)),
        "source": report.source,
        "candidate": report.candidate,
        "arithmetic": report.arithmetic,
        "arithmetic_origin": report.arithmetic_origin,
        "file": report.file,
        "file_findings": list(map(asdict, report.findings)),
        "conversion_error": report.conversion_error,
        "screened": report.screened,
        "command": report.command,
        "voxgate": __version__,
        "gates": list(map(_gate, report.gates)),
        "clips": [
            {
                "audio": clip.audio,
                "reference_reused": clip.reference_reused,
                "changed_tokens": list(map(asdict, clip.changed_tokens)),
                "gates": list(map(_gate, clip.gates)),
            }
            for clip in report.clips
        ],
    }
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no infinity
    return json.dumps(finite, indent=1) + "\n"


def verdict_text(report: Report) -> str:
    lines = [summary.headline(report), *summary.explanation(report), f"Reproduce: {report.command}"]
    return printable("\n".join(lines))


def as_junit(report: Report) -> str:
    """A case for each gate, and one for the verdict, which also covers the file."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(summary.title(report)))

    def add(name: str, outcome: str | None, message: str) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(f"voxgate.{report.source}"), name=name)
        if outcome:
            ElementTree.SubElement(case, outcome, message=message.partition("\n")[0]).text = message

    outcomes = {Status.PASS: None, Status.ALLOWED: "skipped", Status.ABSENT: "skipped"}
    at_fault = {fault.gate for fault in report.faults}
    for result in report.gates:
        message = verdict_text(report) if result.name in at_fault else printable(f"{result.status}: {result.message}")
        add(result.name, outcomes.get(result.status, "failure"), message)
    add("verdict", {Verdict.PASS: None, Verdict.ERROR: "error"}.get(report.verdict, "failure"), verdict_text(report))
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()}
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"
