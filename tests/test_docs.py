"""The docs keep up with the code."""

import pkgutil
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import catalogue_page
from tests.helpers import ROOT
from tests.planted import PLANTS
from voxgate import api
from voxgate.files.dumps import Dump
from voxgate.fixtures.build import build
from voxgate.fixtures.probes import clip_text
from voxgate.parity.kit import write_kit


def test_the_catalogues_page_is_that_of_the_registry():
    assert catalogue_page.PAGE.read_text(encoding="utf-8") == catalogue_page.page(), "Run `make catalogue`."


def test_the_sensitivity_figures_are_of_todays_plants():
    page = (ROOT / "docs" / "faults.md").read_text(encoding="utf-8")
    assert f"| float32 | {len(PLANTS)} |" in page, "Run `make sensitivity`, and update docs/faults.md."


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_the_c_example_writes_its_gates(tmp_path):
    (code,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs" / "porting.md").read_text(encoding="utf-8"), re.DOTALL)
    include, calls = code.split("\n", 1)
    values = """const char *folder = "dump", *text = "Hi"; float x[] = {0, 1, 2, 3, 4, 5}, *logits = x;
    int32_t token = 7, *prompt = &token; int rows = 2, width = 3, prompt_length = 1, step = 0, vocabulary = 6;"""
    (tmp_path / "port.c").write_text(f"{include}\nint main() {{ {values} {calls} }}")
    write_kit(tmp_path)
    subprocess.run("cc port.c -o port && ./port", shell=True, check=True, cwd=tmp_path)
    assert np.array_equal(Dump(tmp_path / "dump").read("enc.block.0.out"), np.arange(6).reshape(2, 3))


def run_examples(page, capsys):
    """The lines that a page's Python prints."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for name in re.findall(r"`((?:api|voxgate)\.[\w.]+)`", text):
        assert pkgutil.resolve_name(name if name.startswith("voxgate") else f"voxgate.{name}")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, {})
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(("page", "start"), [("comparing.md", "speaking-2507-Q4_0.gguf "), ("checking.md", "pass")])
def test_an_example_runs_as_written(page, start, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build("clips", Path("clips"))
    (line,) = run_examples(page, capsys)
    assert line.startswith(start)


def test_the_library_examples_run_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build("clips", Path("audio"))
    api.convert("speaking-2602", "live.gguf")
    *texts, word = run_examples("running.md", capsys)
    assert texts == [clip_text(name) for name in ("short", "short", "long")]
    assert word.startswith("Word(text=")
