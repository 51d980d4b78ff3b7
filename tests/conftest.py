import logging
import os
import shutil
import tempfile
from dataclasses import dataclass

import pytest


def pytest_configure(config):
    if config.option.pyargs:  # a user's gates, for which pytest loads this file too
        return
    from hypothesis import settings

    from voxgate.support.process import tune

    tune()
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    settings.load_profile("seeded")
    if not hasattr(config, "workerinput"):  # one fresh cache for the run, which pytest-xdist's workers inherit
        folder = os.environ["VOXGATE_CACHE"] = tempfile.mkdtemp(prefix="voxgate-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder))


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: str  # named after the test, so its words prove nothing

    def refused(self, *phrases):
        """Exit 2 with one message, which holds each phrase."""
        errors = [line for line in self.err.splitlines() if line.startswith("Error: ")]
        assert (self.status, len(errors)) == (2, 1), self
        assert "VOXGATE_DEBUG" not in errors[0] and "Traceback" not in self.err, self
        for phrase in phrases:
            assert str(phrase).replace(self.folder, "") in errors[0].replace(self.folder, ""), self


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder."""
    from voxgate.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([*map(str, arguments)])
        return Result(exit.value.code, *capsys.readouterr(), tmp_path.name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    yield run
    logging.getLogger("voxgate").handlers.clear()
