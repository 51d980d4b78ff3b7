"""Damaged and unusual recordings, judged by their samples and times: the stand-ins recite on anything."""

import json
import os
import threading
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch

from tests.helpers import LONG, SHORT, gguf, wav
from voxgate import runtime
from voxgate.audio import load_audio, open_audio
from voxgate.errors import VoxgateError
from voxgate.fixtures.probes import clip_text
from voxgate.model.vocabulary import STREAMING_PAD
from voxgate.runtime import batch
from voxgate.runtime.text.subtitles import subtitles
from voxgate.runtime.text.word_times import timed_words
from voxgate.runtime.transcribe import transcribing

RATE = 16000
CODECS = {
    **dict.fromkeys(["m4a", "mp4", "mov", "aac"], "aac"),
    **dict.fromkeys(["opus", "mka", "webm"], "libopus"),
    **{"mp3": "libmp3lame", "ts": "mp2", "flac": "flac", "mkv": "flac", "wav": "pcm_s16le", "aiff": "pcm_s16be"},
}
# A sweep, so that every stretch of it tells its own time.
SWEEP = (0.3 * np.sin(2 * np.pi * (200 + 50 * (t := np.arange(12 * RATE) / RATE)) * t)).astype(np.float32)


def encoded(path, *tracks, default=None, shift=lambda seconds: 0, picture=False, title="a title"):
    """Each track is [samples] or [samples, channels]. `shift` moves the timestamps from a time on."""
    with av.open(path, "w") as container:
        container.metadata["title"] = title
        film = container.add_stream("mpeg4", 25, width=64, height=64) if picture else None
        layouts = ["stereo" if track.ndim > 1 else "mono" for track in tracks]
        streams = [container.add_stream(CODECS[path.suffix[1:]], 48000, layout=layout) for layout in layouts]
        for n, stream in enumerate(streams):
            stream.codec_context.bit_rate = 64000
            stream.disposition = av.stream.Disposition.default.value * (n == default)
        if film:
            for n in range(10):
                frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
                frame.pts = n
                container.mux(film.encode(frame))
            container.mux(film.encode())
        for stream, track, layout in zip(streams, tracks, layouts, strict=True):
            planes = np.ascontiguousarray(np.atleast_2d(soxr.resample(track, RATE, 48000).T))
            packets = []
            for start in range(0, planes.shape[1], 4800):
                frame = av.AudioFrame.from_ndarray(planes[:, start : start + 4800].copy(), "fltp", layout)
                frame.sample_rate, frame.pts, frame.time_base = 48000, start, Fraction(1, 48000)
                packets += stream.encode(frame)
            for packet in packets + stream.encode():
                if packet.pts is not None:
                    packet.pts = packet.dts = packet.pts + round(
                        shift(packet.pts * packet.time_base) / packet.time_base
                    )
                container.mux(packet)
    return path


def heard(path, **options):
    with open_audio(path, **options) as audio:
        return np.concatenate(list(audio)), " ".join(audio.warnings)


def time_of(samples, at):
    """Where in the sweep the quarter of a second at this time comes from."""
    spectrum = np.abs(np.fft.rfft(samples[int(at * RATE) :][: RATE // 4] * np.hanning(RATE // 4), 4 * RATE))
    return (spectrum.argmax() / 4 - 200) / 100 - 0.125


def on_time(samples, at, expected=None, within=0.1):
    return abs(time_of(samples, at) - (at if expected is None else expected)) < within


@pytest.mark.parametrize("kind", CODECS)
def test_a_whole_file_gets_no_warning(kind, tmp_path):
    samples, warnings = heard(encoded(tmp_path / f"a.{kind}", SWEEP))
    assert (warnings, round(len(samples) / RATE, 1), on_time(samples, 11)) == ("", 12, True)


@pytest.mark.parametrize("kind", ["wav", "mp3", "flac", "m4a"])
def test_a_tag_in_another_encoding_is_ignored(kind, tmp_path):
    path = encoded(tmp_path / f"a.{kind}", SWEEP, title="Cafe noir")
    clean = load_audio(path)
    assert b"Cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe", b"Caf\xe9"))
    assert np.array_equal(load_audio(path), clean)


def test_files_without_a_byte_are_named_and_the_rest_go_on(cli):
    names = ["zero.mp3", "zero.wav", "zero.m4a"]
    for name in names:
        Path(name).touch()
    result = cli("transcribe", gguf("speaking-2507"), *names, SHORT)
    assert (result.status, result.out) == (2, f"{SHORT}: {clip_text('short')}\n")
    errors = [line for line in result.err.splitlines() if line.startswith("Error: ")]
    assert errors[:3] == [f"Error: {name}: the file is empty" for name in names]


def test_no_failure_stops_a_batch(cli, monkeypatch):
    def failing(model, audio, *rest):
        return 1 / 0 if audio.seconds > 9 else transcribing(model, audio, *rest)

    monkeypatch.setattr(batch, "transcribing", failing)
    result = cli("transcribe", gguf("speaking-2602"), LONG, SHORT)
    assert (result.status, result.out) == (2, f"{SHORT}: {clip_text('short')}\n")
    assert f"Error: {LONG}: ZeroDivisionError" in result.err


@pytest.mark.parametrize("kind", ["mp3", "aac", "opus", "ts", "mka"])
def test_joined_files_give_both_halves(kind, tmp_path):
    path = encoded(tmp_path / f"a.{kind}", SWEEP)
    path.write_bytes(path.read_bytes() * 2)
    samples, warnings = heard(path)
    assert (warnings, on_time(samples, 11), on_time(samples, 23, 11, within=0.15)) == ("", True, True)


# In MPEG-TS, 512 bytes take one frame of 24 ms and leave no error, which passes for jitter.
SMALLEST_HOLES = {"m4a": 512, "mp3": 512, "mka": 512, "flac": 512, "opus": 512, "ts": 1000}


@pytest.mark.parametrize(("kind", "size"), [*SMALLEST_HOLES.items(), *((kind, 8000) for kind in SMALLEST_HOLES)])
def test_a_hole_is_silence_and_moves_nothing(kind, size, tmp_path):
    path = encoded(tmp_path / f"a.{kind}", SWEEP)
    content = bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 4 + size] = bytes(size)
    path.write_bytes(content)
    samples, warnings = heard(path)
    lost, _, _, at = warnings.partition("heard as silence: ")[2].split()[:4]
    assert on_time(samples, 1) and on_time(samples, 11)
    assert 1.5 < float(at) < 4 and np.abs(samples[int((float(at) + float(lost) / 2) * RATE) :][:50]).max() < 0.01


def test_a_hole_in_bare_aac_is_sized_though_it_cannot_be_placed(tmp_path):
    path = encoded(tmp_path / "a.aac", SWEEP)
    content = path.read_bytes()
    path.write_bytes(content[:30000] + bytes(len(content) // 6) + content[30000 + len(content) // 6 :])
    assert "About 2.0 s more were unreadable" in heard(path)[1]


@pytest.mark.parametrize("kind", ["wav", "aiff", "mp3", "mka", "flac", "opus", "aac"])
def test_a_cut_file_gives_what_is_there_and_says_so(kind, tmp_path):
    path = encoded(tmp_path / f"a.{kind}", SWEEP)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    samples, warnings = heard(path)
    assert 6 < len(samples) / RATE < 9 and on_time(samples, 5.5)
    assert float(warnings.removeprefix("The audio ends at ").split()[0]) == pytest.approx(len(samples) / RATE, abs=0.01)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_recorders_placeholder_size_gets_no_warning(size, tmp_path):
    whole, stated = SHORT.read_bytes(), size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(whole[:4] + stated + whole[8:40] + stated + whole[44:])
    samples, warnings = heard(tmp_path / "a.wav")
    assert (warnings, np.array_equal(samples, load_audio(SHORT))) == ("", True)


@pytest.mark.parametrize("kind", ["mp4", "mov", "mkv", "ts"])
def test_times_follow_the_containers_clock(kind, cli, tmp_path):
    path = encoded(tmp_path / f"a.{kind}", load_audio(SHORT), shift=lambda _: 5, picture=True)
    found = json.loads(cli("transcribe", gguf("speaking-2602"), path, "--format", "json").out)
    assert (found["words"][0]["start"], found["warnings"]) == (pytest.approx(5, abs=0.05), [])


@pytest.mark.parametrize("kind", ["mkv", "webm", "ts"])
def test_a_gap_in_the_timestamps_is_silence(kind, tmp_path):
    samples, warnings = heard(encoded(tmp_path / f"a.{kind}", SWEEP, shift=lambda seconds: 5 * (seconds > 4)))
    assert (round(len(samples) / RATE, 1), on_time(samples, 3), on_time(samples, 15, 10)) == (17, True, True)
    assert "5.00 s at 4." in warnings and not samples[5 * RATE : 8 * RATE].any()


@pytest.mark.parametrize("kind", ["mkv", "webm", "mp4"])
def test_the_default_track_is_heard_and_the_others_are_mentioned(kind, cli, tmp_path):
    path = encoded(tmp_path / f"a.{kind}", 0 * SWEEP[:RATE], SWEEP[: 2 * RATE], default=1)
    samples, warnings = heard(path)
    assert on_time(samples, 1) and "2 audio tracks, and this is track 2" in warnings and "ends" not in warnings
    found = json.loads(cli("transcribe", gguf("speaking-2602"), path, "--track", 1, "--format", "json").out)
    assert found["warnings"] == ["The audio is silent, so any text is invented."]
    cli("transcribe", gguf("speaking-2602"), path, "--track", 3).refused(path, "no audio track 3")


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "m4a"])
def test_channels_that_cancel_are_reported(kind, cli, tmp_path):
    path = encoded(tmp_path / f"a.{kind}", np.stack([SWEEP, -SWEEP], axis=1)[: 2 * RATE])
    result = cli("transcribe", gguf("speaking-2602"), path, "--format", "json")
    assert "--channel" in json.loads(result.out)["warnings"][0] and f"{path}: The channels cancel" in result.err
    samples, warnings = heard(path, channel=2)
    assert (warnings, on_time(samples, 1)) == ("", True)
    cli("transcribe", gguf("speaking-2602"), path, "--channel", 3).refused(path, "no channel 3")


def test_raw_pcm_is_refused_on_a_container_and_advised_only_for_samples(cli, tmp_path):
    for kind in ("wav", "mp3", "aac", "m4a", "opus", "mkv"):
        path = encoded(tmp_path / f"a.{kind}", SWEEP[:RATE])
        cli("transcribe", gguf("speaking-2602"), path, "--raw-pcm").refused(path, "Leave out --raw-pcm")
    Path("cut.m4a").write_bytes(Path("a.m4a").read_bytes()[:3000])
    Path("notes.wav").write_text("no audio here")
    for name in ("cut.m4a", "notes.wav"):
        result = cli("transcribe", gguf("speaking-2602"), name)
        result.refused(name, "not audio")
        assert "--raw-pcm" not in result.err


@pytest.mark.parametrize("seed", range(8))
def test_bare_samples_are_never_taken_for_a_damaged_mp3(seed, tmp_path):
    generator = np.random.default_rng(seed)
    quiet = generator.normal(0, 3**seed / 9, 3 * RATE).astype("<i2")  # -1 reads as a sync word
    (tmp_path / "samples").write_bytes(quiet.tobytes() + SHORT.read_bytes()[44:])
    with pytest.raises(VoxgateError, match="need --raw-pcm"):
        load_audio(tmp_path / "samples")


def test_an_m4a_on_a_pipe_is_told_to_give_its_path(tmp_path):
    content = encoded(tmp_path / "a.m4a", SWEEP).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    with pytest.raises(VoxgateError, match="Give its path"):
        load_audio(pipe)


def test_an_error_is_blamed_on_what_caused_it(cli):
    Path("file").touch()
    for result, cause in (
        (cli("transcribe", gguf("2602"), SHORT, "--dump", "file/d"), "file/d"),
        (cli("transcribe", gguf("2507"), SHORT, "--prompt", "q7 " * 70000), "--prompt is too long"),
    ):
        result.refused(cause)
        assert SHORT.name not in result.err


def test_a_name_cannot_forge_a_line(cli):
    soundfile.write("a\nb.wav: forged.wav", load_audio(SHORT), RATE)
    result = cli("transcribe", gguf("speaking-2602"), "a\nb.wav: forged.wav", "c\nError: d")
    assert result.out == f"a\\nb.wav: forged.wav: {clip_text('short')}\n" and len(result.err.splitlines()) == 2


@pytest.mark.parametrize("family", ["2507", "2602"])
def test_silence_is_reported(family, cli, tmp_path):
    assert "is silent" in cli("transcribe", gguf(f"speaking-{family}"), wav(tmp_path / "a.wav", np.zeros(RATE))).err
    assert runtime.transcribe(runtime.load(gguf(f"speaking-{family}")), load_audio(SHORT) / 100).warnings == []


def test_sound_without_text_is_reported():
    loaded, pad = runtime.load(gguf("speaking-2602")), torch.tensor([STREAMING_PAD])
    loaded.dec.logits_raw.register_forward_hook(lambda _, x, logits: logits.index_fill(1, pad, 1e9))
    assert runtime.transcribe(loaded, np.tile(SWEEP, 2)).warnings == ["There is sound but no text from 0 s to 24 s."]
    assert runtime.transcribe(loaded, np.concatenate([SWEEP, 0 * SWEEP])).warnings == []


def test_a_long_pause_breaks_a_cue_without_a_word_marker():
    tokenizer, pause = runtime.load(gguf("speaking-2602")).tokenizer, [STREAMING_PAD] * 50
    tokens = [*tokenizer.encode("桜"), *pause, *tokenizer.encode("花"), *pause, *tokenizer.encode("。")]
    cues = subtitles(timed_words(tokens, tokenizer, 10), "vtt").split("\n\n")[1:]
    assert [(cue[:8], cue[17:25], cue.split()[-1]) for cue in cues] == [
        ("00:00:00", "00:00:00", "桜"),
        ("00:00:04", "00:00:04", "花。"),
    ]


@pytest.mark.parametrize("family", ["2507", "2602"])
def test_float_samples_on_the_scale_of_integers_are_reported(family, tmp_path):
    loaded, loud = runtime.load(gguf(f"speaking-{family}")), load_audio(SHORT)[:RATE] * 32768
    with open_audio(wav(tmp_path / "loud.wav", loud)) as audio:
        for given in (loud, audio):
            (warning,) = (one for one in runtime.transcribe(loaded, given).warnings if "cut short" not in one)
            assert "far outside -1 to 1" in warning
    assert heard(tmp_path / "loud.wav")[1] == warning
    assert heard(wav(tmp_path / "hot.wav", 1.5 * loud / np.abs(loud).max()))[1] == ""
