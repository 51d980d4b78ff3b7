"""The gate on the prompt's ids."""

from collections.abc import Sequence
from dataclasses import replace

from voxgate.model.gates import PROMPT, Side
from voxgate.model.hparams import DELAYS, LEFT_PAD_TOKENS, TOKEN_MS
from voxgate.model.vocabulary import AUDIO
from voxgate.parity.catalogue import symptoms
from voxgate.parity.measure.blame import Outcome, failing
from voxgate.parity.measure.decoding import prompt_for
from voxgate.parity.reference.model import Case
from voxgate.parity.replay.forms import KnownFault
from voxgate.parity.replay.reader import Reader, Unreadable
from voxgate.parity.result import ClipResult, Fault, GateResult, Status


def first_difference(found: Sequence[object], wanted: Sequence[object]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(found, wanted, strict=False)) if a != b)
    return next(differing, min(len(found), len(wanted)))


def with_causes(result: GateResult, causes: Sequence[KnownFault]) -> Outcome:
    """For a gate of ids or text, which these faults, if there are any, explain whole."""
    faults = tuple(Fault(result.name, result.message, (one.id,), one.remedy, result.first_row) for one in causes)
    return Outcome(result, faults, excused=replace(result, status=Status.PASS)) if causes else failing(result)


def _hint(case: Case, found: list[int], wanted: list[int]) -> str:
    delay, text = len(found) - 1 - LEFT_PAD_TOKENS, case.reference.prompter.text
    if case.hp.family.streams:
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
    found = reader.ids_if_sound(PROMPT) or []
    delay = len(found) - 1 - LEFT_PAD_TOKENS
    if not case.hp.family.streams or delay == case.delay or delay not in DELAYS:
        return None
    dumped = ((gate, reader.rows_if_sound(gate.name)) for gate in reader.graph if gate.side is Side.ENCODER)
    tokens = next((len(rows) / gate.rows_per_token for gate, rows in dumped if rows is not None), None)
    return delay * TOKEN_MS if tokens == case.audio_tokens + delay - case.delay else None


def at_another_delay(clip: ClipResult, delay_ms: int) -> ClipResult:
    """For a clip that was judged at the port's own delay, which is then its one fault of timing."""
    message = f"The prompt and the padding are those of --delay-ms {delay_ms}. The other gates were judged at that."
    gates = (GateResult(PROMPT, Status.FAIL, message), *(result for result in clip.gates if result.name != PROMPT))
    return replace(clip, gates=gates, faults=(Fault(PROMPT, message, audio=clip.audio), *clip.faults))


def judge_prompt(case: Case, reader: Reader, audio_rows: int) -> Outcome:
    """A 2507 prompt has a placeholder for each of the port's own rows of audio, even if those are too few."""
    try:
        found = reader.ids(PROMPT)
    except Unreadable as fault:
        return failing(GateResult(PROMPT, Status.FAIL, str(fault)))
    wanted = prompt_for(case, audio_rows)
    if found in (wanted, case.prompt):
        return Outcome(GateResult(PROMPT, Status.PASS, limit=0, limit_origin="exact"))
    at, causes = first_difference(found, wanted), symptoms.of_prompt(case, found, wanted)
    message = f"Has {len(found)} ids, and should have {len(wanted)}. "
    message += f"From position {at} it has {found[at : at + 6]}, not {wanted[at : at + 6]}."
    hint = _hint(case, found, wanted) if causes in ([], [symptoms.TEMPLATE]) else ""
    return with_causes(GateResult(PROMPT, Status.FAIL, message + hint, first_row=at), causes)
