"""Timed words as SubRip or WebVTT."""

import html
import textwrap
from collections.abc import Iterator

from voxgate.runtime.text.transcript import PAUSE_SECONDS, Word
from voxgate.support.terminal import printable

_LINE_LETTERS, _CUE_SECONDS = 42, 6.0
# SubRip has no escapes. A word joiner is invisible, and keeps players from seeing a tag or an arrow.
_SRT_INERT = str.maketrans({"<": "<\u2060", ">": "\u2060>", "{": "{\u2060", "\\": "\\\u2060"})


def _text(cue: list[Word]) -> str:
    return " ".join("".join(word.text for word in cue).split())


def _cues(words: list[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            cue[-1].text.endswith(tuple(".?!。？！"))
            or word.start - cue[-1].end > PAUSE_SECONDS
            or word.end - cue[0].start > _CUE_SECONDS
            or len(textwrap.wrap(_text([*cue, word]), _LINE_LETTERS)) > 2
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
        text = textwrap.fill(printable(_text(cue)), _LINE_LETTERS)
        if kind == "vtt":
            blocks.append(f"{times}\n{html.escape(text, quote=False)}\n")
        else:
            blocks.append(f"{number}\n{times}\n{text.translate(_SRT_INERT)}\n")
    return "\n".join(blocks)
