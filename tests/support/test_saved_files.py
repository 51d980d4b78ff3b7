"""Text files as people and Windows save them: the clean result, or a message that names the cause."""

import json

import pytest

from tests.helpers import copy_model, dumped, excerpt
from voxgate.errors import VoxgateError
from voxgate.fixtures.shapes import SHAPES
from voxgate.parity.measure.tolerances import Tolerances

ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-be"]


def resave(path, encoding):
    text = json.dumps(json.loads(path.read_bytes()), indent="\t")
    path.write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_json_in_any_encoding_gives_the_clean_report(encoding, cli, tmp_path):
    def report():
        options = ["--candidate", "dump", "--audio", excerpt(1), "--tolerances", "t.json", "--no-screen"]
        return cli("check", "m", *options).out.partition("FAIL at")[2]

    copy_model("speaking-2602", tmp_path / "m")
    dumped("speaking-2602", tmp_path / "dump", excerpt(1))
    (tmp_path / "t.json").write_text('{"enc.out": {"max_abs": 1e-12}}')
    clean = report()
    for path in tmp_path.rglob("*.json"):
        resave(path, encoding)
    text = tmp_path / "dump" / "text.txt"
    text.write_text(text.read_text(encoding="utf-8") + "\n", encoding="utf-8-sig", newline="\r\n")
    assert report() == clean and "over the 1e-12 in t.json" in clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"enc.out": {"max_abs": 1,}}', "line 1 column"),
        ('{"_note": "caf\xe9"}', "utf-8"),
        ('{"enc.out": {"max_abs": "0,1"}}', "as numbers"),
        ('{"enc.out": {"max_abs": 1e-9}, "enc.out": {"mean_abs": 1}}', "enc.out twice"),
    ],
)
def test_what_cannot_be_read_is_named(content, cause, tmp_path):
    (tmp_path / "t.json").write_text(content, encoding="cp1252")
    with pytest.raises(VoxgateError, match=rf"t\.json.*{cause}"):
        Tolerances(tmp_path / "t.json", SHAPES["tiny-2507"])


@pytest.mark.parametrize(("encoding", "cause"), [("utf-16", "UTF-16"), ("cp1252", "not UTF-8")])
def test_a_text_in_another_encoding_is_named(encoding, cause, cli, tmp_path):
    dumped("speaking-2602", tmp_path / "dump", excerpt(1))
    (tmp_path / "dump" / "text.txt").write_text("Every gâte", encoding=encoding)
    result = cli("check", "speaking-2602", "--candidate", "dump", "--audio", excerpt(1), "--no-screen")
    assert result.status != 0 and cause in result.out + result.err
