"""Reference transcripts, as people and spreadsheets save them."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxgate.audio.folders import find_recordings
from voxgate.comparison.references import find_references
from voxgate.comparison.segments import WHOLE, Segment
from voxgate.comparison.tables import Line, read_lines
from voxgate.errors import VoxgateError

TEXTS = {"a.wav": 'She said "yes", twice; really.', "né.wav": "Så går det."}
QUOTED = '"She said ""yes"", twice; really."'
LINES = "\n".join(json.dumps({"File_Name": name, "Transcription": text, "n": 1}) for name, text in TEXTS.items())
SAVED = {
    "clean": ("r.csv", f"file_name,text\na.wav,{QUOTED}\nné.wav,Så går det.\n"),
    "Excel": (
        "r.csv",
        f"\ufeffsep=;\r\nMy set;;\r\n;;\r\nFile Name;Sentence;\r\na.wav;{QUOTED};\r\n;;\r\nné.wav;Så går det.;\r\n",
    ),
    "all quoted": ("r.txt", f'"id", "audio", "TEXT"\r"1", "A.WAV", {QUOTED}\r\r"2", "né.wav", "Så går det."'),
    "Common Voice": (
        "r.tsv",
        "client_id\tpath\tsentence_id\tsentence\tup\n"
        + "".join(f"c\t{n[:-3]}mp3\t7\t{t}\t2\n" for n, t in TEXTS.items()),
    ),
    "a spreadsheet's TSV": ("r.csv", f"path\ttranscript\nC:\\data\\clips\\a.wav\t{QUOTED}\nclips/né.wav\tSå går det."),
    "from macOS": (
        "r.csv",
        unicodedata.normalize("NFD", f"file,text\n./clips/a.wav,{QUOTED}\nné.wav,") + "Så går det.",
    ),
    "JSON Lines": ("r.json", f"\ufeff\n{LINES}\n\n".replace("\n", "\r\n")),
    "datasets": ("r.jsonl", "\n".join(json.dumps({"audio": {"path": n}, "text": t}) for n, t in TEXTS.items())),
    "LibriSpeech": ("1-2.trans.txt", "\ufeff" + "\r\n\r\n".join(f"{n[:-4]} {t}" for n, t in TEXTS.items())),
}
REFUSED = {
    "not text in UTF-8": "file,text\na.wav,Så".encode("cp1252"),
    "CSV UTF-8": "file\ttext\na.wav\tyes".encode("utf-16-le"),
    "Line 2 .* 3 cells.* Quote each text": b"file,text\na.wav,yes, twice",
    "Line 3 .* cannot be read": b'file,text\na.wav,"never closed\nb.wav,no',
    "no header": b"a.wav,yes",
    "both text and Sentence": b"file,text,Sentence\na.wav,yes,no",
    "two different references": b"file,text\na.wav,yes\na.wav,no",
    "Line 2 .* not valid JSON": b'{"file": "a.wav", "text": "yes"}\n{"file": ',
    "Line 1 .* offset and its duration in seconds": b'{"file": "a.wav", "text": "yes", "offset": "1:30"}',
    "No reference .* such as .*b.wav": b"file,text\nb.wav,yes",
}


def found(folder, names, given=None):
    for name in names:
        (folder / "clips" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "clips" / name).touch()
    recordings = find_recordings([folder / "clips"])
    references = find_references(given, [folder / "clips"], [one.path for one in recordings])
    texts = {one.name: references.texts.get(one.path) for one in recordings}
    return {name: text[WHOLE].strip() for name, text in texts.items() if text}, references


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize("form", SAVED)
def test_each_form_gives_the_clean_result(form, tmp_path):
    name, content = SAVED[form]
    (tmp_path / name).write_bytes(content.encode())
    assert found(tmp_path, TEXTS, tmp_path / name)[0] == TEXTS


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_is_named(message, tmp_path):
    (tmp_path / "r.csv").write_bytes(REFUSED[message])
    with pytest.raises(VoxgateError, match=message):
        found(tmp_path, TEXTS, tmp_path / "r.csv")


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": SAVED["clean"][1], "a.txt": "notes"},
        {"1-2.trans.txt": SAVED["LibriSpeech"][1]},
        {"a.txt": f"\ufeff{TEXTS['a.wav']}\r\n", "né.wav.TXT": TEXTS["né.wav"], "README.txt": "x", "._a.txt": "\0"},
    ],
)
def test_references_that_lie_with_the_recordings_are_found(files, tmp_path):
    (tmp_path / "clips").mkdir()
    for name, content in files.items():
        (tmp_path / "clips" / name).write_bytes(content.encode())
    assert found(tmp_path, [*TEXTS, "._a.wav"])[0] == TEXTS


def test_recordings_of_one_name_get_their_own_or_none(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "2.wav").touch()
    (table := tmp_path / "r.csv").write_text(
        "file,text\n/old/x/1.wav,one\n/old/y/1.wav,two\ntrain/2.wav,other\nx/3.wav,\nx/4.wav,#N/A\ndev/5.wav,no"
    )
    texts, references = found(
        tmp_path, ["x/1.wav", "y/1.wav", "z/1.wav", "x/2.wav", "x/3.wav", "x/4.wav", "x/5.wav"], table
    )
    assert (texts, references.unmatched) == ({"x/1.wav": "one", "y/1.wav": "two"}, ["train/2.wav", "dev/5.wav"])
    table.write_text("file,text\n1.wav,one")
    with pytest.raises(VoxgateError, match="could be any of"):
        found(tmp_path, [], table)


@given(st.lists(st.text('ab ,;"\n\t|é', min_size=1).map(lambda text: f"x{text}x"), max_size=5), st.sampled_from(",;\t"))
def test_any_text_survives_a_spreadsheet(tmp_path_factory, texts, separator):
    rows, saved = [(f"{n}.wav", text) for n, text in enumerate(texts)], io.StringIO()
    csv.writer(saved, delimiter=separator).writerows([("file", "text"), *rows])
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(saved.getvalue().encode("utf-8-sig"))
    assert read_lines(path) == [Line(*row) for row in rows]


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"clips/a/metadata.csv": "file,text\n1.wav,one\n2.wav,two"}, None),
        ({"clips/a/metadata.csv": "file,text\n1.wav,one\n2.wav,two"}, "clips/a/metadata.csv"),
        ({"clips/a/1.txt": "one", "clips/a/2.txt": "two"}, None),
        ({"texts/a/1.txt": "one", "texts/a/2.txt": "two"}, "texts"),
        ({"r.csv": "file,text\na/1.wav,one\na/2.wav,two"}, "r.csv"),
        ({"r.csv": "file,text\nc/b/1.wav,one\na/2.wav,two"}, "r.csv"),
        ({"r.csv": "file,text\n/old/other/b/1.wav,one\n/old/clips/b/3.wav,three\n/old/a/2.wav,two"}, "r.csv"),
    ],
)
def test_a_reference_whose_recording_is_missing_goes_to_no_namesake(files, given, tmp_path):
    write(tmp_path, files)
    assert found(tmp_path, ["a/2.wav", "b/1.wav"], given and tmp_path / given)[0] == {"a/2.wav": "two"}


def test_a_list_may_lie_above_its_recordings_but_not_aside(tmp_path):
    write(tmp_path, {"clips/a/metadata.csv": "file,text\n1.wav,one\n2.wav,two"})
    assert found(tmp_path, ["a/wavs/2.wav", "b/1.wav"])[0] == {"a/wavs/2.wav": "two"}


def test_quotes_in_a_tsv(tmp_path):
    write(tmp_path, {"quoted.tsv": 'path\ttext\tage\tvotes\na.wav\t"one\ntwo"\t30\t2\nb.wav\tthree\t40\t1\n'})
    assert read_lines(tmp_path / "quoted.tsv") == [Line("a.wav", "one\ntwo"), Line("b.wav", "three")]
    write(tmp_path, {"bare.tsv": 'path\ttext\tage\na.wav\t"one\t30\nb.wav\ttwo"\t40\n'})
    assert read_lines(tmp_path / "bare.tsv") == [Line("a.wav", '"one'), Line("b.wav", 'two"')]


def test_a_table_gives_segments_only_with_an_offset(tmp_path):
    write(tmp_path, {"r.csv": "file;Offset;Duration;text\na.wav;1,5;2;one\nb.wav;;0:03;two"})
    assert [line.segment for line in read_lines(tmp_path / "r.csv")] == [Segment(1.5, 2), WHOLE]


@pytest.mark.parametrize("other", ["speaker,age\nx,30", "id,text\n7,unrelated", b"caf\xe9"])
def test_a_metadata_file_about_something_else_stops_nothing(other, tmp_path):
    write(tmp_path, {"clips/metadata.csv": other, "clips/a.txt": "one"})
    assert found(tmp_path, ["a.wav"])[0] == {"a.wav": "one"}
