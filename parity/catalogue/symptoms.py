"""The faults that are in no stage. Each is replayed on the ids or the text itself."""

import re
from itertools import groupby

from voxgate.model.hparams import CHUNK_SAMPLES, TOKEN_SAMPLES
from voxgate.model.vocabulary import AUDIO, BEGIN_AUDIO, CONTROL_TOKENS
from voxgate.parity.catalogue.listed import REPLAYED
from voxgate.parity.catalogue.numbers import FITTED
from voxgate.parity.catalogue.resampler import RESAMPLER
from voxgate.parity.catalogue.resizing import CHUNK_MISSING, CHUNK_SURPLUS, RESIZING
from voxgate.parity.catalogue.rows import OF_ROWS
from voxgate.parity.catalogue.structure import CHOICES, SKIPPED
from voxgate.parity.catalogue.tensors import OF_WEIGHTS
from voxgate.parity.measure.port_text import plain
from voxgate.parity.reference.model import Case
from voxgate.parity.reference.prompts import Prompter
from voxgate.parity.replay.forms import KnownFault

# fmt: off
COARSER = KnownFault("rounding-coarser", "Compute as precisely as declared, or declare the port's arithmetic.")
NO_BEGIN_AUDIO = KnownFault("prompt-begin-audio-missing", "Put [BEGIN_AUDIO] before the audio placeholders.")
TEMPLATE = KnownFault("prompt-wrong-template",
                      "Follow the audio with [/INST] lang:xx [TRANSCRIBE], or with the instruction and [/INST].")
ONE_SHORT = KnownFault("prompt-one-short", "The Realtime prompt is BOS and then 32 + delay pads.")
TOKENISED = KnownFault("prompt-tokenised-differently", "Split text by tekken's pattern, then merge by rank.",
                       needs="digits, case, double spaces")
NOT_ARGMAX = KnownFault("tokens-not-argmax", "Decode greedily: turn off sampling and any repetition penalty.",
                        needs="the logits of that step")
REPEAT_GUARD = KnownFault("tokens-repeat-guard", "Do not stop at repeated tokens: speech repeats too.",
                          needs="output that repeats")
CONTROL_IDS = KnownFault("text-control-ids", "Leave ids below 1000 out of the text.",
                         needs="a control id in the output")
SPLIT = KnownFault("text-split-characters", "Join the tokens' bytes before decoding them as UTF-8.",
                   needs="a character split across tokens")
# fmt: on
_OTHERS = [COARSER, NO_BEGIN_AUDIO, TEMPLATE, ONE_SHORT, TOKENISED, NOT_ARGMAX, REPEAT_GUARD, CONTROL_IDS, SPLIT]
_OF_STAGES = [*REPLAYED, *FITTED.values(), *CHOICES, *SKIPPED.values(), *OF_WEIGHTS, *OF_ROWS, *RESIZING, *RESAMPLER]
FAULTS = {fault.id: fault for fault in [*_OF_STAGES, *_OTHERS]}
_LONGEST_PHRASE = 32


def of_prompt(case: Case, found: list[int], wanted: list[int]) -> list[KnownFault]:
    def outline(ids: list[int]) -> list[object]:
        """The control ids, with each run of text as the text itself."""
        runs = groupby(ids, lambda token: token < CONTROL_TOKENS)
        return [list(run) if controls else case.reference.prompter.text(run) for controls, run in runs]

    if case.hp.family.streams:
        return [ONE_SHORT] * (found == wanted[:-1])
    audio_end = wanted.index(AUDIO) + wanted.count(AUDIO)
    controls = [[token for token in ids if token < CONTROL_TOKENS] for ids in (found, wanted)]
    same_audio = found[:audio_end] == wanted[:audio_end] and found.count(AUDIO) == wanted.count(AUDIO)
    chunks, rest = divmod(found.count(AUDIO) - wanted.count(AUDIO), CHUNK_SAMPLES // TOKEN_SAMPLES)
    by_chunks = not rest and [token for token in found if token != AUDIO] == [t for t in wanted if t != AUDIO]
    symptoms = {
        CHUNK_MISSING: by_chunks and chunks < 0,
        CHUNK_SURPLUS: by_chunks and chunks > 0,
        NO_BEGIN_AUDIO: found == [token for token in wanted if token != BEGIN_AUDIO],
        TOKENISED: outline(found) == outline(wanted),
        TEMPLATE: same_audio and controls[0] != controls[1],
    }
    return [fault for fault, shows in symptoms.items() if shows][:1]


def final_repeats(tokens: list[int]) -> int:
    """How often the phrase that ends the tokens is said in a row; or 0 if a guard would have stopped them earlier."""
    most = 0
    for period in range(1, _LONGEST_PHRASE + 1):
        echoes = (token == earlier for token, earlier in zip(tokens[period:], tokens, strict=False))
        runs = [len(list(run)) * same for same, run in groupby(echoes)]
        if runs and runs[-1] > max(runs[:-1], default=0):
            most = max(most, runs[-1] // period + 1)
    return most


def of_text(prompter: Prompter, tokens: list[int], found: str) -> list[KnownFault]:
    """The faults that make this very text of the tokens."""
    names = {prompter.tokenizer.id_to_piece(token) for token in tokens if token < CONTROL_TOKENS}
    bare = plain(re.sub("|".join(map(re.escape, names)), "", found))
    printed = [CONTROL_IDS] * (bare != found)
    if bare in (plain(prompter.text(tokens)), plain(prompter.tokenizer.decode(tokens))):
        return printed
    one_by_one = plain("".join(prompter.text([token]) for token in tokens))
    return [*printed, SPLIT] if bare == one_by_one else []
