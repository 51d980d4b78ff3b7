"""Files that an earlier voxgate wrote still open whole."""

import tarfile
from pathlib import Path

import pytest

from tests.helpers import DATA, assert_passes, checked
from voxgate import api
from voxgate.files.dumps import Dump
from voxgate.parity.report.result import Status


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
