"""The gate on the text: what the port's ids spell or, without them, what the reference could have said."""

import re
from functools import partial

from voxgate.engines.engine import Candidate
from voxgate.files.dumps import TEXT_FILE
from voxgate.model.gates import TEXT
from voxgate.model.vocabulary import CONTROL_TOKENS, EOS
from voxgate.parity.catalogue.symptoms import CONTROL_IDS, SPLIT
from voxgate.parity.measure import Choice, Measured, first_departure
from voxgate.parity.measure.decoding import choices_when_decoding, stepwise
from voxgate.parity.measure.port_text import PortText, plain
from voxgate.parity.measure.search import BRANCHES, spelling_path
from voxgate.parity.reference.prompts import Prompter
from voxgate.parity.replay import Hypothesis, KnownFault
from voxgate.parity.result import Convention, Evidence
from voxgate.parity.symbols.prompt import first_difference, with_causes
from voxgate.parity.symbols.tokens import own_logits

_WIDENINGS = 3


def _port_text(measured: Measured, candidate: Candidate) -> PortText:
    expected, cap = measured.expected_tokens, candidate.text_tokens or candidate.request.max_tokens
    counts = () if expected is None else (expected, expected + 1)
    capped = cap is not None and (expected is None or cap < expected)
    case, text = measured.replayer.case, plain(candidate.dump.text())
    controls = range(CONTROL_TOKENS) if case.rules.may_print_controls else ()
    printed = {id for id in controls if case.reference.prompter.tokenizer.id_to_piece(id) in text}
    return PortText(
        case.reference.prompter,
        text,
        bool(printed - {EOS}),
        EOS in printed,
        (cap,) if cap and capped else counts,
        eos_must_end=expected is None,
        runs_on=capped and candidate.text_tokens is not None,
        cut_short=candidate.text_tokens is not None and "stop_reason" in candidate.dump.sidecar(TEXT),
    )


def _passing(port_text: PortText, tokens: list[int], origin: str, message: str = "") -> Evidence:
    shows = {
        Convention.CONTROL_IDS_KEPT: port_text.spell(tokens) != plain(port_text.prompter.text(tokens)),
        Convention.CHARACTER_HELD_BACK: port_text.text in port_text.held_back(tokens),
    }
    conventions = tuple(filter(shows.get, shows))
    return Evidence(TEXT, message, limit=0, limit_origin=origin, within_limits=True, conventions=conventions)


def _encoding_note(candidate: Candidate) -> str:
    return "" if candidate.dump.text_is_utf8() else f" {TEXT_FILE} is not UTF-8."


def _causes(prompter: Prompter, tokens: list[int], found: str) -> list[KnownFault]:
    """The faults that make this very text of the tokens."""
    names = {prompter.tokenizer.id_to_piece(token) for token in tokens if token < CONTROL_TOKENS}
    bare = plain(re.sub("|".join(map(re.escape, names)), "", found))
    printed = [CONTROL_IDS] * (bare != found)
    if bare in (plain(prompter.text(tokens)), plain(prompter.tokenizer.decode(tokens))):
        return printed
    one_by_one = plain("".join(prompter.text([token]) for token in tokens))
    return [*printed, SPLIT] if bare == one_by_one else []


def text_evidence(measured: Measured, candidate: Candidate, tokens: list[int]) -> Evidence:
    port_text = _port_text(measured, candidate)
    found, wanted = port_text.text, port_text.spell(tokens)
    # mistral-common's own decoding breaks a character whose bytes stand on both sides of a control id.
    if found in (wanted, plain(port_text.prompter.tokenizer.decode(tokens)), *port_text.held_back(tokens)):
        return _passing(port_text, tokens, "exact")
    at = first_difference(found, wanted)
    message = f"From character {at} it has {found[at : at + 24]!r}, but its tokens spell {wanted[at : at + 24]!r}."
    message += _encoding_note(candidate)
    return with_causes(Evidence(TEXT, message), dict.fromkeys(_causes(port_text.prompter, tokens, found)))


def text_evidence_without_ids(measured: Measured, candidate: Candidate, hypothesis: Hypothesis) -> Evidence:
    """The reference must be able to spell the text, straying only at near-ties."""
    assert measured.audio is not None
    replayer, port_text = measured.replayer, _port_text(measured, candidate)
    chosen = {step: logits.topk(2) for step, logits in own_logits(measured, candidate).items()}
    certain = {step: int(top.indices[0]) for step, top in chosen.items() if top.values[0] > top.values[1]}
    search = partial(spelling_path, replayer.case, measured.audio, port_text, certain)
    # The likeliest spelling shows the noise of each step, which then bounds a search of all the others.
    spelling, searched = search(float("inf"), 1), 0.0
    for _ in range(1 + _WIDENINGS):
        tokens = spelling.tokens if spelling.complete else [*spelling.tokens, EOS]
        choices = choices_when_decoding(replayer, stepwise(hypothesis, replayer.case), tokens, spelling.hidden)
        if spelling.complete and first_departure(choices) is None:
            rest = f"Its first {len(tokens)} tokens were followed." if port_text.runs_on and EOS not in tokens else ""
            return _passing(port_text, tokens, "exact, but for near-ties", rest)
        if (widest := max(choice.allowed for choice in choices)) <= searched:
            break
        spelling, searched = search(1.1 * widest, BRANCHES), 1.1 * widest
    if not spelling.exhaustive:
        message = "There are too many near-ties to follow without the port's ids: dump `tokens`."
        return Evidence(TEXT, message, open_question=True)
    return Evidence(TEXT, _departure(port_text, choices, certain) + _encoding_note(candidate)).with_unnamed_fault()


def _departure(port_text: PortText, choices: list[Choice], certain: dict[int, int]) -> str:
    stray = first_departure(choices)
    step = len(choices) - 1 if stray is None else stray
    wanted = port_text.spell([*(choice.token for choice in choices[:step]), certain.get(step, choices[step].best)])
    found, at = port_text.text, first_difference(port_text.text, wanted)
    if at == len(wanted) < len(found):
        return f"From character {at} it has {found[at : at + 24]!r}, which the reference does not go on with."
    return f"From character {at} it has {found[at : at + 24]!r}, but the reference goes on with {wanted[at:]!r}."
