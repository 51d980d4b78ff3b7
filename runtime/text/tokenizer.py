"""Tekken, from the file's tokens alone. Ranks decide the merges, so the merge list is never parsed."""

import codecs
from collections.abc import Iterable
from functools import cached_property

import tiktoken

from voxgate.errors import VoxgateError
from voxgate.model.vocabulary import CONTROL_TOKENS, SPLIT_PATTERN, unspell


class Tokenizer:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = list(tokens)

    def piece(self, token: int) -> bytes:
        """A token's bytes; none for a control token."""
        try:
            return unspell(self._tokens[token]) if token >= CONTROL_TOKENS else b""
        except UnicodeEncodeError:
            raise VoxgateError(f"Token {token} in the file is damaged. Convert it again.") from None

    @cached_property
    def _encoding(self) -> tiktoken.Encoding:
        ranks = {self.piece(token): token for token in range(CONTROL_TOKENS, len(self._tokens))}
        if not all(bytes([byte]) in ranks for byte in range(256)):
            raise VoxgateError("The file's vocabulary lacks some single bytes. Convert it again.")
        return tiktoken.Encoding("tekken", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def decode(self, tokens: Iterable[int]) -> str:
        return TextDecoder(self).add(tokens, final=True)


class TextDecoder:
    """Turns tokens into text as they come, holding back a character until its last byte is there."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, tokens: Iterable[int], final: bool = False) -> str:
        return self._utf8.decode(b"".join(map(self._tokenizer.piece, tokens)), final)
