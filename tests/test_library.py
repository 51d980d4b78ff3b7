"""`voxgate.check`, `voxgate.compare` and `voxgate.load`, and the options that they share with the commands."""

import io
import subprocess
import sys

import pytest

import voxgate
from tests.helpers import SHORT, dumped, gguf, model
from tests.planted import after, planted_dump
from voxgate.audio import load_audio
from voxgate.errors import VoxgateError
from voxgate.fixtures.probes import clip_text
from voxgate.parity.options import Options
from voxgate.support import cache

AUDIO = {
    "a string": lambda: str(SHORT),
    "bytes": SHORT.read_bytes,
    "a file": lambda: SHORT.open("rb"),
    "a buffer": lambda: io.BytesIO(SHORT.read_bytes()),
}


@pytest.mark.parametrize("form", AUDIO)
def test_each_takes_keywords_and_audio_in_any_form(form, tmp_path):
    source, file, audio = str(model("speaking-2602")), str(gguf("speaking-2602")), AUDIO[form]
    dump = str(dumped("speaking-2602", tmp_path))
    report = voxgate.check(source, audio=audio(), candidate=dump, gate="enc.mel.in", delay_ms=480)
    assert report.passed and [gate.name for gate in report.gates] == ["enc.mel.in"]
    found = voxgate.compare(source, file, audio=[audio()], type="q8_0", max_wer=0)
    assert (found.clips, found.passed, len(found.files)) == (1, True, 2)
    assert voxgate.load(file).transcribe(audio(), delay_ms=240).text == clip_text("short")


def test_a_model_takes_samples_and_options_take_strings():
    assert voxgate.load(gguf("speaking-2507")).transcribe(load_audio(SHORT), max_tokens=1).stop_reason == "max_tokens"
    assert Options("m", audio="a.wav", gate="enc").command() == "voxgate check m --audio a.wav --gate enc"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"screen": "no"}, "screen takes True or False, not 'no'."),
        ({"max_tokens": "3"}, "max_tokens takes a whole number, not '3'."),
        ({"max_tokens": 0}, "max_tokens takes a whole number from 1 up."),
        ({"timeout": float("nan")}, "timeout takes a number from 0.001 to 1e+06."),
        ({"device": "tpu"}, "device takes one of cpu, cuda, not 'tpu'."),
        ({"type": ["q8_0"]}, "type takes a string, not ['q8_0']."),
        ({"gate": ["enc", 3], "allow": None}, "gate takes a string, not 3."),
    ],
)
def test_a_wrong_value_is_named(keywords, message):
    with pytest.raises(VoxgateError) as refusal:
        voxgate.check("tiny-2507", **keywords)
    assert str(refusal.value) == message


def test_a_wrong_keyword_or_kind_of_audio_is_named():
    with pytest.raises(VoxgateError, match=r"no option max_token\..* max_tokens"):
        voxgate.check("tiny-2507", max_token=3)
    with pytest.raises(VoxgateError, match="opened with 'rb'"):
        voxgate.check("tiny-2507", audio=io.StringIO("text"))
    with pytest.raises(VoxgateError, match="--no-naming"):
        voxgate.check("tiny-2507", allow="padding-*", naming=False)


def test_without_naming_a_fault_is_placed_and_not_named(tmp_path):
    planted_dump("2602", tmp_path, lambda loaded, _: after(loaded.enc.mel, lambda mel: mel + 1))
    reports = [voxgate.check(model("2602"), SHORT, candidate=tmp_path, gate="enc", naming=on) for on in (True, False)]
    assert [(report.first_failure, report.cause) for report in reports] == [
        ("enc.mel.in", "mel-offset"),
        ("enc.mel.in", None),
    ]


@pytest.mark.parametrize(
    ("module", "spared"),
    [
        ("voxgate.parity.plugin", "numpy"),
        ("voxgate.cli.main", "numpy"),
        ("voxgate.comparison.compare", "voxgate.parity"),
    ],
)
def test_what_an_import_leaves_out(module, spared):
    subprocess.run([sys.executable, "-c", f"import sys, {module}; assert {spared!r} not in sys.modules"], check=True)


def test_the_judges_code_is_no_part_of_a_converted_files_key(monkeypatch):
    monkeypatch.setattr(
        cache, "digest_files", lambda paths: {path.relative_to(cache._PACKAGE).parts[0] for path in paths}
    )
    assert not cache.digest_code.__wrapped__(cache._PACKAGE / "convert") & {
        "parity",
        "engines",
        "comparison",
        "runtime",
    }


def test_the_first_import_paths_of_compare_still_work():
    from voxgate.parity.quality.compare import compare
    from voxgate.parity.quality.options import CompareOptions

    assert compare(CompareOptions(model("speaking-2602"), audio=[SHORT], ggufs=[gguf("speaking-2602")])).passed
