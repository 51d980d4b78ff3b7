"""`--run`, `--thorough`, and the taps of `voxgate kit`."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch

from tests.helpers import DATA, SHORT, accepted_by, assert_passes, checked, dumped, faults_of, model
from tests.planted import on_new_stream
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.engines.command import Command
from voxgate.files.dumps import Dump
from voxgate.model.gates import DEFAULT_STEPS, logits_gate
from voxgate.parity.kit import write_kit
from voxgate.parity.kit.voxgate_tap import Tap
from voxgate.request import Request
from voxgate.support.children import Child

C_PORT = DATA / "mel_port.c"


@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -x c++ -std=c++11"])
def test_a_c_port_is_gated_with_the_header(compiler, cli, tmp_path):
    assert cli("kit", "my kit").out.splitlines() == ["my kit/voxgate_tap.h", "my kit/voxgate_tap.py"]
    flags = ["-O2", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I", "my kit"]
    subprocess.run([*compiler.split(), *flags, C_PORT, "-o", "my port", "-lm"], check=True)
    arguments = "check", model("2602"), "--audio", SHORT, "--gate", "enc.mel.in", "--gate", "prompt.ids", "--run"
    assert cli(*arguments, "'./my port' {audio} {dump} {delay_ms} 400").status == 0
    result = cli(*arguments, "'./my port' {audio} {dump} {delay_ms} 399")
    assert result.status == 1 and "Cause: mel-window-symmetric" in result.out

    # A later run clears what the taps wrote, and nothing else.
    Tap("dump").rows("enc.out", np.ones((2, 3)))
    Path("dump/notes.txt").write_text("mine")
    for _ in range(2):
        subprocess.run(["./my port", SHORT, "dump", "480", "400"], check=True)
    assert Dump(Path("dump")).names == {"enc.mel.in", "prompt.ids", "tokens", "text", "stream.logits_raw.gen1"}
    assert (Dump(Path("dump")).read("prompt.ids").size, Path("dump/text.txt").read_text()) == (39, "ab")
    Tap("dump")
    assert sorted(path.name for path in Path("dump").iterdir()) == [".voxgate-tap", "notes.txt"]


@pytest.fixture(params=["C", "Python"])
def tap_writes(request, tmp_path):
    """A function that has a tap write the prompt, the tokens and the text. It returns any error's message."""
    write_kit(tmp_path)
    if request.param == "C":
        calls = 'voxgate_ids(t, "prompt.ids", &id, 1); voxgate_ids(t, "tokens", &id, 1); voxgate_text(t, "x", 1);'
        code = f'#include "voxgate_tap.h"\nint main() {{ int32_t id = 1; voxgate_tap *t = voxgate_open("d"); {calls} }}'
        (tmp_path / "port.c").write_text(code)
        subprocess.run(["cc", "port.c", "-o", "port"], cwd=tmp_path, check=True)
        command = ["./port"]
    else:
        calls = 't.ids("prompt.ids", 1); t.ids("tokens", 1); t.text("x")'
        command = [sys.executable, "-c", f'import voxgate_tap; t = voxgate_tap.Tap("d"); {calls}']
    return lambda: subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr


@pytest.mark.parametrize("name", ["text.txt", "tokens.json", "prompt.ids.f32"])
def test_a_tap_harms_no_file_that_it_did_not_write(name, tap_writes, tmp_path):
    Tap(tmp_path / "d").rows("notes on", np.ones((1, 1)))
    for mine in (name, "notes", "on.json"):
        (tmp_path / "d" / mine).write_text("mine")
    for _ in range(2):
        assert name in tap_writes() and "no tap wrote it" in tap_writes()
    assert [(tmp_path / "d" / mine).read_text() for mine in (name, "notes", "on.json")] == ["mine"] * 3
    assert not list(tmp_path.glob("d/notes on*"))


def test_gates_that_the_runtime_left_do_not_pass_for_a_ports(tap_writes, tmp_path):
    folder = dumped("2602", tmp_path / "d")
    assert "no tap wrote it" in tap_writes()
    prompt = Dump(folder).read("prompt.ids")
    prompt.tofile(folder / "prompt.ids.f32")  # as a port without a tap would
    (folder / "prompt.ids.json").write_text(f'{{"shape": [{len(prompt)}]}}')
    report = checked("2602", candidate=folder, screen=False)
    assert not report.passed and "voxgate's own runtime wrote" in report.problems[0]


def test_both_taps_keep_the_logits_of_the_default_steps(tmp_path):
    write_kit(tmp_path)
    calls = 'voxgate_tap *t = voxgate_open("c"); for (int n = 0; n < 99; n++) voxgate_logits(t, n, &x, 1);'
    (tmp_path / "port.c").write_text(f'#include "voxgate_tap.h"\nint main() {{ float x = 0; {calls} }}')
    subprocess.run("cc port.c -o port && ./port", shell=True, cwd=tmp_path, check=True)
    tap = Tap(tmp_path / "python")
    for _ in range(99):
        tap.logits([0])
    assert Dump(tmp_path / "c").names == Dump(tmp_path / "python").names == set(map(logits_gate, DEFAULT_STEPS))


def test_the_kit_keeps_a_changed_tap(cli):
    assert cli("kit", ".").status == cli("kit", ".").status == 0
    Path("voxgate_tap.py").write_text("# mine")
    cli("kit", ".").refused("voxgate_tap.py exists")
    assert Path("voxgate_tap.py").read_text() == "# mine"


def test_the_python_tap_appends_from_modules(tmp_path):
    tap, layer, x = Tap(tmp_path, streamed=True, last_step=1), torch.nn.Linear(2, 3).bfloat16(), torch.ones(1, 4, 2)
    tap.input("in", layer)
    tap.output("out", layer)
    outputs = [layer(x.bfloat16()), layer(input=2 * x.bfloat16())]
    for step in range(3):
        tap.logits(np.array([[0, 0], [step, 9]]))
        tap.ids("tokens", 131071 - step)
    dump = Dump(tmp_path)
    assert dump.names == {"in", "out", "tokens", "stream.logits_raw", "stream.logits_raw.gen1"}
    assert np.array_equal(dump.read("out"), torch.cat(outputs, 1)[0].detach().float())
    assert dump.read("in")[:, 0].tolist() == [1] * 4 + [2] * 4
    assert dump.read("stream.logits_raw.gen1").tolist() == [[1, 9]]
    assert dump.read("tokens").ravel().tolist() == [131071, 131070, 131069]


ENDINGS = {
    "exited with status 3": "echo early; echo last words >&2; exit 3",
    "killed by signal 11": "echo last words; kill -SEGV $$",
    "wrote no gates": "echo last words",
    "stopped after 1 s": "echo last words; sleep 60 & echo $! > pid; wait",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_port_that_does_not_finish_fails_with_its_last_lines(ending, cli):
    command = shlex.join(["sh", "-c", ENDINGS[ending], "{audio}", "{dump}"])
    result = cli("check", model("2507"), "--run", command, "--timeout", 1)
    assert result.status == 1 and ending in result.out and "| last words" in result.out
    if Path("pid").exists():
        assert ends_soon(Path("pid").read_text())


def ends_soon(pid):
    for _ in range(200):
        if subprocess.run(["ps", "-o", "stat=", "-p", pid.strip()], capture_output=True).stdout.strip()[:1] in b"Z":
            return True
        time.sleep(0.05)
    return False


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL], ids=lambda number: number.name)
def test_the_port_and_its_children_end_with_the_check(number, tmp_path):
    os.mkfifo(tmp_path / "pid")
    port = shlex.join(["sh", "-c", "sleep 600 & sleep 1; echo $! > pid; wait", "{audio}", "{dump}"])
    command = [sys.executable, "-m", "voxgate", "check", model("2507"), "--audio", SHORT, "--run", port]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: (
            number == signal.SIGKILL or signal.signal(number, signal.SIG_DFL)
        ),  # a shell's & ignores some
    ) as check:
        pid = (tmp_path / "pid").read_text()
        check.send_signal(number)
    assert ends_soon(pid)
    assert number == signal.SIGKILL or not list(tmp_path.glob("voxgate-*"))


def test_a_signal_while_the_port_starts_ends_it_too(monkeypatch):
    started, start = [], subprocess.Popen

    def interrupted(command, **options):
        process = start(command, **options)
        if command[0] == "sleep":
            started.append(process)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.2)
        return process

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    with pytest.raises(SystemExit):
        Child(["sleep", "60"])
    signal.signal(signal.SIGUSR1, before)
    assert started[0].wait(10) == -signal.SIGKILL


def test_a_ports_output_takes_no_room():
    child = Child(["sh", "-c", "test -p /dev/stdout && echo first; yes | head -c 100000000; echo last"])
    assert child.wait() == 0
    lines = child.output()
    assert (lines[0], lines[-1]) == ("first", "last") and len(lines) < 5000


@pytest.mark.parametrize("script", ["exit 1", "touch $1/enc.out.npy", "echo No space left on device; exit 1"])
def test_a_full_disk_is_not_blamed_on_the_port(script, cli, monkeypatch):
    source, usage = model("2507"), shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage if "space" in script else usage._replace(free=0))
    command = shlex.join(["sh", "-c", script, "{audio}", "{dump}"])
    cli("check", source, "--audio", SHORT, "--run", command).refused("is full", "TMPDIR")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--run", "port {audio}"], "needs {audio} and {dump}"),
        (["--run", "port {guff} {audio} {dump}"], "no field {guff}"),
        (["--run", "'port {audio} {dump}"], "cannot be split"),
        (["--run", "./no-such-port {audio} {dump}"], "cannot start ./no-such-port"),
        (["--run", "port {audio} {dump}", "--engine", "transcribe-cpp"], "Give one of them"),
        (["--candidate", ".", "--audio", SHORT, "--thorough"], "needs --run"),
    ],
)
def test_a_bad_command_is_refused(arguments, phrase, cli):
    cli("check", model("2507"), *arguments).refused(phrase)


def test_no_shell_runs_it_and_each_field_is_one_word(cli, tmp_path):
    copy = "import shutil, sys; shutil.copytree('done', sys.argv[1], dirs_exist_ok=True)"
    copy += "; open('args', 'w').write(str(sys.argv[2:]))"
    dumped("2507", tmp_path / "done", request=Request(language="en", max_tokens=32))
    words = ["{dump}", "{audio}", "$(touch x);", "${HOME}", "-l={language}", "{max_tokens}", "{model}"]
    result = cli("check", model("2507"), "--audio", SHORT, "--run", shlex.join([sys.executable, "-c", copy, *words]))
    assert result.status == 0, result
    assert Path("args").read_text().endswith(f"'$(touch x);', '${{HOME}}', '-l=en', '32', '{model('2507')}']")


@pytest.fixture
def port(monkeypatch):
    """Runs the runtime for the command in this process, to spare its start-up."""

    def install(hear=load_audio, patch=lambda *_: None):
        def execute(self, arguments):
            file, audio, dump, *knobs = arguments
            loaded = runtime.load(file)
            request = Request(max_tokens=None if loaded.hp.family.streams else 3)
            if knobs:
                request = Request(stream=True, delay_ms=int(knobs[0]), stream_chunk_ms=int(knobs[1]) // 16)
            with pytest.MonkeyPatch.context() as patcher:
                patch(loaded, patcher)
                runtime.transcribe(loaded, hear(audio), request, dump=Path(dump))
            return 0, []

        monkeypatch.setattr(Command, "_execute", execute)

    return install


@pytest.mark.slow
def test_thorough_finds_what_the_usual_probes_miss(port):
    port(patch=on_new_stream(lambda stream: setattr(stream, "_scales", stream.model.dec.ffn_scales(6))))
    options = {"run": "{gguf} {audio} {dump} {delay_ms} {feed_samples}", "screen": False}
    report = checked("2602", **options)
    assert_passes(report)
    assert any("other delays, odd feed sizes, a clip of exactly 30 s, resampling" in note for note in report.notes)
    report = checked("2602", **options, thorough=True)
    (fault,) = report.faults
    assert (fault.cause, fault.value) == ("ada-stale-delay", 6) and "delay of 80 ms and feeds of 592" in fault.audio
    assert len(report.clips) == 5 and not any("--thorough" in note for note in report.notes)


def test_thorough_finds_a_surplus_chunk_at_exactly_30_s(port):
    port(hear=lambda audio: np.pad(load_audio(audio), (0, 1)))
    (fault,) = checked("2507", run="{gguf} {audio} {dump}", thorough=True, gate=["enc.mel.in"]).faults
    assert (fault.cause, fault.audio) == ("padding-chunk-surplus", "30 s of long.wav")


def by_ffmpeg(samples, rate):
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, resampler = rate, av.AudioResampler("flt", "mono", 16000)
    return np.concatenate([part.to_ndarray()[0] for given in (frame, None) for part in resampler.resample(given)])


def by_short_sinc(samples, rate):
    """Six zero crossings under a Hann window: the least that is called a sinc resampler."""
    at, cutoff = np.arange(len(samples) * 16000 // rate)[:, None] * rate / 16000, 0.99 * 16000 / rate
    taps = at.astype(int) + np.arange(-17, 19)
    turns = ((taps - at) * cutoff).clip(-6, 6)
    return (np.pad(samples, 20)[taps + 20] * cutoff * np.sinc(turns) * np.cos(np.pi * turns / 12) ** 2).sum(1)


def with_a_cutoff_of_11_khz(samples, rate):
    """As for a new rate of 22,050 Hz."""
    spectrum = np.fft.rfft(samples) * (np.fft.rfftfreq(len(samples), 1 / rate) < 11_000)
    return np.fft.irfft(spectrum, 160 * len(samples))[::441] * 160


def by_lines(samples, rate):
    return torch.nn.functional.interpolate(torch.tensor(samples)[None, None], scale_factor=16000 / rate, mode="linear")[
        0, 0
    ].numpy()


UNEXPLAINED = ""
RESAMPLERS = {
    "soxr's worst": (lambda x, rate: soxr.resample(x.mean(1), rate, 16000, "LQ"), None),
    "FFmpeg": (lambda x, rate: by_ffmpeg(x.mean(1), rate), None),
    "a short sinc": (lambda x, rate: by_short_sinc(x.mean(1), rate), None),
    "torch's linear": (lambda x, rate: by_lines(x.mean(1), rate), "resampler-linear"),
    "nearest": (lambda x, rate: x.mean(1)[np.arange(len(x) * 16000 // rate) * rate // 16000], "resampler-nearest"),
    "both channels added": (lambda x, rate: by_ffmpeg(x.sum(1), rate), "channels-summed"),
    "a cutoff of 11 kHz": (lambda x, rate: with_a_cutoff_of_11_khz(x.mean(1), rate), UNEXPLAINED),
    "the left channel": (lambda x, rate: by_ffmpeg(x[:, 0].copy(), rate), "channels-not-averaged"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), list(zip(["2507", "2602"] * 4, RESAMPLERS, strict=True)))
def test_any_good_resampler_passes_and_a_poor_one_is_named(family, name, port):
    resample, cause = RESAMPLERS[name]

    def hear(audio):
        samples, rate = soundfile.read(audio, dtype="float32")
        return samples if rate == 16000 else resample(samples, rate).astype(np.float32)

    port(hear)
    report = checked(family, run="{gguf} {audio} {dump}", thorough=True, gate=["enc.mel.in"], screen=False)
    assert faults_of(report) == [("enc.mel.in", cause or None)] * (cause is not None)
    assert report.passed == (cause is None) and "own-resampler" in accepted_by(report)
