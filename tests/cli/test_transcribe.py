"""Recordings and files as people have them."""

import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr

from tests.helpers import LONG, SHORT, EditedGguf, gguf, wav
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.fixtures.probes import clip_text
from voxgate.request import Request
from voxgate.runtime import layers
from voxgate.support import terminal

SAID = clip_text("short")


def encoded(path, codec, rate, video=False):
    speech = soxr.resample(load_audio(SHORT), 16000, rate)
    with av.open(path, "w") as container:
        picture = container.add_stream("mpeg4", 10, width=64, height=64) if video else None
        track = container.add_stream(codec, rate, layout="stereo", bit_rate=128_000)
        if picture:
            frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
            container.mux(picture.encode(frame) + picture.encode())
        frame = av.AudioFrame.from_ndarray(np.stack([speech, speech]), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(track.encode(frame) + track.encode())


def saved(path, subtype, rate):
    soundfile.write(path, soxr.resample(load_audio(SHORT), 16000, rate), rate, subtype)


RECORDINGS = {
    "44k 24-bit.wav": (saved, "PCM_24", 44100),
    "48k float.wav": (saved, "FLOAT", 48000),
    "lossless.flac": (saved, "PCM_16", 22050),
    "vorbis.ogg": (saved, "VORBIS", 44100),
    "http:ljud å.mp3": (encoded, "libmp3lame", 48000),  # PyAV 19.2 cannot finish writing this one at 44.1 kHz
    "voice.opus": (encoded, "libopus", 48000),
    "memo.m4a": (encoded, "aac", 44100),
    "film.mp4": (encoded, "aac", 48000, True),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_any_container_gives_the_same_words(name, cli, tmp_path):
    write, *arguments = RECORDINGS[name]
    write(tmp_path / name, *arguments)
    found, wanted = load_audio(tmp_path / name), load_audio(SHORT)
    assert 0 <= len(found) - len(wanted) + 1 < 800  # a lossy codec fills its last frame
    assert np.linalg.norm(found[:60_000] - wanted[:60_000]) < 0.2 * np.linalg.norm(wanted)
    assert cli("transcribe", gguf("speaking-2507"), name).out == SAID + "\n"


@pytest.mark.parametrize(
    ("rate", "hz", "kept"), [(8000, 1000, 1), (44100, 3000, 1), (44100, 10000, 0), (48000, 10000, 0)]
)
def test_resampling_keeps_speech_and_folds_nothing(rate, hz, kept, tmp_path):
    found = load_audio(wav(tmp_path / "tone.wav", 0.5 * np.sin(2 * np.pi * hz / rate * np.arange(rate)), rate))
    wanted = kept * 0.5 * np.sin(2 * np.pi * hz / 16000 * np.arange(16000))
    np.testing.assert_allclose(found[500:-500], wanted[500:-500], atol=1e-3)


@pytest.mark.parametrize("channels", [2, 6, 8])
def test_channels_mix_to_their_mean(channels, tmp_path):
    speech = load_audio(SHORT)
    spread = np.pad(speech[:, None], ((0, 0), (channels - 1, 0)))
    np.testing.assert_allclose(load_audio(wav(tmp_path / "one side.wav", spread)), speech / channels, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("raw", [False, True])
def test_a_pipe_is_transcribed_while_it_is_still_open(raw):
    whole = LONG.read_bytes()
    header = b"" if raw else whole[:4] + b"\xff" * 4 + whole[8:40] + b"\xff" * 4  # as a recorder writes it
    command = [
        sys.executable,
        "-m",
        "voxgate",
        "transcribe",
        gguf("speaking-2602"),
        "-",
        "--stream",
        *["--raw-pcm"] * raw,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(header + whole[44:96_044])
        assert select.select([child.stdout], [], [], 120)[0], "no text after three seconds of audio"
        early = child.stdout.read(3)
        assert (early + child.communicate(whole[96_044:])[0]).decode() == clip_text("long") + "\n"


@pytest.mark.parametrize("family", ["2507", "2602"])
def test_bad_recordings_are_named_and_the_rest_go_on(family, cli, tmp_path):
    wav(tmp_path / "empty.wav", np.zeros(0))
    wav(tmp_path / "nan.wav", np.full(8000, np.nan))
    Path("notes.txt").write_text("no audio here")
    Path("raw.pcm").write_bytes(SHORT.read_bytes()[44:])
    causes = {
        "empty.wav": "empty",
        "nan.wav": "NaN",
        "notes.txt": "audio",
        "raw.pcm": "--raw-pcm",
        "gone.wav": "No such",
    }
    result = cli("transcribe", gguf(f"speaking-{family}"), *causes, SHORT)
    assert (result.status, result.out) == (2, f"{SHORT}: {SAID}\n")
    for line, (name, cause) in zip(result.err.splitlines(), causes.items(), strict=False):
        assert line.startswith(f"Error: {name}: ") and cause in line
    assert cli("transcribe", gguf(f"speaking-{family}"), "raw.pcm", "--raw-pcm").out == SAID + "\n"
    cli("check", f"speaking-{family}", "--audio", "nan.wav").refused("nan.wav", "NaN")


def test_a_playlist_cannot_pull_in_other_files(cli, tmp_path):
    wav(tmp_path / "other.wav", load_audio(SHORT))
    Path("list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    cli("transcribe", gguf("speaking-2507"), "list.wav").refused("list.wav")


def foreign(architecture):
    file = EditedGguf(gguf("2507"))
    file.keys = {"general.architecture": architecture, f"{architecture}.block_count": 3}
    return file.write(Path("m.gguf"))


def with_key(ending, value, family="2507"):
    file = EditedGguf(gguf(family))
    file.set(ending, value)
    return file.write(Path("m.gguf"))


@pytest.mark.parametrize(
    ("phrase", "make"),
    [
        ("truncated", lambda: Path("m.gguf").write_bytes(gguf("2507").read_bytes()[:-100])),
        ("truncated", lambda: Path("m.gguf").write_bytes(gguf("2507").read_bytes()[:5000])),
        ("web page", lambda: Path("m.gguf").write_text("\n<!DOCTYPE html><title>404</title>")),
        ("not a GGUF", lambda: Path("m.gguf").write_text("")),
        ("No such file", lambda: None),
        ("another model", lambda: foreign("llama")),
        ("--mmproj", lambda: foreign("clip")),
        ("CrispASR", lambda: foreign("voxtral")),
        ("Upgrade voxgate", lambda: with_key("format_version", 2)),
        ("stt.frontend.window", lambda: with_key("frontend.window", "hann_symmetric")),
    ],
)
def test_a_file_that_cannot_run_says_what_it_is(phrase, make, cli):
    make()
    cli("transcribe", "m.gguf", SHORT).refused("m.gguf", phrase)


def test_controls_that_a_model_lacks(cli):
    for option in (["--language", "en"], ["--prompt", "Why?"], ["--translate"], ["--target-language", "fr"]):
        cli("transcribe", gguf("2602"), SHORT, *option).refused("no such control", option[0])
    for delay in (0, 100, 1280):
        cli("transcribe", gguf("2602"), SHORT, "--delay-ms", delay).refused(f"no delay of {delay} ms")
    cli("transcribe", gguf("2507"), SHORT, "--stream").refused("no such control", "--stream")
    cli("transcribe", gguf("2507"), SHORT, "--format", "srt").refused("no timestamps")
    cli("transcribe", gguf("2507"), SHORT, "--language", "english").refused("not a language code")


@pytest.mark.parametrize("family", ["2507", "2602"])
def test_audio_past_the_context_is_refused_before_any_work(family, cli, monkeypatch):
    file = with_key("decoder.max_position_embeddings", 400, family)
    monkeypatch.setattr(layers.Stem, "forward", None)
    cli("transcribe", file, LONG).refused("long.wav", "past the model's context")


def stop(cli, *arguments):
    result = cli("transcribe", *arguments, "--format", "json")
    found = json.loads(result.out)
    assert f"cut short ({found['stop_reason']})" in result.err
    return found["stop_reason"], len(found["tokens"])


def test_a_cut_is_never_silent(cli, monkeypatch):
    assert stop(cli, gguf("2507"), SHORT, "--max-tokens", 5) == ("max_tokens", 5)
    assert stop(cli, gguf("2602"), SHORT, "--max-tokens", 5) == ("max_tokens", 5)
    assert stop(cli, with_key("decoder.max_position_embeddings", 390), SHORT) == ("context", 10)
    counter = iter(range(1000, 4000))
    monkeypatch.setattr("voxgate.runtime.model.Decoder.pick", lambda *_: [next(counter)])
    assert [stop(cli, gguf("2507"), clip) for clip in (SHORT, LONG)] == [("budget", 163), ("budget", 890)]
    monkeypatch.setattr("voxgate.runtime.model.Decoder.pick", lambda *_: [1000 + next(counter) % 7])
    assert stop(cli, gguf("2507"), LONG) == ("repetition", 256)


def test_a_stream_of_unknown_length_stops_at_the_context(cli):
    loaded = runtime.load(with_key("decoder.max_position_embeddings", 100, "2602"))
    found = runtime.transcribe(loaded, iter([load_audio(LONG)]))
    assert (found.stop_reason, len(found.prompt + found.tokens)) == ("context", 100)


@pytest.mark.parametrize("family", ["2507", "2602"])
def test_a_short_request_after_a_long_one_is_as_if_fresh(family):
    def run(loaded, clip):
        return runtime.transcribe(loaded, load_audio(clip), Request(max_tokens=40))

    used = runtime.load(gguf(family))
    run(used, LONG)
    assert run(used, SHORT) == run(runtime.load(gguf(family)), SHORT)


def test_a_long_prompt_is_read_in_pieces_with_no_logits_for_it(monkeypatch):
    loaded, masks, heads = runtime.load(gguf("2507")), [], []
    attend = layers.attend
    monkeypatch.setattr(layers, "attend", lambda *args: masks.append(args[3]) or attend(*args))
    loaded.dec.logits_raw.register_forward_hook(lambda _, inputs, logits: heads.append(len(logits)))
    runtime.transcribe(loaded, np.tile(load_audio(LONG), 4), Request(max_tokens=2))
    assert (max(len(mask) for mask in masks if mask is not None), heads) == (512, [1, 1])


def test_progress_and_speed_go_to_stderr(cli, monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 0)
    result = cli("transcribe", gguf("speaking-2602"), LONG, "--stream", "--stream-chunk-ms", 5000)
    assert result.out == clip_text("long") + "\n"
    assert "Transcribing: 10 of 33 s of audio" in result.err and "times real time" in result.err


def test_a_dump_replaces_its_own_gates_and_spares_anyone_elses(cli):
    assert cli("transcribe", gguf("2507"), SHORT, "--dump", "d", "--max-tokens", 9).status == 0
    assert cli("transcribe", gguf("2507"), SHORT, "--dump", "d", "--max-tokens", 2).status == 0
    assert not list(Path("d").glob("*gen8*"))
    np.save("d/mine.npy", np.ones(3))
    cli("transcribe", gguf("2507"), SHORT, "--dump", "d").refused("already holds mine")
    assert Path("d/mine.npy").exists() and Path("d/tokens.f32").exists()


def test_a_file_larger_than_memory_loads(tmp_path):
    sparse = shutil.copy(gguf("speaking-2602"), tmp_path / "huge.gguf")
    os.truncate(sparse, 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    assert runtime.transcribe(runtime.load(sparse), load_audio(SHORT)).text.startswith("Every gate holds")
