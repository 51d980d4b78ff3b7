"""When each of a Realtime model's words was spoken.

Once a word has ended, the model emits [STREAMING_WORD] and then the word's tokens. Words that end in the same frame
share one marker. Generated token n stands n + 1 frames into the audio, so a marker gives the end of the words after it.

Nothing gives a start. Each word is taken to last as long as its spelling suggests, or less if the words before it
leave less time. Words that share a marker divide their time in the same proportions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.cells import cell_len

from voxgate.model.hparams import TOKEN_MS
from voxgate.model.vocabulary import STREAMING_WORD
from voxgate.runtime.text.tokenizer import TextDecoder, Tokenizer
from voxgate.runtime.text.transcript import PAUSE_SECONDS, Word

_FRAME_SECONDS = TOKEN_MS / 1000
# Slow speech, so that only a real pause shows as one. A Chinese character or a Korean syllable has two columns.
_SECONDS_A_WORD, _SECONDS_A_COLUMN = 0.16, 0.08


@dataclass
class _Ended:
    text: str
    frame: int  # in which it ended


def _pieces(tokens: Sequence[int], tokenizer: Tokenizer) -> Iterator[_Ended]:
    """Each token's text, with the frame of its marker. Text that comes without a marker stands for one itself."""
    decoder, frame, last = TextDecoder(tokenizer), None, -1
    for n, token in enumerate(tokens):
        if token == STREAMING_WORD:
            frame, last = n, n
        if not (piece := tokenizer.piece(token)):
            continue
        pause = (n - last - 1) * _FRAME_SECONDS
        awaited = last == frame and tokens[last] == STREAMING_WORD
        if frame is None or (not awaited and (pause > PAUSE_SECONDS or (pause and piece.startswith(b" ")))):
            frame = n
        last = n
        if text := decoder.add([token]):  # a character may take several tokens
            yield _Ended(text, frame)


def _words(tokens: Sequence[int], tokenizer: Tokenizer) -> list[_Ended]:
    """A space or a marker starts a word."""
    runs: list[_Ended] = []
    for piece in _pieces(tokens, tokenizer):
        if runs and runs[-1].text.isspace():
            runs[-1] = _Ended(runs[-1].text + piece.text, piece.frame)
        elif runs and runs[-1].frame == piece.frame and not piece.text[0].isspace():
            runs[-1].text += piece.text
        else:
            runs.append(piece)
    words: list[_Ended] = []
    for run in runs:
        is_late_punctuation = not (run.text[0].isspace() or any(map(str.isalnum, run.text)))
        if words and is_late_punctuation:
            words[-1].text += run.text
        elif not run.text.isspace():
            words.append(run)
    return words


def _likely_seconds(text: str) -> float:
    return _SECONDS_A_WORD + _SECONDS_A_COLUMN * cell_len("".join(filter(str.isalnum, text)))


def timed_words(tokens: Sequence[int], tokenizer: Tokenizer, seconds: float, offset: float = 0.0) -> list[Word]:
    """`seconds` is the length of the audio, and `offset` the time of its first sample."""

    def end_of(word: _Ended) -> float:
        return min((word.frame + 1) * _FRAME_SECONDS, seconds)

    words, previous_end = [], 0.0
    for end, together in groupby(_words(tokens, tokenizer), end_of):
        texts = [word.text for word in together]
        lengths = list(map(_likely_seconds, texts))
        start = max(previous_end, end - sum(lengths))
        pace = (end - start) / sum(lengths)
        for text, length in zip(texts, lengths, strict=True):
            words.append(Word(text, round(offset + start, 3), round(offset + start + pace * length, 3)))
            start += pace * length
        previous_end = end
    return words
