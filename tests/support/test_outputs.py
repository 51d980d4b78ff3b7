"""No output harms a file that voxgate did not write."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import SHORT, copy_model, dumped, excerpt, gguf, model
from voxgate.convert import writer
from voxgate.files.dumps import RUNTIME, Dump, DumpWriter
from voxgate.fixtures.build import build
from voxgate.parity import check
from voxgate.parity.report.files import FORMATS


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", FORMATS)
def test_a_report_replaces_no_input_and_no_strangers_file(form, cli, tmp_path):
    copy_model("2602", tmp_path / "m")
    (dumped("2602", tmp_path / "dump") / "text.txt").write_text("")
    shutil.copy(gguf("2602"), "m.gguf")
    shutil.copy(SHORT, "clip.wav")
    os.link("clip.wav", "link.wav")
    strangers = {"t.json": "{}", "notes.md": "### PASS\n", "page.html": "<!doctype html>", "tests.xml": "<?xml ?>"}
    for name, content in strangers.items():
        Path(name).write_text(content)
    before = contents()
    inputs = ["--gguf", "m.gguf", "--audio", "clip.wav", "--candidate", "dump", "--tolerances", "t.json"]
    targets = ["m/model.safetensors", "m/config.json", "dump/tokens.json", "dump/text.txt", "m.gguf", "link.wav", "m"]
    for target in (*targets, *strangers):
        for source in ("m", "no such model"):
            cli("check", source, *inputs, f"--{form}", target).refused(f"{target} ", "another path")
    assert contents() == before


def test_no_other_output_replaces_an_input_or_a_strangers_file(cli, tmp_path):
    copy_model("2602", tmp_path / "m")
    build("clips", Path("clips"))
    Path("clips/short.wav").write_bytes(excerpt(1).read_bytes())
    shutil.copy(gguf("2602"), "m.gguf")
    for name in ("notes.txt", "d/text.txt", "e/enc.out.f32", "f/tokens.json", "g/config.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}")
    before = contents()
    files = ["m/model.safetensors", "m/config.json", "m/generation_config.json", "clips/short.wav", "notes.txt"]
    for target in files:
        cli("convert", "m", "--force", "-o", target).refused(target)
    for target in (*files, "m.gguf", "d", "e", "f"):
        cli("reference", "m", "clips/short.wav", "-o", target).refused(target)
        cli("transcribe", "m.gguf", "clips/short.wav", "--dump", target).refused(target)
    for target in (*files, "m.gguf", "m", "clips", "d", "g"):
        for name in ("speaking-2602", "clips"):
            cli("fixture", name, target).refused(target)
    assert contents() == before


def test_reports_replace_their_own_kind_only(cli):
    def run(*outputs):
        return cli("check", model("2602"), "--audio", excerpt(1), "--gate", "enc.mel.in", "--no-screen", *outputs)

    outputs = [part for form in FORMATS for part in (f"--{form}", form)]
    cli("check", "no such model", *outputs).refused("no such model")
    assert [run(*outputs).status, run(*outputs).status] == [0, 0]
    assert json.loads(Path("json").read_text())["verdict"] == "pass"
    run("--json", "html").refused("not a JSON report")
    run("--json", "new", "--html", "./new").refused("already meant for a JSON report")


def test_a_check_that_is_stopped_leaves_no_verdict(cli, monkeypatch):
    monkeypatch.setattr("voxgate.parity.check.check", lambda _: sys.exit(143))
    assert cli("check", model("2602"), "--json", "r.json").status == 143
    assert json.loads(Path("r.json").read_text())["verdict"] == "error"


def test_the_reference_keeps_a_users_recording(cli):
    Path("u").mkdir()
    shutil.copy(SHORT, "u/samples.wav")
    before = contents()
    cli("reference", model("2602"), "u/samples.wav", "-o", "u").refused("samples.wav is an input")
    cli("reference", model("2602"), excerpt(1), "-o", "u").refused("samples.wav exists")
    assert contents() == before
    assert [cli("reference", model("2602"), excerpt(seconds), "-o", "own").status for seconds in (1, 2)] == [0, 0]


def test_a_dump_keeps_a_users_json(cli):
    Path("d").mkdir()
    Path("d/tokens.json").write_text('{"mine": 1}')
    before = contents()
    cli("transcribe", gguf("2602"), excerpt(1), "--dump", "d").refused("tokens.json exists")
    assert contents() == before


def test_what_a_killed_dump_leaves_blocks_nothing(tmp_path):
    whole = Dump(dumped("2602", tmp_path / "whole"))
    DumpWriter(tmp_path / "d", RUNTIME).append("enc.out", whole.read("enc.out"))  # and never finished
    assert not Dump(tmp_path / "d").names
    assert (Dump(dumped("2602", tmp_path / "d")).read("enc.out") == whole.read("enc.out")).all()


def test_an_edited_markdown_report_is_kept_whenever_it_was_edited(cli, monkeypatch):
    def edit():
        Path("r.md").write_text(Path("r.md").read_text() + "My notes")

    arguments = "check", model("2602"), "--audio", excerpt(1), "--gate", "enc.mel.in", "--markdown", "r.md"
    assert cli(*arguments).status == 0
    edit()
    cli(*arguments).refused("r.md exists and is not an unedited")
    Path("r.md").unlink()
    run = check.check
    monkeypatch.setattr(check, "check", lambda options: edit() or run(options))
    result = cli(*arguments, "--html", "r.html")
    result.refused("r.md exists and is not an unedited")
    assert (
        Path("r.md").read_text().endswith("My notes") and "PASS" in result.out and "PASS" in Path("r.html").read_text()
    )


def test_a_file_that_appears_during_a_conversion_is_kept(cli, monkeypatch):
    finish = writer._Target.finish
    monkeypatch.setattr(writer._Target, "finish", lambda target: Path("m.gguf").write_text("mine") and finish(target))
    cli("convert", model("2602"), "-o", "m.gguf").refused("m.gguf", "not replaced")
    assert contents() == {Path("m.gguf"): b"mine"}
