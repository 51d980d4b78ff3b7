"""Which wrong gates stand in the way of judging another, so that it can be blamed for nothing."""

import math
from collections.abc import Collection

from voxgate.model.gates import EMBEDDED, HIDDEN, LOGITS, PROMPT, Side
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.reference import IDS
from voxgate.parity.replay import Region


def carried_through(measured: Measured, region: Region) -> list[str]:
    """The wrong gates through which the reference had to carry some of the region's input by itself."""
    on_the_way = measured.replayer.segment(region).names - {region.stage.gate}
    return [name for name, gate in measured.gates.items() if name in on_the_way and gate.is_wrong]


def _misaligned(measured: Measured, explained: Collection[str]) -> list[str]:
    """Decoder gates of a wrong length, or with other ids, after which nobody knows the row that a step reads."""
    compared = (measured.region_of[name] for name, gate in measured.gates.items() if gate.error)
    names = [region.gate.name for region in compared if region.has_wrong_length and region.gate.side is Side.DECODER]
    return names + [EMBEDDED] * (EMBEDDED in measured.gates and EMBEDDED not in explained)


def against_the_search(measured: Measured) -> list[str]:
    """The wrong gates that mislead a search for the port's tokens, which runs a right decoder on the port's audio."""
    replayer = measured.replayer
    searched = replayer.decoding(replayer.tokens).segment(replayer.whole(HIDDEN)).names
    return [name for name, gate in measured.gates.items() if gate.is_absurd or (gate.is_wrong and name in searched)]


def past_the_tokens(measured: Measured) -> list[str]:
    """The logits of steps that the port's tokens do not reach."""
    graph, last_step = measured.replayer.graph, len(measured.replayer.tokens)
    return [name for name in measured.gates if (graph[name].step or 0) > last_step]


def wrong_logits(measured: Measured, last_step: float = math.inf) -> list[str]:
    steps = ((name, measured.replayer.graph[name].step) for name, gate in measured.gates.items() if gate.is_wrong)
    last_step = min(last_step, len(measured.replayer.tokens))
    return [name for name, step in steps if step is not None and step <= last_step]


def wrong_inputs(measured: Measured, region: Region, explained: Collection[str]) -> list[str]:
    """The gates that leave the region's input unknown or absurd."""
    segment = measured.replayer.segment(region)
    inputs = {*segment.origin, *segment.names} - {region.stage.gate}
    found = [name for name in carried_through(measured, region) if name not in explained]
    found += [name for name, gate in measured.gates.items() if name in inputs and gate.is_absurd]
    if IDS in inputs and measured.prompt_unreadable:
        found.append(PROMPT)
    if region.gate.step is None:
        return found
    found += _misaligned(measured, explained)
    if region.gate.step > measured.decoding.sure_steps:
        found += against_the_search(measured) + wrong_logits(measured, measured.decoding.sure_steps)
    return found


def all_steps(measured: Measured) -> Region:
    """Stands for the logits behind all of the port's tokens, dumped or not."""
    case = measured.replayer.case
    return Region((measured.replayer.graph[LOGITS],), case.head([0]), since=len(case.prompt) - 1)


def behind_the_tokens(measured: Measured) -> list[str]:
    """The wrong gates that bear on which tokens the reference expects."""
    return carried_through(measured, all_steps(measured)) + wrong_logits(measured)


def wrong_inputs_of_tokens(measured: Measured, explained: Collection[str]) -> list[str]:
    unexplained = [name for name in wrong_logits(measured) if name not in explained]
    return wrong_inputs(measured, all_steps(measured), explained) + unexplained
