"""The gate on the prompt's ids."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from voxgate.model.gates import PROMPT, Side
from voxgate.model.hparams import CHUNK_SAMPLES, DELAYS, LEFT_PAD_TOKENS, TOKEN_MS, TOKEN_SAMPLES
from voxgate.model.vocabulary import AUDIO, BEGIN_AUDIO, CONTROL_TOKENS
from voxgate.parity.catalogue.resizing import CHUNK_MISSING, CHUNK_SURPLUS
from voxgate.parity.catalogue.symptoms import (
    NO_BEGIN_AUDIO,
    NO_LANGUAGE,
    ONE_SHORT,
    TEMPLATE,
    TOKENISED,
    WRONG_INSTRUCTION,
    WRONG_LANGUAGE,
)
from voxgate.parity.reference import Case
from voxgate.parity.replay import KnownFault, Reader, Unreadable
from voxgate.parity.result import Evidence, Fault

Causes = dict[KnownFault, str | None]  # each with what the port has in place of the right text
_LANGUAGE_HINT = re.compile(r"lang:(\S+)")


def first_difference(found: Sequence[object], wanted: Sequence[object]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(found, wanted, strict=False)) if a != b)
    return next(differing, min(len(found), len(wanted)))


def with_causes(gate: Evidence, causes: Causes) -> Evidence:
    """For a gate of ids or text, which these faults, if there are any, explain whole."""
    faults = [Fault(gate.name, gate.message, (one.id,), one.remedy, gate.first_row, causes[one]) for one in causes]
    explained = replace(gate, faults=tuple(faults), replayed=replace(gate, within_limits=True))
    return explained if causes else gate.with_unnamed_fault()


def _of_the_template(found: list[int], wanted: list[int]) -> Causes:
    """The control ids, and where the text stands among them."""
    controls = [[token for token in ids if token < CONTROL_TOKENS] for ids in (found, wanted)]
    starts = {first_difference(ids, own) for ids, own in zip((found, wanted), controls, strict=True) if ids != own}
    return {TEMPLATE: None} if controls[0] != controls[1] or len(starts) > 1 else {}


def _of_the_text(found: str, wanted: str) -> Causes:
    if found == wanted:
        return {}
    if hint := _LANGUAGE_HINT.fullmatch(found):
        return {WRONG_LANGUAGE: hint[1]}
    return {NO_LANGUAGE: None} if not found and _LANGUAGE_HINT.fullmatch(wanted) else {WRONG_INSTRUCTION: found}


def _causes(case: Case, found: list[int], wanted: list[int]) -> Causes:
    text = case.reference.prompter.text

    def outline(ids: list[int]) -> list[object]:
        """The control ids, with each run of text as the text itself."""
        runs = groupby(ids, lambda token: token < CONTROL_TOKENS)
        return [list(run) if controls else text(run) for controls, run in runs]

    if case.rules.has_delay:
        return {ONE_SHORT: None} if found == wanted[:-1] else {}
    chunks, rest = divmod(found.count(AUDIO) - wanted.count(AUDIO), CHUNK_SAMPLES // TOKEN_SAMPLES)
    by_chunks = not rest and [token for token in found if token != AUDIO] == [t for t in wanted if t != AUDIO]
    symptoms = {
        CHUNK_MISSING: by_chunks and chunks < 0,
        CHUNK_SURPLUS: by_chunks and chunks > 0,
        NO_BEGIN_AUDIO: found == [token for token in wanted if token != BEGIN_AUDIO],
        TOKENISED: outline(found) == outline(wanted),
    }
    if fault := next(filter(symptoms.get, symptoms), None):
        return {fault: None}
    audio_end = wanted.index(AUDIO) + wanted.count(AUDIO)
    if found[:audio_end] != wanted[:audio_end] or found.count(AUDIO) != wanted.count(AUDIO):
        return {}
    return _of_the_template(found, wanted) | _of_the_text(text(found), text(wanted))


def _hint(case: Case, found: list[int], wanted: list[int]) -> str:
    delay, text = len(found) - 1 - LEFT_PAD_TOKENS, case.reference.prompter.text
    if case.rules.has_delay:
        fits = delay in DELAYS and found == wanted[:1] + wanted[1:2] * (len(found) - 1)
        return f" It is the prompt for --delay-ms {delay * TOKEN_MS}." if fits else ""
    if found.count(AUDIO) != wanted.count(AUDIO):
        return f" It has {found.count(AUDIO)} audio placeholders for {wanted.count(AUDIO)} rows of audio."
    if text(found) != text(wanted):
        said = f" Its text is {text(found)[:80]!r}, not {text(wanted)[:80]!r}"
        return f"{said}: was it made with another --language, --translate or --prompt?"
    return ""


def other_delay_ms(case: Case, reader: Reader) -> int | None:
    """The port's delay, if it is not the one asked for, and its prompt and its audio's length agree on it."""
    delay = len(reader.ids_if_sound(PROMPT) or []) - 1 - LEFT_PAD_TOKENS
    if not case.rules.has_delay or delay == case.delay or delay not in DELAYS:
        return None
    dumped = ((gate, reader.rows_if_sound(gate.name)) for gate in reader.graph if gate.side is Side.ENCODER)
    tokens = next((len(rows) / gate.rows_per_token for gate, rows in dumped if rows is not None), None)
    return delay * TOKEN_MS if tokens == case.audio_tokens + delay - case.delay else None


def prompt_evidence(case: Case, reader: Reader, audio_rows: int) -> Evidence:
    """A 2507 prompt has a placeholder for each of the port's own rows of audio, even if those are too few."""
    try:
        found = reader.ids(PROMPT)
    except Unreadable as fault:
        return Evidence(PROMPT, str(fault)).with_unnamed_fault()
    wanted = case.rules.prompt_for(case.prompt, audio_rows)
    if found in (wanted, case.prompt):
        return Evidence(PROMPT, limit=0, limit_origin="exact", within_limits=True)
    at, causes = first_difference(found, wanted), _causes(case, found, wanted)
    message = f"It has {len(found)} ids, and should have {len(wanted)}. "
    message += f"From position {at} it has {found[at : at + 6]}, not {wanted[at : at + 6]}."
    hint = (
        _hint(case, found, wanted)
        if not causes or causes.keys() & {NO_LANGUAGE, WRONG_LANGUAGE, WRONG_INSTRUCTION}
        else ""
    )
    return with_causes(Evidence(PROMPT, message + hint, first_row=at), causes)
