"""A pass says what it is evidence of, for each clip, and selecting a gate does not change its result."""

import json
import shutil

import pytest

from tests import hf_port
from tests.helpers import (
    LONG,
    SHORT,
    VERDICT_ONLY,
    as_a_ports,
    assert_passes,
    checked,
    dumped,
    excerpt,
    faults_of,
    keep_gates,
    model,
    rewritten,
)
from tests.parity.report.test_reports import pytest_run
from tests.planted import after, planted_dump, skewed
from voxgate.audio import load_audio
from voxgate.engines.command import Command
from voxgate.files.dumps import Dump
from voxgate.parity.check import check
from voxgate.parity.options import Options
from voxgate.parity.report import summary
from voxgate.request import Request

CAPPED = Request(max_tokens=12)


def remarks(report):
    return " ".join(summary.remarks(report))


@pytest.fixture
def port_that_dumps(monkeypatch):
    """Stands in for the command of --run, and copies these folders in turn."""

    def install(*folders):
        left = list(folders)

        def execute(self, arguments):
            shutil.copytree(left.pop(0), arguments[1], dirs_exist_ok=True)
            return 0, []

        monkeypatch.setattr(Command, "_execute", execute)

    return install


def test_one_clip_does_not_hide_what_another_lacks(port_that_dumps, tmp_path):
    full, thin = (dumped("2602", tmp_path / name) for name in ("full", "thin"))
    keep_gates(thin, "dec.logits_raw")
    options = Options(
        model("2602"), audio=[SHORT, shutil.copy(SHORT, tmp_path / "b.wav")], run="{audio} {dump}", screen=False
    )
    port_that_dumps(full, thin)
    report = check(options)
    assert report.verdict == "inconclusive"
    assert "more gates for short.wav than for b.wav" in " ".join(summary.explanation(report))
    port_that_dumps(thin, thin)
    assert_passes(check(options))


def test_later_logits_are_missed_only_if_the_tokens_go_so_far(port_that_dumps, tmp_path):
    short, long = (
        as_a_ports(dumped("speaking-2507", tmp_path / clip.stem, clip, Request(max_tokens=32)))
        for clip in (SHORT, LONG)
    )
    rewritten("tokens", lambda ids: ids)(short)
    options = Options(model("speaking-2507"), run="{audio} {dump}", gate=["dec.logits_raw*"], screen=False)
    port_that_dumps(short, long, short, long)
    assert "dec.logits_raw.gen31" in Dump(long).names - Dump(short).names
    assert_passes(check(options))
    keep_gates(short, "dec.out_before_head", "dec.logits_raw", "tokens")
    assert check(options).verdict == "inconclusive"


def test_a_wrong_prompt_that_is_left_out_is_listed(tmp_path):
    dumped("2507", tmp_path, request=Request(language="de", max_tokens=12))
    report = checked("2507", candidate=tmp_path, request=CAPPED, gate=["text"], screen=False)
    assert report.passed and report.clips[0].taken_as_given[0] == "prompt.ids" and "prompt.ids" in remarks(report)


@pytest.mark.parametrize("family", ["2507", "2602"])
def test_a_port_that_stops_before_the_cap_that_it_was_handed(family, port_that_dumps, tmp_path):
    as_a_ports(dumped(family, tmp_path, request=Request(language="en", max_tokens=3) if family == "2507" else None))
    keep_gates(tmp_path, "dec.logits_raw", "tokens")
    rewritten("tokens", lambda ids: ids[:3])(tmp_path)
    (tmp_path / "tokens.json").write_text(json.dumps({"stop_reason": "max_tokens"}))
    port_that_dumps(tmp_path, tmp_path)
    command = "{audio} {dump} {language}"
    assert_passes(checked(family, run=command, screen=False))
    (fault,) = checked(family, run=command + " {max_tokens}", screen=False).faults
    assert fault.gate == "tokens" and "stops after 3 tokens and gives max_tokens" in fault.message


def test_a_window_is_exercised_only_if_compared_rows_cross_it(tmp_path):
    def encoder_is_exercised():
        report = checked("2602", excerpt(16), candidate=tmp_path, screen=False)
        assert_passes(report)
        return "crosses the encoder's window" not in remarks(report)

    keep_gates(dumped("2602", tmp_path, excerpt(16)), "proj.out", "dec.logits_raw", "dec.logits_raw.gen8")
    assert encoder_is_exercised()
    keep_gates(tmp_path, "dec.logits_raw", "dec.logits_raw.gen8")
    assert not encoder_is_exercised()


def test_a_second_chunk_is_exercised_only_if_something_follows_from_it(tmp_path):
    rewritten("enc.block.0.out", lambda rows: rows[:1500])(dumped("2507", tmp_path, LONG))
    keep_gates(tmp_path, "enc.block.0.out")
    report = checked("2507", LONG, candidate=tmp_path, gate=["enc"], screen=False)
    assert report.passed and "no compared tensor goes past 30 s" in remarks(report)


def test_a_pass_on_logits_alone_lists_what_it_cannot_rule_out(tmp_path):
    keep_gates(dumped("2507", tmp_path), "dec.logits_raw", "tokens")
    report = checked("2507", candidate=tmp_path, arithmetic="bf16", request=CAPPED)
    assert report.passed and set(report.screened.values()) == {"cannot tell"}
    assert all(id in remarks(report) for id in ("enc-gelu-tanh", "dec-norm-eps"))
    assert "ada-gelu-tanh" not in report.screened


def test_a_dump_of_only_the_prompts_rows_says_so(tmp_path):
    runtime = checked("2507", candidate=dumped("2507", tmp_path / "prompt"), request=CAPPED, screen=False)
    hf_port.dump(model("2507"), load_audio(SHORT), tmp_path / "steps", max_new_tokens=12)
    transformers = checked("2507", candidate=tmp_path / "steps", request=CAPPED, screen=False)
    assert ["at any decoding step" in remarks(report) for report in (runtime, transformers)] == [True, False]


@pytest.fixture(scope="module")
def wrong_stem(tmp_path_factory):
    return planted_dump("2602", tmp_path_factory.mktemp("dump"), lambda loaded, _: after(loaded.enc.embedder, skewed()))


@pytest.mark.parametrize("pattern", ["enc.block.0.out", "dec.*", "dec.logits_raw.gen3", "text"])
def test_a_selected_gate_is_judged_on_the_gates_that_were_left_out(pattern, wrong_stem):
    options = {"candidate": wrong_stem, "arithmetic": "bf16", "shortcuts": False, **VERDICT_ONLY}
    whole, part = checked("2602", **options), checked("2602", **options, gate=[pattern])
    assert faults_of(whole) == [("enc.embedder.out", None)]
    assert_passes(part)
    figures = [{gate.name: (gate.error, gate.limit) for gate in report.gates} for report in (part, whole)]
    assert figures[0].items() <= figures[1].items()


@pytest.mark.slow
def test_so_is_one_that_pytest_selects(wrong_stem, tmp_path):
    shutil.copytree(wrong_stem, tmp_path / "d", ignore=shutil.ignore_patterns("dec.block.1.*"))
    port = [f"--vox-model={model('2602')}", f"--vox-audio={SHORT}", f"--vox-candidate={tmp_path}/d", "--vox-no-naming"]
    done = pytest_run("parity/", *port, "-k", "enc.block.0 or embedder or dec.block")
    assert "1 failed, 3 passed, 1 skipped" in done.stdout and "embedder.out]" in done.stdout.rpartition("FAILED")[2], (
        done.stdout
    )
