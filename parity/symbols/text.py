"""The gate on the text: what the port's ids spell or, without them, what the reference could have said."""

from functools import partial

from voxgate.engines.engine import Candidate
from voxgate.files.dumps import TEXT_FILE
from voxgate.model.gates import TEXT
from voxgate.model.vocabulary import EOS
from voxgate.parity.catalogue import symptoms
from voxgate.parity.measure.blame import Outcome, failing
from voxgate.parity.measure.choices import Choice, first_stray
from voxgate.parity.measure.decoding import stepwise, weigh_unaided
from voxgate.parity.measure.port_text import Wording, plain
from voxgate.parity.measure.search import BRANCHES, spelling_path
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.hypothesis import Assumptions
from voxgate.parity.result import GateResult, Status
from voxgate.parity.symbols.ending import positions_left
from voxgate.parity.symbols.prompt import first_difference, with_causes
from voxgate.parity.symbols.tokens import own_logits

_WIDENINGS = 3


def _wording(measured: Measured, candidate: Candidate) -> Wording:
    owed, cap = positions_left(measured), candidate.text_tokens or candidate.request.max_tokens
    counts = () if owed is None else (owed, owed + 1)
    capped = cap is not None and (owed is None or cap < owed)
    return Wording(
        measured.scene.case.reference.prompter,
        plain(candidate.dump.text()),
        candidate.prints_controls,
        (cap,) if cap and capped else counts,
        eos_must_end=owed is None,
        runs_on=capped and candidate.text_tokens is not None,
        cut_short=candidate.text_tokens is not None and "stop_reason" in candidate.dump.sidecar(TEXT),
    )


def _passing(wording: Wording, tokens: list[int], origin: str, message: str = "") -> Outcome:
    kept = wording.spell(tokens) != plain(wording.prompter.text(tokens))
    result = GateResult(TEXT, Status.PASS, message, limit=0, limit_origin=origin)
    return Outcome(result, conventions=(Convention.CONTROL_IDS_KEPT,) if kept else ())


def _encoding_note(candidate: Candidate) -> str:
    return "" if candidate.dump.text_is_utf8() else f" {TEXT_FILE} is not UTF-8."


def judge_text(measured: Measured, candidate: Candidate, tokens: list[int]) -> Outcome:
    wording = _wording(measured, candidate)
    found, wanted = wording.text, wording.spell(tokens)
    # mistral-common's own decoding breaks a character whose bytes stand on both sides of a control id.
    if found in (wanted, plain(wording.prompter.tokenizer.decode(tokens))):
        return _passing(wording, tokens, "exact")
    at = first_difference(found, wanted)
    message = f"From character {at} it has {found[at : at + 24]!r}, but its tokens spell {wanted[at : at + 24]!r}."
    message += _encoding_note(candidate)
    return with_causes(GateResult(TEXT, Status.FAIL, message), symptoms.of_text(wording.prompter, tokens, found))


def judge_text_alone(measured: Measured, candidate: Candidate, assumed: Assumptions) -> Outcome:
    """The reference must be able to spell the text, straying only at near-ties."""
    assert measured.audio is not None
    scene, wording = measured.scene, _wording(measured, candidate)
    chosen = {step: logits.topk(2) for step, logits in own_logits(measured, candidate).items()}
    certain = {step: int(top.indices[0]) for step, top in chosen.items() if top.values[0] > top.values[1]}
    search = partial(spelling_path, scene.case, measured.audio, wording, certain)
    # The likeliest spelling shows the noise of each step, which then bounds a search of all the others.
    spelling, searched = search(float("inf"), 1), 0.0
    for _ in range(1 + _WIDENINGS):
        weighed = spelling.tokens if spelling.complete else [*spelling.tokens, EOS]
        exact = spelling.hidden if measured.recomputer.shortcuts else None
        choices = weigh_unaided(scene, stepwise(assumed, scene.case), weighed, exact)
        if spelling.complete and first_stray(choices) is None:
            rest = f"Its first {len(weighed)} tokens were followed." if wording.runs_on and EOS not in weighed else ""
            return _passing(wording, weighed, "exact, but for near-ties", rest)
        if (widest := max(choice.allowed for choice in choices)) <= searched:
            break
        spelling, searched = search(1.1 * widest, BRANCHES), 1.1 * widest
    if not spelling.exhaustive:
        message = "Too many near-ties to follow without the port's ids: dump `tokens`."
        return Outcome(GateResult(TEXT, Status.UNDECIDED, message))
    return failing(GateResult(TEXT, Status.FAIL, _departure(wording, choices, certain) + _encoding_note(candidate)))


def _departure(wording: Wording, choices: list[Choice], certain: dict[int, int]) -> str:
    stray = first_stray(choices)
    step = len(choices) - 1 if stray is None else stray
    wanted = wording.spell([*(choice.token for choice in choices[:step]), certain.get(step, choices[step].best)])
    found, at = wording.text, first_difference(wording.text, wanted)
    if at == len(wanted) < len(found):
        return f"From character {at} it has {found[at : at + 24]!r}, which the reference does not go on with."
    return f"From character {at} it has {found[at : at + 24]!r}, but the reference goes on with {wanted[at:]!r}."
