"""Whether a port's tokens end where they should."""

from dataclasses import dataclass

from voxgate.engines.engine import Candidate
from voxgate.model.gates import TOKENS
from voxgate.model.hparams import RIGHT_PAD_TOKENS
from voxgate.model.vocabulary import CONTROL_TOKENS, EOS
from voxgate.parity.catalogue.symptoms import REPEAT_GUARD, final_repeats
from voxgate.parity.measure.choices import Choice
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.forms import KnownFault
from voxgate.parity.result import Status

_CAPS = ("max_tokens", "budget", "context")
_ENDLESS = 256  # tokens; no speech loops for so long, so a port may give up there and say so
_FEWEST_REPEATS = 4  # that are taken for a guard's doing
_KNOWN_GUARD = 11  # mlx-voxtral stops when one token has come this often
_STATE_IT = 'have the port write "stop_reason": "max_tokens" in tokens.json'


@dataclass(frozen=True)
class Ending:
    status: Status = Status.PASS
    message: str = ""
    convention: Convention | None = None
    cause: KnownFault | None = None
    is_early: bool = False  # a right stop, by EOS or a cap, with audio left over


def positions_left(measured: Measured) -> int | None:
    """How many tokens a Realtime port owes for its own audio: one a position, the last left out."""
    case = measured.scene.case
    return len(measured.audio) - len(case.prompt) if case.hp.family.streams and measured.audio is not None else None


def judge_ending(measured: Measured, candidate: Candidate, tokens: list[int], eos: Choice | None) -> Ending:
    """`eos` is the reference's view of an EOS after the last token, which many ports do not list."""
    owed, count = positions_left(measured), len(tokens)
    if owed is None and EOS in tokens[:-1]:
        return Ending(Status.FAIL, f"Goes on after the EOS at token {tokens.index(EOS)}.")
    if owed is not None and count > owed + 1:
        return Ending(Status.FAIL, f"Has {count} tokens, but this audio gives {owed}. Flush the right padding once.")
    if owed is not None and count >= owed:
        return Ending(convention=Convention.LAST_POSITION_TOKEN if count > owed else None)
    if owed == count + 1 and TOKENS not in candidate.dump:  # these are only the tokens that it was fed
        return Ending(convention=Convention.LAST_POSITION_UNRUN)
    if tokens[-1:] == [EOS] or (eos and eos.is_near_tie):
        return Ending(convention=None if owed is None else Convention.STOPS_AT_EOS, is_early=True)
    return _of_early_stop(measured, candidate, tokens, eos)


def _of_early_stop(measured: Measured, candidate: Candidate, tokens: list[int], eos: Choice | None) -> Ending:
    owed, count, repeats = positions_left(measured), len(tokens), final_repeats(tokens)
    stated, capped = candidate.dump.sidecar(TOKENS).get("stop_reason"), count == candidate.request.max_tokens
    if stated in _CAPS or (stated == "repetition" and count >= _ENDLESS and repeats >= _FEWEST_REPEATS):
        return Ending(convention=None if capped else Convention.STATED_STOP, is_early=True)
    if capped and stated != "repetition":
        if repeats == _KNOWN_GUARD and len(set(tokens[-repeats:])) == 1:
            message = f"A repeat guard would stop just where the cap does. Raise the cap, or {_STATE_IT}."
            return Ending(Status.UNDECIDED, message)
        return Ending(is_early=True)
    message = f"Stops after {count} tokens, where the reference goes on" + (f" with {eos.best}." if eos else ".")
    in_the_flush = owed is not None and owed - count <= measured.scene.case.delay + RIGHT_PAD_TOKENS
    in_a_pause = owed is not None and all(token < CONTROL_TOKENS for token in tokens[-_FEWEST_REPEATS:])
    if stated == "repetition" or (repeats >= _FEWEST_REPEATS and not in_the_flush and not in_a_pause):
        message += f" Its last phrase comes {repeats} times. If a cap stopped it there, {_STATE_IT}."
        return Ending(Status.FAIL, message, cause=REPEAT_GUARD)
    if owed is not None:
        return Ending(Status.FAIL, f"{message} This audio gives {owed}: only EOS or its end stops the tokens.")
    return Ending(
        Status.FAIL, f"{message} Only EOS ends the text, or a cap that both the port and the check are given."
    )
