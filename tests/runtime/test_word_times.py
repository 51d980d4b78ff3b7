"""Word times and cues, on ids scripted as the published model emits them."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from tests.helpers import gguf
from voxgate import runtime
from voxgate.model.vocabulary import STREAMING_PAD, STREAMING_WORD
from voxgate.runtime import Word
from voxgate.runtime.text.subtitles import subtitles
from voxgate.runtime.text.tokenizer import Tokenizer
from voxgate.runtime.text.word_times import timed_words


class Pieces(Tokenizer):
    """A vocabulary of whatever pieces a script uses."""

    def __init__(self):
        self.pieces = [b""] * 1000

    def piece(self, token):
        return self.pieces[token]


def timed(script, seconds):
    """`script` gives, for the position of each marker, the pieces that follow it."""
    tokenizer, tokens = Pieces(), []
    for position, pieces in script.items():
        tokens += [STREAMING_PAD] * (position - len(tokens)) + [STREAMING_WORD]
        tokens += range(len(tokenizer.pieces), len(tokenizer.pieces) + len(pieces))
        tokenizer.pieces += [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
    return timed_words(tokens, tokenizer, seconds)


def cues(text):
    words = [Word(f" {word}", n / 10, (n + 1) / 10) for n, word in enumerate(text.split(" "))]
    return [cue.split("\n", 1)[1].strip() for cue in subtitles(words, "vtt").split("\n\n")[1:]]


def test_a_marker_ends_its_words():
    """These markers are those of a real run. Which two words shared one there is not known."""
    pieces = [" The"], [" quick"], [" brown"], [" fo", "x"], [" jumps"], [" over"], [" the", " lazy"], [" dog", "."]
    words = timed(dict(zip((2, 6, 10, 15, 20, 24, 30, 35), pieces, strict=True)), 2.79)
    assert [word.text for word in words] == [
        f" {word}" for word in ["The", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog."]
    ]
    assert [word.end for word in words if word.text != " the"] == [0.24, 0.56, 0.88, 1.28, 1.68, 2.0, 2.48, 2.79]
    assert words[0].start == 0 and all(one.end == other.start for one, other in pairwise(words))
    assert min(word.end - word.start for word in words) > 0.2


def test_a_word_after_a_pause_starts_shortly_before_its_end():
    first, second = timed({4: [" Yes"], 99: [" indeed"]}, 10)
    assert (first.start, first.end, second.start, second.end) == (0, 0.4, 7.36, 8)


def test_markers_part_words_without_spaces_and_late_punctuation_takes_no_time():
    cherry = "桜".encode()
    words = timed({4: ["「", cherry[:2], cherry[2:]], 9: ["花"], 40: ["」。"]}, 10)
    assert [(word.text, word.end) for word in words] == [("「桜", 0.4), ("花」。", 0.8)]


def test_words_whose_markers_come_after_the_audio_still_take_time():
    words = timed({9: [" a"], 14: [" b"], 17: [" c"]}, 1)
    assert [(word.start, word.end) for word in words[1:]] == [(0.8, 0.9), (0.9, 1)]


@pytest.fixture(scope="module")
def tekken():
    return runtime.load(gguf("speaking-2602")).tokenizer


@given(
    st.lists(st.sampled_from([STREAMING_PAD] * 3 + [STREAMING_WORD, 1032]) | st.integers(1000, 2000)), st.floats(0.1, 9)
)
def test_any_tokens_give_their_text_in_ordered_words(tekken, tokens, seconds):
    tokens = [*tokens, 1046]  # a full stop, so that no character is left unfinished
    words = timed_words(tokens, tekken, seconds)
    assert "".join(word.text for word in words) == tekken.decode(tokens)
    times = [0, *(time for word in words for time in (word.start, word.end)), seconds]
    assert all(earlier <= later + 0.0011 for earlier, later in pairwise(times))


@pytest.mark.parametrize(
    "sentences",
    [
        ["वह घर गया।", "फिर सो गया।"],
        ["كيف حالك؟", "أنا بخير."],
        ["Ask Dr. Lee or J. Smith.", "So did I.", "Then the U.S. Army came."],
        ['He said "Go."', "We left."],
    ],
)
def test_a_cue_ends_with_its_sentence(sentences):
    assert cues(" ".join(sentences)) == sentences


def test_a_line_is_measured_by_its_width_on_screen():
    (chinese,) = cues("今天天气很好" * 6)
    assert list(map(cell_len, chinese.splitlines())) == [40, 32]
    hindi = " ".join(["हैं"] * 15)  # 59 code points, most of which take no room
    assert cues(hindi) == [hindi]
