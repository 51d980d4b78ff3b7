"""Files that an earlier voxgate wrote still open whole, and so do those that other tools write."""

import tarfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.helpers import DATA, SHORT, assert_passes, checked, dumped, editing_json, model
from voxgate import api
from voxgate.files.dumps import Dump
from voxgate.parity.result import Status


@pytest.mark.parametrize("archive", sorted(DATA.glob("format-*.tar.xz")) or ["none"], ids=lambda path: Path(path).name)
def test_an_earlier_format(archive, tmp_path):
    """Each archive has a checkpoint, its GGUF, a clip, the runtime's dump of that clip and a tolerance file."""
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    source, gguf, clip = tmp_path / "checkpoint", tmp_path / "model.gguf", tmp_path / "clip.wav"
    assert api.verify(gguf).digests_checked
    assert_passes(checked(source, clip, gguf=gguf))
    report = checked(source, clip, gguf=gguf, candidate=tmp_path / "dump", tolerances=tmp_path / "tolerances.json")
    assert_passes(report)
    assert {gate.name for gate in report.gates if gate.status is Status.PASS} == Dump(tmp_path / "dump").names
    assert any("tolerances.json" in gate.limit_origin for gate in report.gates)


def test_a_dump_of_a_later_format_is_refused(cli, tmp_path):
    with editing_json(dumped("2602", tmp_path / "dump") / "enc.out.json") as sidecar:
        sidecar["format_version"] = 2
    cli("check", model("2602"), "--candidate", "dump", "--audio", SHORT).refused("dump format 2", "Upgrade")


def test_a_gate_saved_in_bf16(tmp_path):
    np.save(tmp_path / "enc.out.npy", np.array([[1.5, -3e38], [2**-20, 0]], ml_dtypes.bfloat16))
    assert Dump(tmp_path).read("enc.out").tolist() == [[1.5, float(ml_dtypes.bfloat16(-3e38))], [2**-20, 0]]


def test_a_text_as_windows_saves_it(cli, tmp_path):
    def judged(encoding):
        path.write_bytes((said + "\r\n").encode(encoding))
        return cli("check", model("speaking-2602"), "--candidate", "dump", "--audio", SHORT, "--gate", "text")

    path = dumped("speaking-2602", tmp_path / "dump") / "text.txt"
    said = path.read_text(encoding="utf-8")
    assert judged("utf-8-sig").status == 0
    judged("utf-16").refused("text.txt is in UTF-16")
