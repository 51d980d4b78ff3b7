"""From two transcripts to the words on which they are compared.

Case, punctuation and the way a script is spaced do not count. Everything that can tell two words apart does: combining
vowels and tones, signs, currencies, decimal points, and what stands in brackets.
"""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import regex

from voxgate.request import Request

_VARIANTS = str.maketrans({**dict.fromkeys("’‘ʼ`´", "'"), **dict.fromkeys("−–", "-"), "\N{ARABIC TATWEEL}": None})
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]")
# These scripts put no space between words, so each of their characters counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_UNSPACED_LETTER = regex.compile(rf"(?=\p{{L}}){_UNSPACED}\p{{M}}*")
_ADDED_SPACE = regex.compile(rf"(?<={_UNSPACED}) | (?={_UNSPACED})")
_WORD = regex.compile(
    r"""
    (?: [\p{L}\p{M}\p{N}] | (?<=\d) [.,:/٫] (?=\d) )+    # with the marks inside a number
    | [\p{S}%‰٪&@\#§]                                    # a sign that is spoken
    | (?<![\w.-]) [-.] (?=\p{Sc}?\d)                     # a minus, or the point of .5
    """,
    regex.VERBOSE,
)
_OPTIONAL_VOWELS = regex.compile("[\u064b-\u0652\u0670\u05b0-\u05bc\u05c1\u05c2]")  # of Arabic and Hebrew
_ANNOTATION = regex.compile(r"\[[^][]*\]|<[^<>]*>")  # such as [noise] and <unk>
Pair = tuple[str, str]


def _words(text: str) -> list[str]:
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text.translate(_VARIANTS)))
    return _WORD.findall(_UNSPACED_LETTER.sub(r" \g<0> ", plain))


def _lower(word: str) -> str:
    return word.replace("İ", "i").lower()


def _lower_case_words(wanted: str, found: str) -> list[list[str]]:
    """A capital I is Turkish's dotless one where that gives a word that one of the texts has."""
    texts = _words(wanted), _words(found)
    known = {_lower(word) for words in texts for word in words}

    def lower(word: str) -> str:
        turkish = _lower(word.replace("I", "ı"))
        return turkish if turkish in known else _lower(word)

    return [list(map(lower, words)) for words in texts]


def _unvowelled(word: str) -> str:
    return _OPTIONAL_VOWELS.sub("", word)


def _joined(words: list[str], keep_vowels: frozenset[str] = frozenset()) -> str:
    spelled = (word if _unvowelled(word) in keep_vowels else _unvowelled(word) for word in words)
    return " ".join(filter(None, spelled))


def _every_word(wanted: str, found: str) -> Pair:
    """Optional vowel marks count on a word only if both texts write them there."""
    old, new = _lower_case_words(wanted, found)
    in_old, in_new = (frozenset(map(_unvowelled, filter(_OPTIONAL_VOWELS.search, words))) for words in (old, new))
    return _joined(old, in_old & in_new), _joined(new, in_old & in_new)


def _spoken_words(wanted: str, found: str) -> Pair:
    """A person notes sounds in brackets, and writes as many optional vowel marks as they like."""
    old, new = _lower_case_words(_ANNOTATION.sub(" ", wanted), _ANNOTATION.sub(" ", found))
    return _joined(old), _joined(new)


def _english_words() -> Callable[[str, str], Pair]:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    whisper = EnglishTextNormalizer({})

    def words(text: str) -> str:
        return " ".join(whisper(text.translate(_VARIANTS)).split())

    return lambda wanted, found: (words(wanted), words(found))


@dataclass(frozen=True)
class Normaliser:
    name: str
    apply: Callable[[str, str], Pair]  # gives each text as words with a space between them


AGAINST_SOURCE = Normaliser("voxgate's normaliser", _every_word)


def against_references(request: Request) -> Normaliser:
    """Published English error rates use Whisper's, which rewrites numbers and contractions."""
    translated = request.target_language or ("en" if request.translate else None)
    if (translated or request.language) == "en":
        return Normaliser("Whisper's English normaliser", _english_words())
    return Normaliser(AGAINST_SOURCE.name, _spoken_words)


def characters(normalised: str) -> str:
    """Without the spaces that were put into a script which has none."""
    return _ADDED_SPACE.sub("", normalised)


def word_count(text: str) -> int:
    return len(_joined(_words(text)).split())
