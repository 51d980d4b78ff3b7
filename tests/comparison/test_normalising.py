"""What counts as a changed word, in each script of both families' languages, and in Thai and Turkish."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxgate.comparison.normalising import AGAINST_SOURCE, against_references
from voxgate.comparison.rates import Errors
from voxgate.comparison.scoring import _outcome
from voxgate.comparison.tasks import Heard, Said
from voxgate.request import Request

# A text, the same words written otherwise, a text with other words, and how many of how many words those change.
SCRIPTS = {
    "Latin, English": ("We're here, Sam.", "we’re here — SAM", "Were here, Sam.", (2, 4)),
    "Latin, French": ("Où est l'été ?", unicodedata.normalize("NFD", "où est l’été"), "Ou est l'été ?", (1, 4)),
    "Latin, German": ("Die Maße, bitte.", "„die Maße“ bitte", "Die Masse, bitte.", (1, 3)),
    "Latin, Turkish": ("İstanbul'da Işık sır.", "istanbul’da ışık SIR", "İstanbul'da ışık sir.", (1, 4)),
    "Cyrillic": ("Мой дом.", unicodedata.normalize("NFD", "«мой ДОМ»"), "Мои дом.", (1, 2)),
    "Devanagari": ("मेरा बेटा", "मेरा, बे\u200dटा।", "मेरी बेटी", (2, 2)),
    "Arabic": ("كتب الولد؟", "كَتَبَ الوَلَـــدُ", "كتبت الولد؟", (1, 2)),
    "Han": ("我想买书。", "我 想 买 书", "我想卖书。", (1, 4)),
    "Kana": ("かきとビール", "かき と ﾋﾞｰﾙ。", "かぎとビル", (2, 6)),
    "Hangul": ("밤에 가요.", unicodedata.normalize("NFD", "밤에 가요!"), "방에 가요.", (1, 2)),
    "Thai": ("กินข้าว", "กิน ข้าว", "กินข่าว", (1, 5)),
}
CHANGES = [
    ("He said (yes) twice", "He said (no) twice"),
    ("It is [red]", "It is [blue]"),
    ("a <b> c", "a <d> c"),
    ("It is -5 outside", "It is 5 outside"),
    ("It is −$5", "It is $5"),
    ("气温-5度", "气温5度"),
    ("Pay $5", "Pay €5"),
    ("Pay ₹5", "Pay 5"),
    ("Up 5%", "Up 5"),
    ("2 + 2", "2 × 2"),
    ("Take 1.5 mg", "Take 1,5 mg"),
    ("Take .5 mg", "Take 5 mg"),
    ("C# code", "C code"),
    ("Um, yes", "Yes"),
    ("عَلِمَ", "عَلَّمَ"),
]


def errors(wanted, found, normaliser=AGAINST_SOURCE):
    return Errors.between(*normaliser.apply(wanted, found))


@pytest.mark.parametrize("normaliser", [AGAINST_SOURCE, against_references(Request())], ids=["source", "references"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_spelling_counts_and_style_does_not(script, normaliser):
    text, restyled, changed, counts = SCRIPTS[script]
    for same in (errors(text, restyled, normaliser), errors(restyled, text, normaliser)):
        assert (same.wrong_words, same.wrong_characters) == (0, 0)
    found = errors(text, changed, normaliser)
    assert (found.wrong_words, found.words) == counts


@pytest.mark.parametrize(("wanted", "found"), CHANGES)
def test_against_the_source_every_change_counts(wanted, found):
    assert errors(wanted, found).wrong_words == errors(found, wanted).wrong_words == 1


def test_a_script_without_spaces_gets_none_in_its_characters():
    assert errors("我想 买 a book", "我想卖 a book") == Errors(1, 5, 1, len("我想买a book"))


def test_references_may_hold_annotations_and_english_ones_numbers():
    assert not errors("[noise] oui <unk>", "Oui.", against_references(Request())).wrong_words
    assert not errors("I won’t pay five dollars", "I will not pay $5.", against_references(Request("en"))).wrong_words


@pytest.mark.parametrize("loop", ["!" * 40, " ..." * 20, " (yes)" * 10, " [Music]" * 10])
def test_a_loop_is_found_in_the_raw_text(loop):
    own = Heard("Hello.", [], "eos", 1, False, [], None)
    outcome = _outcome("a.wav", own, Said("Hello." + loop, "eos", 0, None))
    assert outcome.loops and outcome.errors.wrong_words


@given(st.text(), st.text())
def test_any_text_equals_itself_and_errors_go_both_ways(one, other):
    assert not errors(one, one).wrong_words
    assert errors(one, other).wrong_words == errors(other, one).wrong_words
