"""Which ids the candidate was fed, and the gates on ids and text."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from voxgate.model.gates import PROMPT, TEXT, TOKENS, step_of
from voxgate.model.vocabulary import EOS
from voxgate.parity.faults import symptoms
from voxgate.parity.judging.reader import Candidate, Reader, Unreadable
from voxgate.parity.judging.walk import Choices
from voxgate.parity.reference.model import Case
from voxgate.parity.reference.search import likeliest_path, spelling_path
from voxgate.parity.reference.weights import EMBEDDING
from voxgate.parity.report.result import GateResult, Status

_CUT_SHORT = ("max_tokens", "budget", "context", "repetition")


@dataclass(frozen=True)
class Path:
    """The candidate's generated ids. The reference is fed these, so one near-tie does not fail all that follows."""

    tokens: list[int]
    whole: bool  # False if they were inferred from a few steps' logits; the rest is as in `likeliest_path`
    strays: list[int] = field(default_factory=list)
    closest_dropped: dict[int, float] = field(default_factory=dict)


def _nearest_ids(case: Case, embedded: Tensor) -> list[int]:
    table = case.reference.table(EMBEDDING)
    nearest = [torch.cdist(embedded, table.weights.load(EMBEDDING, rows)).min(1) for rows in table.slices]
    ids = torch.stack([found.indices + rows.start for found, rows in zip(nearest, table.slices, strict=True)])
    return ids.gather(0, torch.stack([found.values for found in nearest]).argmin(0)[None])[0].tolist()


def find_path(reader: Reader, audio: Tensor, widest_lead: float) -> Path:
    case = reader.case
    room = (case.audio_tokens if case.hp.family.streams else case.hp.decoder.positions) - len(case.prompt)
    if TOKENS in reader.dump:
        with suppress(Unreadable):  # its own gate says why
            return Path(reader.ids(TOKENS)[:room], whole=True)
    if case.hp.family.streams:
        embedded, fused = reader.rows_if_sound("dec.token_emb"), reader.rows_if_sound("dec.audio_injected")
        if embedded is None and fused is not None:
            embedded = fused - audio
        if embedded is not None:
            return Path(_nearest_ids(case, embedded[len(case.prompt) :]), whole=True)
    dumped = {
        step: rows[0]
        for gate in sorted(reader.dump.names)
        if (step := step_of(gate)) is not None and step < room and (rows := reader.rows_if_sound(gate)) is not None
    }
    if not any(dumped):  # no step after the first
        return Path([], whole=False)
    tokens, strays, closest_dropped = likeliest_path(case, audio, dumped, widest_lead)
    return Path(tokens, False, strays, closest_dropped)


def _first_difference(found: Sequence[object], wanted: Sequence[object]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(found, wanted, strict=False)) if a != b)
    return next(differing, min(len(found), len(wanted)))


def judge_prompt(reader: Reader) -> GateResult:
    found, wanted = reader.ids(PROMPT), reader.case.prompt
    if found == wanted:
        return GateResult(PROMPT, Status.PASS, limit=0, limit_origin="exact")
    at = _first_difference(found, wanted)
    message = f"Has {len(found)} ids, and should have {len(wanted)}. "
    message += f"From position {at} it has {found[at : at + 6]}, not {wanted[at : at + 6]}."
    if not (causes := symptoms.of_prompt(reader.case, found)):
        request = "--delay-ms" if reader.case.hp.family.streams else "--language, --translate or --prompt"
        message += f" Was it made from other audio, by another model, or with another {request}?"
    return GateResult(PROMPT, Status.FAIL, message, first_row=at, causes=causes)


def _wrong_ending(reader: Reader, candidate: Candidate, tokens: list[int], choices: Choices) -> str | None:
    case = reader.case
    if case.hp.family.streams:
        wanted = case.audio_tokens - len(case.prompt)
        if len(tokens) == wanted:
            return None
        hint = "Decoding goes on through EOS." if tokens[-1:] == [EOS] else "Flush all the right padding, once."
        return f"Has {len(tokens)} tokens, but this audio gives {wanted}: one a position, the last left out. {hint}"
    if EOS in tokens[:-1]:
        return f"Goes on after the EOS at token {tokens.index(EOS)}."
    capped = len(tokens) == candidate.request.max_tokens or reader.dump.sidecar(TOKENS).get("stop_reason") in _CUT_SHORT
    if tokens[-1:] == [EOS] or capped or choices.leads[-1] <= choices.allowed:
        return None
    return (
        f"Stops after {len(tokens)} tokens, where the reference goes on with {choices.best[-1]}. "
        f"Only EOS ends the text; if you capped the port's output, pass --max-tokens {len(tokens)}."
    )


def judge_tokens(reader: Reader, candidate: Candidate, path: Path, choices: Choices) -> GateResult:
    listed = reader.ids(TOKENS) if TOKENS in reader.dump else path.tokens
    chosen = path.tokens
    if candidate.dumps_a_second_pass and EOS in chosen:  # which it fills with pads after an EOS
        chosen = chosen[: chosen.index(EOS) + 1]
    origin = f"a token may differ where the reference's lead is within {choices.allowed:.1e}, the noise of its logits"
    for n, (token, best, lead) in enumerate(zip(chosen, choices.best, choices.leads, strict=False)):
        if lead > choices.allowed:
            message = f"Token {n} is {token}, but the reference chooses {best} by {lead:.3g} in logits, "
            message += f"and rounding explains {choices.allowed:.3g}."
            return GateResult(TOKENS, Status.FAIL, message, first_row=n, limit_origin=origin)
    if ending := _wrong_ending(reader, candidate, listed, choices):
        return GateResult(TOKENS, Status.FAIL, ending, limit_origin=origin)
    ties = sum(token != best for token, best in zip(chosen, choices.best, strict=False))
    return GateResult(TOKENS, Status.PASS, f"{len(chosen)} tokens, {ties} of them at near-ties.", limit_origin=origin)


def judge_text(reader: Reader, path: Path) -> GateResult:
    found, wanted = reader.dump.text().strip(), reader.case.reference.prompter.text(path.tokens).strip()
    if wanted in (found, found.replace("\r\n", "\n")):
        return GateResult(TEXT, Status.PASS, limit=0, limit_origin="exact")
    at = _first_difference(found, wanted)
    message = f"From character {at} it has {found[at : at + 24]!r}, but its tokens spell {wanted[at : at + 24]!r}."
    return GateResult(TEXT, Status.FAIL, message, causes=symptoms.of_text(reader.case, path.tokens, found))


def judge_text_alone(
    reader: Reader, candidate: Candidate, audio: Tensor, choices_of: Callable[[list[int]], Choices]
) -> GateResult:
    """Without the port's ids, the reference must be able to spell its text, straying only at near-ties."""
    case, found = reader.case, reader.dump.text().strip()
    count = case.audio_tokens - len(case.prompt) if case.hp.family.streams else candidate.request.max_tokens
    tokens, rivals, spelled = spelling_path(case, audio, found, count)
    choices = choices_of(tokens)
    step = next((n for n, lead in enumerate(choices.leads[:-1]) if lead > choices.allowed), len(tokens))
    if spelled and step == len(tokens):
        return GateResult(TEXT, Status.PASS, limit=0, limit_origin="exact, but for near-ties")
    if min(rivals[: step + 1]) <= choices.allowed:
        return GateResult(TEXT, Status.UNDECIDED, "Too many near-ties to follow without the port's ids.")
    wanted = case.reference.prompter.text([*tokens[:step], choices.best[step]]).strip()
    at = _first_difference(found, wanted)
    message = f"From character {at} it has {found[at : at + 24]!r}, but the reference goes on with {wanted[at:]!r}."
    if at == len(found) and not case.hp.family.streams:
        message += " If you capped the port's output, pass --max-tokens."
    return GateResult(TEXT, Status.FAIL, message)
