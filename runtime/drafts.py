"""Guesses at the next tokens. A pass verifies them, so they change its speed and never its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

_ROWS_A_PASS = 8  # up to which a pass costs little more than reading the weights
_RECENT, _ENOUGH_HITS, _SHORT = 8, 3, 3
_LONGEST = 512
_GROWTH = 4  # times the tokens that have held, so that a wrong transcript wastes little


@dataclass(frozen=True)
class Drafts:
    transcript: Sequence[int] = ()  # the tokens that are expected
    filler: int | None = None  # the guess where there are none
    runs: int = 1  # that share each pass
    whole: bool = False  # whether the rows after a wrong guess are of use too

    def _guesses(self, start: int, stop: int) -> list[int]:
        known = list(self.transcript[start:stop])
        return known if self.filler is None else known + [self.filler] * (stop - start - len(known))

    def after(self, tokens: list[int], room: int) -> list[int]:
        """More of the transcript while it has held. Otherwise as many as recent guesses have earned."""
        done = len(tokens)
        if done < len(self.transcript) and tokens == list(self.transcript[:done]):
            trusted = _LONGEST if self.whole else max(_ROWS_A_PASS, _GROWTH * done)
            return list(self.transcript[done : done + min(trusted, room, _LONGEST)])
        first = max(0, done - _RECENT)
        hits = sum(guess == token for guess, token in zip(self._guesses(first, done), tokens[first:], strict=False))
        earned = _ROWS_A_PASS if hits == _RECENT else _SHORT if hits >= _ENOUGH_HITS else 0
        return self._guesses(done, done + min(earned, room, _ROWS_A_PASS // self.runs - 1))


NO_DRAFTS = Drafts()
