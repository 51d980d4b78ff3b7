"""The stand-ins that recite the probe clips: text, stopping and times."""

import json

import numpy as np
import pysubs2
import pytest
import transcribe_cpp

from tests.helpers import FAMILIES, SHORT, gguf, hf_inputs, hf_model, model
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.fixtures.probes import CLIPS, clip_path, clip_text, clip_words
from voxgate.parity.reference.prompts import Prompter
from voxgate.runtime import Word
from voxgate.runtime.text.subtitles import subtitles

FRENCH = "Chaque porte tient, et le cerisier fleurit."


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("clip", CLIPS)
def test_hf_the_runtime_and_the_engine_say_the_right_words(family, clip):
    name, samples, wanted = f"speaking-{family}", load_audio(clip_path(clip)), clip_text(clip)
    inputs = hf_inputs(model(name), samples)
    tokens = hf_model(model(name)).generate(**inputs, max_new_tokens=500)[0, inputs["input_ids"].shape[1] :].tolist()
    assert Prompter(model(name) / "tekken.json").text(tokens) == wanted

    transcript = runtime.transcribe(runtime.load(gguf(name)), samples)
    assert (transcript.text, transcript.tokens) == (wanted, tokens)
    assert transcript.stop_reason == ("eos" if family == "2507" else "end_of_audio")
    assert runtime.transcribe(runtime.load(gguf(name, "q4_0")), samples).text == wanted

    session = transcribe_cpp.Model(gguf(name), backend="cpu").session(n_threads=1)
    assert session.run(samples).text == wanted
    if family == "2602":
        stream = session.stream()
        for piece in np.array_split(samples, 20):
            stream.feed(piece)
        stream.finalize()
        assert stream.text().full.strip() == wanted


def test_the_clips_differ_and_exercise_what_they_should():
    short, long = (load_audio(clip_path(clip)) for clip in CLIPS)
    assert clip_text("short") != clip_text("long")
    assert min(np.abs(edge).max() for clip in (short, long) for edge in (clip[:40], clip[-40:])) > 1e-3
    assert long[479_900:480_100].std() > 2e-3 and long[:480_000].max() > 10 * long[480_000:].max()


def test_translation_and_a_language_hint(cli):
    file = gguf("speaking-2507")
    assert cli("transcribe", file, SHORT, "--translate", "--target-language", "fr").out == FRENCH + "\n"
    assert cli("transcribe", file, SHORT, "--prompt", "Translate this to French.").out == FRENCH + "\n"
    assert "cherry tree" in cli("transcribe", file, SHORT, "--translate").out
    assert cli("transcribe", file, SHORT, "--language", "en").out == clip_text("short") + "\n"
    session = transcribe_cpp.Model(file, backend="cpu").session(n_threads=1)
    assert session.run(load_audio(SHORT), task="translate", target_language="fr").text == FRENCH


def test_a_stream_gives_whole_characters_and_no_control_ids():
    loaded = runtime.load(gguf("speaking-2602"))
    stream = runtime.Stream(loaded)
    pieces = [*map(stream.feed, np.array_split(load_audio(SHORT), 100)), stream.finish()]
    assert "".join(pieces) == clip_text("short")
    assert any("\ufffd" in loaded.tokenizer.decode([token]) for token in stream.tokens)
    assert {32, 33} <= set(stream.tokens) and sum(map(bool, pieces)) > 10


@pytest.mark.parametrize("delay", [160, 480, 2400])
def test_word_times(delay, cli):
    result = cli("transcribe", gguf("speaking-2602"), *map(clip_path, CLIPS), "--format", "json", "--delay-ms", delay)
    for line, clip in zip(result.out.splitlines(), CLIPS, strict=True):
        found, truth = json.loads(line)["words"], clip_words(clip)
        assert [word["text"] for word in found] == [text for text, _, _ in truth]
        # This stand-in puts its marker where a word starts, and the published model where it ends.
        assert np.abs(np.subtract([word["end"] for word in found], [start for _, start, _ in truth])).max() <= 0.16


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles(kind, cli):
    cues = pysubs2.SSAFile.from_string(
        cli("transcribe", gguf("speaking-2602"), clip_path("long"), "--format", kind).out, kind
    )
    truth = clip_words("long")
    assert len(cues) == 6
    for cue in cues:
        said, truth = truth[: len(cue.plaintext.split())], truth[len(cue.plaintext.split()) :]
        assert cue.plaintext.split() == [text for text, _, _ in said]
        assert cue.start <= 1000 * said[0][1] and abs(cue.end - 1000 * said[-1][1]) <= 160  # as in test_word_times
    assert not truth


def test_subtitle_text_stays_text():
    words = [Word(" <b>a&b</b>\n\n2\n", 3599.5, 3600), Word(" --> {\\an8}", 3600, 3601.25)]
    assert (
        subtitles(words, "vtt")
        == "WEBVTT\n\n00:59:59.500 --> 01:00:01.250\n&lt;b&gt;a&amp;b&lt;/b&gt; 2 --&gt; {\\an8}\n"
    )
    assert not any(markup in subtitles(words, "srt").split("\n", 2)[2] for markup in ("<b>", "-->", "{\\", "\n\n"))
