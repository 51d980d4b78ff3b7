"""Whether a port's tokens end where they should: at an EOS, at the end of the audio, or at a stated cap."""

from dataclasses import dataclass
from itertools import groupby

from voxgate.engines.engine import Candidate
from voxgate.model.gates import TOKENS
from voxgate.model.hparams import RIGHT_PAD_TOKENS
from voxgate.model.vocabulary import CONTROL_TOKENS, EOS
from voxgate.parity import policy
from voxgate.parity.catalogue.symptoms import REPEAT_GUARD
from voxgate.parity.measure import Choice
from voxgate.parity.result import Convention, Fault

_CAPS = ("max_tokens", "budget", "context")
_LONGEST_PHRASE = 32
_STATE_IT = 'have the port write "stop_reason": "max_tokens" in tokens.json'


@dataclass(frozen=True)
class Ending:
    fault: Fault | None = None
    open_question: str = ""
    convention: Convention | None = None
    is_early: bool = False  # a right stop, by EOS or a cap, with audio left over


def _wrong(message: str) -> Ending:
    return Ending(Fault(TOKENS, message))


def final_repeats(tokens: list[int]) -> int:
    """How often the phrase that ends the tokens is said in a row; or 0 if a guard would have stopped them earlier."""
    most = 0
    for period in range(1, _LONGEST_PHRASE + 1):
        echoes = (token == earlier for token, earlier in zip(tokens[period:], tokens, strict=False))
        runs = [len(list(run)) * same for same, run in groupby(echoes)]
        if runs and runs[-1] > max(runs[:-1], default=0):
            most = max(most, runs[-1] // period + 1)
    return most


def ending_of(tokens: list[int], candidate: Candidate, expected: int | None, delay: int, eos: Choice | None) -> Ending:
    """`expected` is the count that the audio gives, if it does. `eos` is an EOS after the last token, listed or not."""
    count = len(tokens)
    if expected is None and EOS in tokens[:-1]:
        return _wrong(f"It goes on after the EOS at token {tokens.index(EOS)}.")
    if expected is not None and count > expected + 1:
        return _wrong(f"It has {count} tokens, but this audio gives {expected}. Flush the right padding once.")
    if expected is not None and count >= expected:
        return Ending(convention=Convention.LAST_POSITION_TOKEN if count > expected else None)
    if expected == count + 1 and TOKENS not in candidate.dump:  # these are only the tokens that it was fed
        return Ending(convention=Convention.LAST_POSITION_UNRUN)
    if tokens[-1:] == [EOS] or (eos and eos.is_near_tie):
        return Ending(convention=None if expected is None else Convention.STOPS_AT_EOS, is_early=True)
    return _early_stop(tokens, candidate, expected, delay, eos)


def _early_stop(
    tokens: list[int], candidate: Candidate, expected: int | None, delay: int, eos: Choice | None
) -> Ending:
    count, repeats = len(tokens), final_repeats(tokens)
    stated, cap = candidate.dump.sidecar(TOKENS).get("stop_reason"), candidate.request.max_tokens
    capped = count == cap
    if stated in _CAPS and cap and count < cap:
        return _wrong(f"It stops after {count} tokens and gives {stated} as the reason, but its cap is {cap}.")
    if stated in _CAPS or (stated == "repetition" and count >= policy.ENDLESS and repeats >= policy.FEWEST_REPEATS):
        return Ending(convention=None if capped else Convention.STATED_STOP, is_early=True)
    if capped and stated != "repetition":
        if repeats == policy.KNOWN_GUARD and len(set(tokens[-repeats:])) == 1:
            return Ending(
                open_question=f"A repeat guard would stop just where the cap does. Raise the cap, or {_STATE_IT}."
            )
        return Ending(is_early=True)
    message = f"It stops after {count} tokens, where the reference goes on" + (f" with {eos.best}." if eos else ".")
    in_the_flush = expected is not None and expected - count <= delay + RIGHT_PAD_TOKENS
    in_a_pause = expected is not None and all(token < CONTROL_TOKENS for token in tokens[-policy.FEWEST_REPEATS :])
    if stated == "repetition" or (repeats >= policy.FEWEST_REPEATS and not in_the_flush and not in_a_pause):
        message += f" Its last phrase comes {repeats} times. If a cap stopped it there, {_STATE_IT}."
        return Ending(Fault(TOKENS, message, (REPEAT_GUARD.id,), REPEAT_GUARD.remedy))
    if expected is not None:
        return _wrong(f"{message} This audio gives {expected}, and only EOS or its end stops the tokens.")
    return _wrong(f"{message} Only EOS ends the text, or a cap that both the port and the check are given.")
