"""Tell a wrong tap from a wrong port.

A wrong port goes on from its own wrong tensor, so its next gate is right for that input. A wrong tap makes the next
gate seem wrong too, and that gate holds again once the reference bypasses the tapped one.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from voxgate.parity.catalogue.symptoms import WRONG_STEP, WRONG_TAP
from voxgate.parity.measure import Measured, blame, compare, distance
from voxgate.parity.reference import IDS, SAMPLES
from voxgate.parity.replay import Form, KnownFault, Patch, Region, Replayer
from voxgate.parity.replay.rounding import to_bf16, to_f16
from voxgate.parity.result import Blame, Evidence, Fault

_SHORT_RUN = 2  # wrong gates, after each of which a bypass is tried. After more, it is tried only at their end
_BYPASSED = "But {} is right when this gate is bypassed, so the dump is at fault."
_RIGHT = "the right tensor"
_CLEARLY = 0.5  # of the error must be gone


def _blamed(
    measured: Measured, names: Collection[str], finding: str, kind: KnownFault | None = None, value: int | None = None
) -> dict[str, Evidence]:
    """They share one fault, which is at the first of them."""
    gates = [gate for name, gate in measured.gates.items() if name in names]
    first = gates[0]
    fault = Fault(first.name, f"{first.message} {finding}", first_row=first.first_row, value=value, blame=Blame.DUMP)
    faults = (replace(fault, suspects=(kind.id,), remedy=kind.remedy) if kind else fault,)
    return {gate.name: replace(gate, message=f"{gate.message} {finding}", faults=faults) for gate in gates}


def _holds_instead(replayer: Replayer, region: Region, gates: Sequence[Evidence]) -> list[bool]:
    """For each gate: whether it holds in this other view, under limits that would not have let its error pass."""
    (clean,), found = replayer.replay(region, [replayer.declared.exact]), replayer.found(region)
    errors = [gate.error for gate in gates if gate.error]
    if clean.shape != found.shape or len(errors) < len(gates):
        return [False] * len(gates)
    left = distance(found, clean)
    is_closer = left.rel_l2 < _CLEARLY * errors[0].rel_l2 or left.worst_row < _CLEARLY * errors[0].worst_row
    if region.gate.is_activation and not (is_closer or region.has_wrong_length):
        return [False]
    at = compare(replayer, region, replayer.declared)
    views = [at] if region.gate.is_activation else map(at.row, range(len(gates)))
    return [
        view.holds
        and (region.has_wrong_length or error.rel_l2 > view.limits.tensor or error.worst_row > view.limits.row)
        for view, error in zip(views, errors, strict=True)
    ]


def _without(replayer: Replayer, names: set[str]) -> Replayer:
    return replayer.with_only([name for name in replayer.port_gates if name not in names])


def _look_alikes(replayer: Replayer, region: Region) -> Iterator[tuple[str, Tensor]]:
    """What taps have taken for a gate."""
    stage, declared = region.stage, replayer.declared

    def changed(patch: Patch) -> Tensor:
        form = Form(WRONG_TAP, lambda *_: patch, stages=stage.host)
        return replayer.replay(region, [declared.with_forms(form).exact])[0]

    output = changed(Patch())
    yield _RIGHT, output
    if stage.inputs[0] not in (SAMPLES, IDS):
        taken_in = changed(Patch(around=lambda _, first, *__: first))
        yield "the input of its stage, and not the output", taken_in
    yield "the right values, but they lie in the order [width, time]", output.T.reshape(output.shape)
    yield "the right values, rounded to f16", to_f16(output)
    yield "the right values, rounded to bf16", to_bf16(output)
    if region.gate.stack:
        before_the_ffn = changed(Patch(modules={"fc2|mlp": lambda _, forward, x: 0 * forward(x)}))
        yield "the FFN's output without the residual, as in a block that returns the two apart", output - before_the_ffn
        yield "the residual without the FFN's output, as in a block that returns the two apart", before_the_ffn
        yield "what the block adds, without its input", output - taken_in
    for later in (gate for gate in replayer.graph if region.gate.name in gate.inputs and gate.is_activation):
        following = replace(region, gates=(later,), stage=replayer.whole(later.name).stage)
        yield later.name, replayer.replay(following, [declared.exact])[0]


def _guess(replayer: Replayer, region: Region) -> str:
    if region.gate.part or region.has_wrong_length:
        return ""
    found = replayer.found(region)
    fitting = ((what, rows) for what, rows in _look_alikes(replayer, region) if rows.shape == found.shape)
    errors = {what: distance(found, rows).rel_l2 for what, rows in fitting}
    likeliest = min(errors, key=errors.__getitem__, default=_RIGHT)
    return f" It probably holds {likeliest}." if errors.get(likeliest, 0) < _CLEARLY**2 * errors.get(_RIGHT, 0) else ""


def _bypassed(measured: Measured) -> dict[str, Evidence]:
    replayer, found = measured.replayer, dict[str, Evidence]()
    wrong = [region for region in measured.regions if not measured.holds(region)]
    names = {region.gate.name for region in wrong}
    inputs = {region.gate.name: replayer.port_inputs(region) & names for region in wrong}
    runs: dict[str, set[str]] = {}  # the wrong gates that lead to each without a break
    for region in wrong:
        name, gates = region.gate.name, [measured.gates[gate.name] for gate in region.gates]
        runs[name] = inputs[name].union(*(runs.get(other, ()) for other in inputs[name]))
        if not inputs[name] or (len(runs[name]) > _SHORT_RUN and any(name in others for others in inputs.values())):
            continue
        for tapped in [inputs[name]] + [runs[name]] * (runs[name] != inputs[name]):
            bypass = _without(replayer, tapped)
            if all(_holds_instead(bypass, region, gates)):
                finding = _BYPASSED.format(name)
                first = next(other for other in measured.gates if other in tapped)
                guess = _guess(bypass, measured.region_of[first])
                found |= _blamed(measured, tapped, finding + guess, WRONG_TAP if guess else None)
                runs[name] = set()
                break
    return found


def _unreadable(measured: Measured) -> dict[str, Evidence]:
    """The reference has bypassed these already. Some wrong rows are cleared only by a gate that has them all."""
    found, segment = dict[str, Evidence](), measured.replayer.segment
    holding = [region for region in measured.regions if measured.holds(region)]
    with_all_rows = [region for region in holding if region.is_whole and region.gate.is_activation]
    for gate in (gate for gate in measured.gates.values() if not gate.error):
        witnesses = holding if gate.first_row is None else with_all_rows
        if later := next((region for region in witnesses if gate.name in segment(region).names), None):
            found |= _blamed(measured, [gate.name], _BYPASSED.format(later.gate.name))
    return found


def _of_a_neighbouring_step(measured: Measured) -> dict[str, Evidence]:
    """One step's logits may give the right token by luck, so by themselves they must differ from the tokens."""
    wrong, replayer = blame.wrong_logits(measured), measured.replayer
    regions = [region for region in measured.regions if any(gate.name in wrong for gate in region.gates)]
    tokens, logits = measured.decoding.generated or [], replayer.reader.logits_by_step()
    chose_from_them = all(token == logits[step].argmax() for step, token in enumerate(tokens) if step in logits)
    for shift, which in ((-1, "before"), (1, "after")):
        fitting = 0
        for region in regions:
            stage = replayer.case.head([(gate.step or 0) + shift for gate in region.gates])
            moved = replace(region, stage=stage, since=region.since + shift, until=region.until + shift)
            fitting += sum(_holds_instead(replayer, moved, [measured.gates[gate.name] for gate in region.gates]))
        if fitting > chose_from_them and 2 * fitting >= len(wrong):
            finding = f"But the tokens are right, and the dumped logits are those of the step {which}."
            return _blamed(measured, wrong, finding, WRONG_STEP, shift)
    return {}


def wrong_taps(measured: Measured, tokens_hold: bool) -> dict[str, Evidence]:
    """The gates that are wrong only in the dump. Logits of another step are the port's fault if it chose from them."""
    found = _unreadable(measured) | _bypassed(measured)
    return found or (_of_a_neighbouring_step(measured) if tokens_hold else {})
