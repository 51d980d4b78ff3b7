"""The second step: which wrong gates are wrong by themselves, and which only follow from another."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from voxgate.model.gates import EMBEDDED, HIDDEN, LOGITS, PROMPT, Graph, Side
from voxgate.parity.measure.distances import MARGIN
from voxgate.parity.measure.sweep import Measured
from voxgate.parity.reference.model import IDS
from voxgate.parity.replay.conventions import Convention
from voxgate.parity.replay.replayer import Subject
from voxgate.parity.result import Fault, GateResult, Status


@dataclass(frozen=True)
class Outcome:
    """What was found at a gate, before `--allow` is applied."""

    result: GateResult
    faults: tuple[Fault, ...] = ()  # that show here, whether or not for the first time
    follows: tuple[str, ...] = ()  # the wrong gates that it inherits from
    excused: GateResult | None = None  # the result if all those faults are allowed
    conventions: tuple[Convention, ...] = ()


def failing(result: GateResult) -> Outcome:
    """For a fault that has no name."""
    return Outcome(result, (Fault(result.name, result.message, first_row=result.first_row),))


def inheriting(result: GateResult, ancestors: Collection[str], excused: GateResult | None = None) -> Outcome:
    message = f"Follows from {next(iter(ancestors))}. {result.message}"
    return Outcome(replace(result, status=Status.INHERITED, message=message), (), tuple(ancestors), excused)


def carried_through(measured: Measured, subject: Subject) -> list[str]:
    """The wrong gates through which the reference had to carry some of the subject's input by itself."""
    on_the_way = measured.scene.segment(subject).names - {subject.stage.gate}
    return [name for name, found in measured.gates.items() if name in on_the_way and found.result.wrong]


def _misaligned(measured: Measured, explained: Collection[str]) -> list[str]:
    """Decoder gates of a wrong length, or with other ids, after which nobody knows the row that a step reads."""
    subjects = (found.subject for found in measured.gates.values() if found.compared)
    misfits = [subject.gate.name for subject in subjects if subject.misfit and subject.gate.side is Side.DECODER]
    return misfits + [EMBEDDED] * (EMBEDDED in measured.gates and EMBEDDED not in explained)


def against_the_search(measured: Measured) -> list[str]:
    """The wrong gates that mislead a search for the port's tokens, which runs a right decoder on the port's audio."""
    scene = measured.scene
    searched = scene.unaided(scene.tokens).segment(scene.whole(HIDDEN)).names
    return [name for name, found in measured.gates.items() if found.absurd or (found.result.wrong and name in searched)]


def spoilers(measured: Measured, subject: Subject, explained: Collection[str]) -> list[str]:
    """The gates that leave the subject's input unknown or absurd, so that it can be blamed for nothing."""
    segment = measured.scene.segment(subject)
    inputs = {*segment.origin, *segment.names} - {subject.stage.gate}
    found = [name for name in carried_through(measured, subject) if name not in explained]
    found += [name for name, gate in measured.gates.items() if name in inputs and gate.absurd]
    if IDS in inputs and measured.prompt_unreadable:
        found.append(PROMPT)
    if subject.gate.step is None:
        return found
    found += _misaligned(measured, explained)
    if subject.gate.step > measured.decoding.sure_steps:
        found += against_the_search(measured) + wrong_logits(measured, measured.decoding.sure_steps)
    return found


def wrong_logits(measured: Measured, last_step: float = math.inf) -> list[str]:
    steps = {gate.name: gate.step for gate in measured.scene.reader.graph if gate.step is not None}
    return [
        name
        for name, found in measured.gates.items()
        if found.result.wrong and name in steps and steps[name] <= last_step
    ]


def _all_steps(measured: Measured) -> Subject:
    """Stands for the logits behind all of the port's tokens, dumped or not."""
    scene = measured.scene
    return Subject((scene.reader.graph[LOGITS],), scene.case.head([0]), slice(0, 1), len(scene.case.prompt) - 1)


def behind_the_tokens(measured: Measured) -> list[str]:
    """The wrong gates that bear on which tokens the reference expects."""
    return carried_through(measured, _all_steps(measured)) + wrong_logits(measured)


def spoilers_of_tokens(measured: Measured, explained: Collection[str]) -> list[str]:
    unexplained = [name for name in wrong_logits(measured) if name not in explained]
    return spoilers(measured, _all_steps(measured), explained) + unexplained


def mark_drifted(outcomes: Mapping[str, Outcome], graph: Graph) -> dict[str, Outcome]:
    """A gate that is right for its input, but far from the reference, inherits that from its wrong ancestors."""
    marked, usual_drift = dict(outcomes), 0.0
    for name, outcome in outcomes.items():
        result, ancestors = outcome.result, graph.ancestors(name)
        if result.status is not Status.PASS or not result.accumulated:
            continue
        drift = result.accumulated
        wrong = tuple(other for other in outcomes if other in ancestors and outcomes[other].result.wrong)
        if not wrong:
            usual_drift = max(usual_drift, drift.rel_l2)
            continue
        past_limits = drift.rel_l2 > (result.limit or 0) or drift.worst_row > (result.row_limit or 0)
        if past_limits and drift.rel_l2 > MARGIN * usual_drift:
            inherited = replace(result, status=Status.INHERITED, message="Right for its input, which is wrong.")
            marked[name] = replace(outcome, result=inherited, follows=wrong, excused=result)
    return marked
