"""What a check costs at full size: python -m benchmarks.check"""

import json
import tempfile

from benchmarks.common import benchmark, fixture, voxgate

RUNS = {
    "2507": ("full-2507", {"first run": [], "again": [], "again, --no-screen": ["--no-screen"]}),
    "engine": ("full-2507", {"transcribe.cpp": ["--engine", "transcribe-cpp"]}),
    "2602": ("full-2602", {"first run": []}),
}

if __name__ == "__main__":
    with benchmark(__doc__, *RUNS) as (work, parts, audio):
        for name, runs in map(RUNS.get, parts):
            with tempfile.TemporaryDirectory(dir=work) as cache:
                for label, options in runs.items():
                    arguments = [fixture(name, work), "--audio", audio, "--json", work / "report.json", *options]
                    run = voxgate("check", *arguments, env={"VOXGATE_CACHE": cache})
                    report = json.loads((work / "report.json").read_text())
                    gates = [gate for gate in report["gates"] if gate["rel_l2"]]
                    print(
                        f"{name}, {label}: {run.seconds:.0f} s, {run.gigabytes:.1f} GB; "
                        f"at most {max(gate['rel_l2'] / gate['limit'] for gate in gates):.2f} of a limit, "
                        f"{max(gate['accumulated']['rel_l2'] for gate in gates):.1e} accumulated; "
                        f"reference reused: {report['clips'][0]['reference_reused']}"
                    )
