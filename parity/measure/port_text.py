"""A port's text, and which sequences of tokens spell it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from voxgate.model.vocabulary import CONTROL_TOKENS, EOS
from voxgate.parity.reference.prompts import Prompter

_SILENT_TOKENS = 64  # control ids spell nothing, so a text alone sets no end to its tokens
_LONG_TOKEN = 8  # characters
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


def plain(text: str) -> str:
    """Without what a file or a terminal does to it."""
    return text.replace("\r", "").strip()


@dataclass(frozen=True)
class PortText:
    prompter: Prompter
    text: str
    prints_controls: bool
    prints_eos: bool
    counts: tuple[int, ...]  # how many tokens there are, unless an EOS ends them
    eos_must_end: bool
    runs_on: bool = False  # past that many tokens, unjudged
    cut_short: bool = False  # from outside, after any token

    @cached_property
    def most_tokens(self) -> int:
        return max(self.counts, default=len(self.text.encode()) + _SILENT_TOKENS)

    def piece(self, token: int) -> bytes:
        is_printed = self.prints_eos if token == EOS else self.prints_controls
        if token < CONTROL_TOKENS and is_printed:
            return self.prompter.tokenizer.id_to_piece(token).encode()
        return self.prompter.piece(token)

    def spell(self, tokens: Iterable[int]) -> str:
        return plain(b"".join(map(self.piece, tokens)).decode(errors="replace"))

    def held_back(self, tokens: Sequence[int]) -> Iterator[str]:
        """The texts of a port that waits for the rest of a character, or of the tokens that it lies in."""
        while tokens and tokens[-1] != EOS and self.spell(tokens).endswith(_UNFINISHED):
            yield plain(self.spell(tokens).rstrip(_UNFINISHED))
            tokens = tokens[:-1]
            yield self.spell(tokens)

    def usual_tokens_after(self, spelled: bytes, count: int) -> list[int]:
        """How the tokenizer would spell what follows, as a trained model nearly always does."""
        start = len(spelled.decode(errors="replace").replace("\r", "").lstrip())
        rest = self.text[start : start + count * _LONG_TOKEN]
        return self.prompter.tokenizer.encode(rest, bos=False, eos=False)[:count]

    def _begins_with(self, spelled: bytes) -> bool:
        """The last character may still lack some bytes."""
        return self.text.startswith(plain(spelled.decode(errors="replace").removesuffix(_UNFINISHED)))

    def _holds_back(self, tokens: list[int], spelled: bytes) -> bool:
        return spelled.decode(errors="replace").endswith(_UNFINISHED) and self.text in self.held_back(tokens)

    def is_ended_by(self, tokens: list[int], spelled: bytes) -> bool:
        token, count = tokens[-1], len(tokens)
        if self.runs_on and count in self.counts and token != EOS:
            return self._begins_with(spelled)
        may_end = token == EOS or count in self.counts or (self.cut_short and count > 1)
        return may_end and (self.text == plain(spelled.decode(errors="replace")) or self._holds_back(tokens, spelled))

    def goes_on_after(self, tokens: list[int], spelled: bytes) -> bool:
        may_go_on = len(tokens) < self.most_tokens and not (tokens[-1] == EOS and self.eos_must_end)
        return may_go_on and (self._begins_with(spelled) or self._holds_back(tokens, spelled))
