"""`tekken.json` as GGUF's tokens, token types and merges."""

from base64 import b64decode
from typing import Any

import numpy as np

from voxgate.errors import VoxgateError
from voxgate.files.gguf_file import Keys
from voxgate.files.gguf_package import constants
from voxgate.model import vocabulary as ids
from voxgate.model.hparams import Hyperparameters
from voxgate.model.vocabulary import CONTROL_TOKENS, SPLIT_PATTERN, spell
from voxgate.support.settings import Settings

_NORMAL, _CONTROL = constants.TokenType.NORMAL, constants.TokenType.CONTROL
MAX_TOKEN_BYTES = 1024  # the longest published token has 76


def _controls(tekken: Settings, hp: Hyperparameters) -> list[str]:
    named = [token["token_str"] for token in tekken.typed("special_tokens", list)]
    if len(named) > CONTROL_TOKENS or not all(isinstance(name, str) for name in named):
        raise tekken.refuse("special_tokens", f"it must name at most {CONTROL_TOKENS} tokens")
    names = named + [f"<SPECIAL_{n}>" for n in range(len(named), CONTROL_TOKENS)]
    needed = {ids.BOS: "<s>", ids.EOS: "</s>"}
    if hp.family.streams:
        needed |= {ids.STREAMING_PAD: "[STREAMING_PAD]"}
    else:
        needed |= {ids.BEGIN_INST: "[INST]", ids.END_INST: "[/INST]", ids.TRANSCRIBE: "[TRANSCRIBE]"}
        needed |= {ids.AUDIO: "[AUDIO]", ids.BEGIN_AUDIO: "[BEGIN_AUDIO]"}
    for token, name in needed.items():
        if names[token] != name:
            raise VoxgateError(
                f"{tekken.file}: token {token} is {names[token]}, but this family's prompts need {name}."
            )
    return names


def _pieces(tekken: Settings, count: int) -> list[bytes]:
    listed = tekken.typed("vocab", list)[:count]
    pieces = [b64decode(entry["token_bytes"], validate=True) for entry in listed]
    ordered = all(entry["rank"] == rank for rank, entry in enumerate(listed))
    bytes_first = pieces[:256] == [bytes([byte]) for byte in range(256)]
    if not (ordered and bytes_first and len(set(pieces)) == count and max(map(len, pieces)) <= MAX_TOKEN_BYTES):
        raise tekken.refuse("vocab", f"it must list {count} distinct short tokens by rank, the 256 bytes first")
    return pieces


def _merges(tokens: list[str]) -> list[str]:
    """Every way to cut a token into two others. Each letter of a spelled token is one byte."""
    rank = {token: n for n, token in enumerate(tokens)}
    merges = []
    for token in tokens[256:]:
        cuts = [
            (rank[left], rank[right], f"{left} {right}")
            for cut in range(1, len(token))
            if (left := token[:cut]) in rank and (right := token[cut:]) in rank
        ]
        merges += [merge for _, _, merge in sorted(cuts)]
    return merges


def vocabulary_keys(tekken: Settings, hp: Hyperparameters) -> dict[str, Any]:
    config = tekken.section("config")
    config.only(pattern=SPLIT_PATTERN, default_num_special_tokens=CONTROL_TOKENS)
    if not hp.family.streams:  # the version decides the prompt template
        config.only(version="v7")
    try:
        controls, tokens = _controls(tekken, hp), list(map(spell, _pieces(tekken, hp.vocab - CONTROL_TOKENS)))
    except (KeyError, TypeError, ValueError) as error:
        raise VoxgateError(f"{tekken.file} has a damaged token entry ({error}). Fetch it again.") from None
    return {
        Keys.Tokenizer.LIST: controls + tokens,
        Keys.Tokenizer.TOKEN_TYPE: np.repeat(np.array([_CONTROL, _NORMAL], np.int32), [len(controls), len(tokens)]),
        Keys.Tokenizer.MERGES: _merges(tokens),
    }
