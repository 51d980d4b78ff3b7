"""Timed words as SubRip or WebVTT."""

import html
from collections.abc import Iterator

import regex
from rich.cells import cell_len, chop_cells

from voxgate.runtime.text.transcript import PAUSE_SECONDS, Word
from voxgate.support.terminal import printable

_LINE_COLUMNS, _CUE_SECONDS = 42, 6.0
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}[\p{Pe}\p{Pf}\p{Pi}"']*$""")  # with any closing marks
_TITLES = "Mr Mrs Ms Dr Dra Prof St Mt Mme Mlle Hr Fr Nr Sr Sra Srta Sig Dott Dhr Mevr vs bzw ca г ул им डॉ"
# A title, or initials such as "J." and "U.S.". The pronoun "I" is neither.
_ABBREVIATION = regex.compile(rf"(?<![\w'’])(?:{'|'.join(_TITLES.split())}|(?!I\.$)\p{{Lu}}|\p{{L}}\.\p{{L}})\.$")
# SubRip has no escapes. A word joiner is invisible, and keeps players from seeing a tag or an arrow.
_SRT_INERT = str.maketrans({"<": "<\u2060", ">": "\u2060>", "{": "{\u2060", "\\": "\\\u2060"})


def _lines(cue: list[Word]) -> list[str]:
    """Measured in columns: a Chinese character takes two, and a combining vowel sign none."""
    lines = [""]
    for word in cue:
        for part in chop_cells(printable(regex.sub(r"\s+", " ", word.text.rstrip())), _LINE_COLUMNS):
            if cell_len((lines[-1] + part).strip()) > _LINE_COLUMNS:
                lines.append("")
            lines[-1] += part
    return [line.strip() for line in lines if line.strip()]


def _ends_a_sentence(word: Word, following: Word) -> bool:
    text = word.text.strip()
    if text.endswith(".") and (_ABBREVIATION.search(text) or following.text.lstrip()[:1].islower()):
        return False
    return bool(_SENTENCE_END.search(text))


def _cues(words: list[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            _ends_a_sentence(cue[-1], word)
            or word.start - cue[-1].end > PAUSE_SECONDS
            or word.end - cue[0].start > _CUE_SECONDS
            or len(_lines([*cue, word])) > 2
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clock(seconds: float, point: str) -> str:
    ms = round(seconds * 1000)
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"


def subtitles(words: list[Word], kind: str) -> str:
    """`kind` is `srt` or `vtt`."""
    blocks = ["WEBVTT\n"] if kind == "vtt" else []
    for number, cue in enumerate(_cues(words), 1):
        times = " --> ".join(_clock(time, "." if kind == "vtt" else ",") for time in (cue[0].start, cue[-1].end))
        text = "\n".join(_lines(cue))
        if kind == "vtt":
            blocks.append(f"{times}\n{html.escape(text, quote=False)}\n")
        else:
            blocks.append(f"{number}\n{times}\n{text.translate(_SRT_INERT)}\n")
    return "\n".join(blocks)
