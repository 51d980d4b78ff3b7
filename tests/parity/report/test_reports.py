"""One result in five formats, tolerance files, and the pytest items."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.helpers import ROOT, SHORT, EditedGguf, dumped, excerpt, gguf, keep_gates, model

HOSTILE = "<img src=x onerror=a()> [a](b) \x1b[2J|.wav"
OUTPUTS = ["--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--html", "new/r.html"]


def wrong_theta(folder):
    file = EditedGguf(gguf("2602")).as_another_tools()
    file.set("decoder.rope_theta", 1e4)
    return file.write(folder / "wrong file.gguf")


def test_a_failure_in_every_format(cli, tmp_path):
    Path(HOSTILE).write_bytes(SHORT.read_bytes())
    result = cli(
        "check", model("2602"), "--gguf", wrong_theta(tmp_path), "--audio", HOSTILE, "--delay-ms", 160, *OUTPUTS
    )
    report, markdown, page = (
        json.loads(Path("r.json").read_text()),
        Path("r.md").read_text(),
        Path("new/r.html").read_text(),
    )
    assert (result.status, report["first_failure"], report["cause"]) == (1, "dec.block.0.out", "dec-rope-theta")
    assert [gate["name"] for gate in report["gates"]][:3] == ["prompt.ids", "enc.mel.in", "enc.embedder.out"]
    assert all(gate.keys() >= {"status", "rel_l2", "max_abs", "mean_abs", "limit"} for gate in report["gates"])
    logits = next(gate for gate in report["gates"] if gate["name"] == "dec.logits_raw")
    assert logits["logits"]["kl_divergence"] > 0 and "from dec.out_before_head" in logits["limit_origin"]

    assert re.search(r"dec.block.0.out +FAIL \(1\)", result.out)
    assert result.out.splitlines()[-1].startswith("Reproduce: voxgate check")
    again = cli(*shlex.split(report["command"])[1:], "--json", "again.json")
    assert again.status == 1 and json.loads(Path("again.json").read_text())["gates"] == report["gates"]

    suite = ElementTree.parse("r.xml").find("testsuite")
    failed = {case.get("name"): case[0].text for case in suite if case.find("failure") is not None}
    assert int(suite.get("failures")) == len(failed) and "dec-rope-theta" in failed["dec.block.0.out"]
    assert "dec-rope-theta" in markdown and "dec-rope-theta" in page
    assert page.count("<circle") > 15 and page.count("<rect") > 100 and not re.search("<script|<link|<img|http", page)
    assert not any("\x1b" in text for text in (result.out, result.err, markdown, page))
    assert not re.search(r"(?<!\\)(<img|\[a)", markdown.rpartition("Reproduce:")[0])


def test_a_pass_in_every_format(cli):
    result = cli("check", model("2602"), "--type", "q8_0", "--no-screen", *OUTPUTS)
    report = json.loads(Path("r.json").read_text())
    assert (result.status, report["passed"], report["first_failure"], report["cause"]) == (0, True, None, None)
    assert [clip["audio"] for clip in report["clips"]] == ["short.wav", "long.wav"]
    assert (report["verdict"], report["faults"]) == ("pass", [])
    assert "Judged as f32 arithmetic (the runtime's own). The widest limit is 2.0e-05" in result.out
    assert "KL divergence" in result.out and "quantisation" in result.out
    assert ElementTree.parse("r.xml").find("testsuite").get("failures") == "0"
    assert "PASS" in Path("r.md").read_text() and "PASS" in Path("new/r.html").read_text()


def test_no_earlier_verdict_survives_a_run_that_could_not_finish(cli):
    Path("r.json").write_text('{"passed": true}')
    cli("check", model("2602"), "--audio", "gone.wav", "--json", "r.json").refused("gone.wav")
    report = json.loads(Path("r.json").read_text())
    assert (report["verdict"], report["passed"]) == ("error", False) and "gone.wav" in report["explanation"][0]


def test_options_that_conflict(cli):
    cli("check", model("2602"), "--gguf", gguf("2602"), "--type", "q8_0").refused("--gguf", "--type")
    cli("check", model("2602"), "--allow", "paddng-*").refused("paddng-*", "matches no fault")
    for arithmetic in ("fp16", "enc=f16,enc=f32", "dec=bf16,f16", "proj=f16", ""):
        cli("check", model("2602"), "--arithmetic", arithmetic).refused("--arithmetic takes")
    cli("check", model("2602"), "--candidate", ".").refused("exactly one --audio")
    cli("check", model("2602"), "--candidate", "gone", "--audio", SHORT).refused("gone is not a folder")
    cli("check", model("2602"), "--engine", "transcribe-cpp", "--delay-ms", 480).refused("2400", "--stream")


def test_tolerances_tighten_and_never_excuse(cli, tmp_path):
    def run(tolerances, *more):
        Path("t.json").write_text(json.dumps(tolerances))
        return cli("check", model("2602"), "--audio", excerpt(1), "--no-screen", "--tolerances", "t.json", *more)

    assert run({"_comment": "ours", "enc.out": {"max_abs": 1e-2, "mean_abs": 1e-3, "_comment": "loose"}}).status == 0
    tight = run({"enc.block.*": {"mean_abs": 1e-12}})
    assert tight.status == 1 and "FAIL at enc.block.0.out" in tight.out and "1e-12 in t.json" in tight.out
    assert run({"*": {"max_abs": 1e9}}, "--gguf", wrong_theta(tmp_path)).status == 1
    run({"enc.otu": {"max_abs": 1}}).refused("enc.otu")
    run({"enc.out": {"max_abs": "1"}}).refused("enc.out.max_abs")


def pytest_run(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_gate_can_be_selected_by_name():
    listed = pytest_run("parity/", "-k", "enc.block.16", "--collect-only").stdout
    ids = re.findall(r"test_gate\[(.*)\]", listed)
    cells = [
        f"{name}-{clip}" for name in ("sharp-2507", "sharp-2602", "sharp-2602-streamed") for clip in ("short", "long")
    ]
    assert ids == [f"{cell}-enc.block.16.out" for cell in cells]


@pytest.mark.slow
def test_a_matrix_under_xdist():
    matrix = [f"--vox-model={model('2602')}", "--vox-type=bf16", "--vox-type=q8_0", f"--vox-audio={excerpt(1)}"]
    done = pytest_run("parity/", "-n", 2, "--dist", "loadgroup", *matrix)
    assert done.returncode == 0 and "54 passed, 4 skipped" in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("candidate", ["wrong file", "mel only"])
def test_items_fail_for_a_wrong_port(candidate, tmp_path):
    if candidate == "mel only":
        keep_gates(dumped("2602", tmp_path), "enc.mel.in")
    port = f"--vox-candidate={tmp_path}" if candidate == "mel only" else f"--vox-gguf={wrong_theta(tmp_path)}"
    done = pytest_run(
        "parity/", f"--vox-model={model('2602')}", f"--vox-audio={SHORT}", port, "-k", "mel or dec.block.0"
    )
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout, done.stdout
    assert ("did not dump it" if candidate == "mel only" else "dec-rope-theta") in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("selection", "status"), [("enc.block.1", 1), ("mel or enc.block.1", 1), ("short", 0)])
def test_a_gate_that_is_asked_for_and_was_not_dumped_fails(selection, status, tmp_path):
    keep_gates(dumped("2602", tmp_path), "enc.mel.in", "dec.logits_raw")
    port = [f"--vox-model={model('2602')}", f"--vox-audio={SHORT}", f"--vox-candidate={tmp_path}", "--vox-no-screen"]
    done = pytest_run("parity/", *port, "-k", selection)
    assert done.returncode == status and ("did not dump it" in done.stdout) == bool(status), done.stdout
