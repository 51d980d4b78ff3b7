"""What a fine-tuner does last: several types at once, the model card's facts, and whole folders of recordings."""

import json
import shutil
from pathlib import Path

import pytest
import transcribe_cpp

from tests.helpers import LONG, SHORT, awkward_folder, copy_model, excerpt, gguf, model, tensor_bytes
from voxgate import api
from voxgate.audio import load_audio
from voxgate.cli import transcripts
from voxgate.convert.checkpoint import tensors
from voxgate.convert.checkpoint.card import Card, read_card
from voxgate.fixtures.probes import clip_text

CARD = "---\nlicense: cc-by-4.0\nbase_model: mistralai/Voxtral-Mini-3B-2507\nlanguage: no\n---\n# Norsk\n\n---\n"
NORWEGIAN = Card("cc-by-4.0", base_models=("mistralai/Voxtral-Mini-3B-2507",), languages=("no",))


@pytest.mark.parametrize(
    "saved",
    [
        CARD,
        "\ufeff\n" + CARD.replace("\n", " \r\n").replace("license", "License"),
        CARD.replace(": no", ":\n\t- NO\n\t- no-NB\n\t- multilingual"),
        CARD.replace(": no", ": [no]").replace("base_model: ", "base_model:\n- /home/me/base\n- "),
    ],
)
def test_a_card_as_people_save_it(saved, tmp_path):
    (tmp_path / "README.md").write_bytes(saved.encode())
    assert read_card([tmp_path]) == NORWEGIAN


def test_a_fine_tune_runs_in_transcribe_cpp_with_its_new_language(cli, tmp_path):
    copy_model("speaking-2507", tmp_path / "norsk-run" / "checkpoint-15")
    Path("norsk-run/README.md").write_text(CARD)
    assert cli("convert", "norsk-run/checkpoint-15").out.split() == ["norsk-run-BF16.gguf"]
    keys = api.inspect("norsk-run-BF16.gguf")["keys"]
    assert (keys["general.name"], keys["general.license"], keys["general.languages"]) == (
        "norsk-run",
        "cc-by-4.0",
        ["no"],
    )
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/mistralai/Voxtral-Mini-3B-2507"

    def heard(file):
        return transcribe_cpp.Model(str(file), backend="cpu").session(n_threads=1).run(load_audio(SHORT), language="no")

    assert heard("norsk-run-BF16.gguf").text.startswith("Every gate")
    with pytest.raises(transcribe_cpp.TranscribeError, match="language"):
        heard(gguf("speaking-2507"))


def test_options_override_the_card(cli, tmp_path):
    (copy_model("2602", tmp_path / "m") / "README.md").write_text(CARD)
    (path,) = cli("convert", "m", "--name", "Røst", "--license", "mit", "--languages", "nb, NN").out.split()
    keys = api.inspect(path)["keys"]
    assert (path, keys["general.license"], keys["general.languages"]) == ("Røst-BF16.gguf", "mit", ["nb", "nn"])
    cli("convert", "m", "--languages", "norwegian").refused("--languages takes codes")
    cli("convert", "m", "--name", "../up").refused("--name")
    Path("m/README.md").write_text("---\nlanguage: [no\n---\n")
    assert "README.md, whose front matter is not valid YAML" in cli("convert", "m").err


def test_several_types_read_the_source_once(cli, monkeypatch):
    read, fromfile = [], tensors.np.fromfile
    monkeypatch.setattr(
        tensors.np, "fromfile", lambda *given, **at: read.append((given[0], at["offset"])) or fromfile(*given, **at)
    )
    paths = cli(
        "convert",
        model("2507"),
        *["--type", "q8_0", "--type", "q4_0", "--type", "auto", "--type", "bf16", "-o", "out/"],
    ).out.split()
    assert len(read) == len(set(read)) > 0
    monkeypatch.undo()
    assert [Path(path).name for path in paths] == ["small-Q8_0.gguf", "small-Q4_0.gguf", "small-BF16.gguf"]


def test_several_types_are_each_as_if_alone(cli):
    cli("convert", model("2507"), "--type", "q8_0", "--type", "q4_0", "-o", "one.gguf").refused("Give -o a folder")
    paths = cli("convert", model("2507"), "--type", "q8_0", "--type", "q4_0").out.split()
    assert [tensor_bytes(Path(path)) for path in paths] == [
        tensor_bytes(gguf("2507", kind)) for kind in ("q8_0", "q4_0")
    ]
    Path(paths[0]).write_bytes(Path(paths[0]).read_bytes()[:-64] + bytes(64))
    result = cli("verify", *paths)
    assert result.status == 1 and f"FAIL: {paths[0]}" in result.out and f"PASS: {paths[1]}" in result.out


def test_a_folder_of_recordings(cli):
    Path("talks/day 2").mkdir(parents=True)
    shutil.copy(SHORT, "talks/a.WAV")
    shutil.copy(LONG, "talks/day 2/b.wav")
    Path("talks/notes.txt").write_text("no recording")
    start = "transcribe", gguf("speaking-2602"), "talks"
    assert [json.loads(line)["file"] for line in cli(*start, "--format", "json").out.splitlines()] == [
        "talks/a.WAV",
        "talks/day 2/b.wav",
    ]
    assert cli(*start, "--output-dir", "out", "--format", "srt").out.splitlines() == ["out/a.srt", "out/day 2/b.srt"]
    assert Path("out/a.srt").read_text(encoding="utf-8") == cli(*start[:2], SHORT, "--format", "srt").out
    Path("out/a.txt").write_text("corrected by hand")
    cli(*start, "--output-dir", "out").refused("out/a.txt would be replaced", "--skip-existing")
    Path("talks/damaged.mp3").write_text("?")
    result = cli(*start, "--output-dir", "out", "--skip-existing")
    assert (result.status, result.out) == (2, "out/day 2/b.txt\n") and "damaged.mp3" in result.err
    assert Path("out/a.txt").read_text() == "corrected by hand" and not Path("out/damaged.txt").exists()
    assert Path("out/day 2/b.txt").read_text(encoding="utf-8") == clip_text("long") + "\n"
    shutil.copy(SHORT, "talks/a.flac")
    cli(*start, "--output-dir", "new").refused("would both go to new/a.txt")


def test_two_licences_both_apply_and_languages_get_their_short_codes(tmp_path):
    card = "---\nlicense: [mit, cc-by-nc-4.0]\nlanguage: [deu, ger, nob, cmn_Hans_CN, yue]\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert read_card([tmp_path]) == Card("mit AND cc-by-nc-4.0", languages=("de", "nb", "zh", "yue"))


def test_nothing_in_a_folder_is_dropped_in_silence_or_stops_the_rest(cli, tmp_path, monkeypatch):
    (awkward_folder(tmp_path) / "locked").mkdir()
    listed = Path.iterdir

    def refusing(folder):  # as root, permissions would refuse nothing
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return listed(folder)

    monkeypatch.setattr(Path, "iterdir", refusing)
    start = "transcribe", gguf("speaking-2602"), "clips", "n" * 300, "--output-dir", "out"
    result = cli(*start)
    assert (result.status, result.out.split()) == (2, ["out/a.txt", f"out/{'n' * 251}.txt", "out/linked/b.txt"])
    named = [line.split(": ")[1] for line in result.err.splitlines() if line.startswith("Error")]
    assert named == ["clips/dangling.wav", "clips/pipe.wav", "clips/locked", "n" * 300]
    result = cli(*start, "--format", "json")  # whose suffix makes one name too long
    assert result.out.split() == ["out/a.json", "out/linked/b.json"] and "too long" in result.err


def test_only_a_recordings_own_transcript_counts_as_done(cli):
    for folder, seconds in (("monday", 1), ("tuesday", 2), ("moved", 1)):
        Path(folder).mkdir()
        shutil.copy(excerpt(seconds), f"{folder}/talk.wav")
    options = "--output-dir", "out", "--skip-existing"
    assert cli("transcribe", gguf("speaking-2602"), "monday", *options).out == "out/talk.txt\n"
    Path("out/talk.txt").write_text("corrected")
    cli("transcribe", gguf("speaking-2602"), "tuesday", *options).refused("out/talk.txt was made from another")
    result = cli("transcribe", gguf("speaking-2602"), "moved", *options)
    assert (result.status, result.out, Path("out/talk.txt").read_text()) == (0, "", "corrected")


def test_a_file_that_appears_in_the_output_folder_is_kept(cli, monkeypatch):
    Path("out").mkdir()
    monkeypatch.setattr(transcripts, "render", lambda *_: str(Path("out/1s.txt").write_text("mine")))
    result = cli("transcribe", gguf("speaking-2602"), excerpt(1), excerpt(2), "--output-dir", "out")
    result.refused("out/1s.txt", "not replaced")
    assert (result.out, Path("out/1s.txt").read_text()) == ("out/2s.txt\n", "mine")
