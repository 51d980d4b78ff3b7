"""compare, when it is killed and resumed, and on a Dask cluster."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from tests.comparison.clips import excerpts
from tests.helpers import gguf, model
from voxgate.comparison import running, store, tasks, views
from voxgate.comparison.compare import compare
from voxgate.comparison.options import CompareOptions
from voxgate.errors import VoxgateError
from voxgate.support import cache


@pytest.fixture(scope="module")
def whole_run():
    """The options of a comparison, and its report from one run on this machine."""
    folder = cache.entry("tests", "many-clips", lambda folder: excerpts(folder / "clips", 12))
    options = CompareOptions(model("2602"), [folder / "clips"], [gguf("2602", "q8_0"), gguf("2602", "q4_0")])
    return options, views.as_json(compare(options))


def results_kept():
    return sum(bool(seal.stat().st_size) for seal in (cache.root() / "clips").glob("*/.voxgate-entry"))


@pytest.mark.slow
def test_a_killed_run_redoes_only_the_unfinished_clips(whole_run, tmp_path, monkeypatch):
    options, report = whole_run
    monkeypatch.setenv("VOXGATE_CACHE", str(tmp_path))
    run = subprocess.Popen(
        [sys.executable, "-m", "voxgate", "compare", options.source, *options.ggufs, "--audio", *options.audio]
    )
    while results_kept() < 16 and run.poll() is None:
        time.sleep(0.005)
    run.kill()
    assert run.wait() == -signal.SIGKILL
    kept = results_kept()
    heard, run_here = [], running.run_here
    monkeypatch.setattr(running, "run_here", lambda *arguments: heard.append(1) or run_here(*arguments))
    assert views.as_json(compare(options)) == report
    assert len(heard) == 36 - kept > 0


@pytest.mark.slow
def test_a_cluster_gives_the_same_report_though_a_worker_is_killed(whole_run, tmp_path, monkeypatch):
    from distributed import LocalCluster

    options, report = whole_run
    monkeypatch.setenv("VOXGATE_CACHE", str(tmp_path))
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        victim, keep, kept = cluster.workers[0].process.pid, store.keep, []

        def keep_and_kill(key, result):
            keep(key, result)
            kept.append(key)
            if len(kept) == 14:
                os.kill(victim, signal.SIGKILL)

        monkeypatch.setattr(store, "keep", keep_and_kill)
        monkeypatch.setattr("voxgate.runtime.load", None)  # nothing may run here
        assert views.as_json(compare(replace(options, scheduler=cluster.scheduler_address))) == report
    assert len(kept) == 36


class Chore:
    """A task that needs no model. With `kills`, it ends whichever process runs it."""

    inputs = ()

    def __init__(self, key, kills=False):
        self.key, self.kills = key, kills

    def run(self):
        return os._exit(1) if self.kills else self.key


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"allowed_failures": 0}}
    with LocalCluster(n_workers=0, threads_per_worker=1, silence_logs=logging.CRITICAL, **options) as cluster:
        yield cluster


@pytest.mark.slow
def test_a_cluster_says_that_it_waits_and_leaves_out_only_the_task_that_kills(cluster, monkeypatch):
    said = []
    monkeypatch.setattr(running.log, "warning", lambda text, *_: said.append(text) or cluster.scale(1))
    with running.runner(cluster.scheduler_address) as run:
        results = {task.key: result for task, result in run([(Chore("a", kills=True),), (Chore("b"),), (Chore("c"),)])}
    assert said[0].startswith("Waiting for a worker")
    assert (results["b"], results["c"]) == ("b", "c") and isinstance(results["a"], tasks.Unheard)


def test_a_scheduler_that_is_gone_gets_one_message(cluster, monkeypatch):
    monkeypatch.setattr(running, "_PATIENCE", 1)
    threading.Timer(1.5, cluster.close).start()
    with pytest.raises(VoxgateError, match=r"is gone.* to resume"), running.runner(cluster.scheduler_address) as run:
        list(run([(Chore("a"),)]))
