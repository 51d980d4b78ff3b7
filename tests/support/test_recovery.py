"""What a kill, a damaged cache, a closed pipe or a second thread leaves behind."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import SHORT, copy_model, excerpt, gguf, model
from voxgate.cli.main import main
from voxgate.fixtures.probes import clip_text
from voxgate.support import cache


def run_until(step, arguments, folder, steps):
    """In a child: the command, killed just before its nth change to a file."""
    changes = count(1)

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            steps.value = next(changes)
            if steps.value == step:
                os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    os.environ |= {"VOXGATE_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
    sys.addaudithook(watch)
    main(arguments)


COMMANDS = {
    "check": lambda: ["check", "speaking-2602", "--audio", excerpt(1), "--no-screen", "--json", "r.json"],
    "reference": lambda: ["reference", model("speaking-2602"), excerpt(1), "-o", "out"],
    "fixture": lambda: ["fixture", "speaking-2602", "out"],
    "dump": lambda: ["transcribe", gguf("speaking-2602"), excerpt(1), "--dump", "out"],
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_that_follows_a_kill_succeeds(command, tmp_path):
    context = multiprocessing.get_context("forkserver")
    preloaded = ["transformers.models.voxtral_realtime.modeling_voxtral_realtime", "voxgate.parity.export", __name__]
    context.set_forkserver_preload([*preloaded, "voxgate.runtime"])
    steps, arguments = context.Value("i", lock=False), [*map(str, COMMANDS[command]())]

    def run(folder, step=0):
        folder.mkdir(exist_ok=True)
        child = context.Process(target=run_until, args=(step, arguments, folder, steps))
        child.start()
        child.join()
        return child.exitcode

    def outputs(folder):
        return {path.name: path.read_bytes()[-4096:] for path in folder.glob("out/*")}

    assert run(tmp_path / "clean") == 0
    for step in random.Random(command).sample(range(1, steps.value), 3):
        folder = tmp_path / str(step)
        assert run(folder, step) == -signal.SIGKILL
        run(folder, step // 2)  # and once more, amid the clearing up
        assert run(folder) == 0
        assert outputs(folder) == outputs(tmp_path / "clean")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXGATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 64]))


@pytest.mark.parametrize("damage", [Path.unlink, flip_last_byte])
def test_a_damaged_cache_is_rebuilt(damage, cli, request):
    arguments = ["check", "speaking-2602", "--audio", excerpt(1), "--no-screen"]
    root = request.getfixturevalue("own_cache")
    assert cli(*arguments).status == 0
    entries = [folder for folder in root.glob("*/*") if folder.is_dir()]
    for folder in entries:
        damage(max(folder.rglob("[!.]*.*"), key=lambda path: path.stat().st_size))
    assert len(entries) >= 3 and cli(*arguments).status == 0


def test_the_clean_up_removes_only_what_the_cache_made(own_cache):
    cache.entry("clips", "c" * 32, lambda folder: None)
    old = cache.entry("gguf", "a" * 32, lambda folder: (folder / "x").touch())
    (strangers := old.with_name("b" * 32)).mkdir()
    for path in (*old.iterdir(), old, strangers):
        os.utime(path, (0, 0))
    cache._drop_unused.cache_clear()
    cache.entry("clips", "c" * 32, None)  # which is there already, on another shelf
    assert (old.exists(), strangers.exists()) == (False, True)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("failing", ["os.fsync", "numpy.save", "os.mkdir"])
def test_a_cache_that_cannot_be_written_is_named(code, failing, cli, monkeypatch, request):
    arguments = "check", model("2602"), "--audio", excerpt(1), "--gate", "enc.mel.in"
    root = request.getfixturevalue("own_cache")

    def fail(*_):
        raise OSError(code, os.strerror(code), str(root / "x"))

    monkeypatch.setattr(failing, fail)
    cli(*arguments).refused("cannot be written", "VOXGATE_CACHE")


def test_a_cache_without_room_for_a_file_does_not_advise_another_output(cli, monkeypatch, request):
    arguments = "check", model("2602"), "--audio", excerpt(1)
    request.getfixturevalue("own_cache")
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result = cli(*arguments)
    result.refused("free space", "VOXGATE_CACHE")
    assert " -o " not in result.err


def test_a_checkpoint_that_changes_during_a_check_leaves_no_stage_in_the_cache(cli, tmp_path, monkeypatch, request):
    weights, clip = copy_model("2602", tmp_path / "m") / "model.safetensors", excerpt(1)
    root, save = request.getfixturevalue("own_cache"), np.save
    monkeypatch.setattr(np, "save", lambda *arguments: flip_last_byte(weights) or save(*arguments))
    cli("check", "m", "--audio", clip, "--gate", "enc.mel.in").refused("model.safetensors changed while")
    assert not list(root.glob("stages/*"))


def test_a_closed_pipe_keeps_the_verdict(cli, monkeypatch):
    Path("cut.gguf").write_bytes(gguf("2602").read_bytes()[:-64] + bytes(64))
    runs = [
        (0, ["check", model("2602"), "--audio", excerpt(1), "--gate", "enc.mel.in", "--no-screen"]),
        (0, ["verify", gguf("2602")]),
        (1, ["verify", "cut.gguf"]),
        (0, ["inspect", gguf("2602"), "--json"]),
        (0, ["transcribe", gguf("speaking-2602"), SHORT, "--stream"]),
    ]
    for status, arguments in runs:
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "w") as out, open(os.dup(writer), "w") as err, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            patch.setattr(sys, "stderr", err)
            with pytest.raises(SystemExit) as exit:
                main([*map(str, arguments)])
        assert exit.value.code == status


THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.cli.main import main
model, samples = runtime.load(sys.argv[1]), load_audio(sys.argv[2])
with ThreadPoolExecutor(4) as pool:
    assert len({found.text for found in pool.map(runtime.transcribe, [model] * 8, [samples] * 8)}) == 1
main(["transcribe", *sys.argv[1:]])
"""


def test_the_defaults_of_other_systems():
    """macOS's thread pool with several callers, and Windows' code page on a redirected stdout."""
    env = os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "2", "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", THREADS, gguf("speaking-2602"), SHORT], env=env, capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, clip_text("short") + "\n"), done.stderr


@pytest.mark.parametrize(("chosen", "layer"), [(None, "workqueue"), ("tbb", "tbb")])
def test_on_macos_numba_loads_no_second_openmp(chosen, layer):
    script = "import sys, numba; sys.platform = 'darwin'; import voxgate.support.threads"
    script += "; print(numba.config.THREADING_LAYER)"
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_THREADING_LAYER"}
    env |= {"NUMBA_THREADING_LAYER": chosen} if chosen else {}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == layer


def test_windows_is_refused_in_one_line(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        result = cli("check", "tiny-2507")
    result.refused("WSL")
    assert len(result.err.splitlines()) == 1
