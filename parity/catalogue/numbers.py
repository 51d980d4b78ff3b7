"""The faults that are a wrong number."""

from collections.abc import Iterator
from functools import partial

import torch

from voxgate.model.gates import ENCODED, HIDDEN, MEL, Side
from voxgate.model.hparams import CHUNK_FRAMES, TOKEN_MS, Stack
from voxgate.parity.reference import WHISPER_STEM, Case
from voxgate.parity.replay import KnownFault, Number, Scale
from voxgate.parity.replay import patches as p

_FURTHEST = 2000  # positions, or tokens of delay


def _of_a_stack(side: Side, last_norm: str) -> Iterator[KnownFault]:
    def fault(name: str, remedy: str, **more: object) -> KnownFault:
        return KnownFault(f"{side}-{name}", remedy, f"{side}.block.*", **more)  # type: ignore[arg-type]

    crossing = {"needs": f"a clip longer than the {side}oder's window", "in_few_rows": True}
    yield KnownFault(f"{side}-norm-eps", "Use the model's norm epsilon.", f"{side}.block.* {last_norm}")
    yield fault("attention-scale", "Scale the scores by 1 / sqrt(head_dim), and load the q and k weights unscaled.")
    yield fault("query-unscaled", "Scale the attention scores by 1 / sqrt(head_dim).")
    yield fault("query-scaled-twice", "Scale by 1 / sqrt(head_dim) once: the query or the scores.")
    yield fault("rope-theta", "Use the model's own RoPE theta.")
    yield fault("rope-scale", "Do not scale the RoPE positions or frequencies.")
    yield fault("position-offset", "Count RoPE positions from 0, and on from those in the cache.")
    yield fault("query-position-offset", "Rotate a position's query and key by the same angle.")
    yield fault("window-too-narrow", "Let each query see `window` keys: its own, and those just before it.", **crossing)
    yield fault("window-too-wide", "Let each query see only `window` keys, counting its own.", **crossing)


_FAULTS = [
    KnownFault("mel-floor", "Floor the log-mel at 8 below its maximum.", MEL),
    KnownFault("mel-offset", "Add 4 to the log-mel, then divide by 4. Keep the samples between -1 and 1.", MEL),
    KnownFault("mel-scale", "Divide the log-mel by 4, after adding 4.", MEL),
    KnownFault("enc-positions-shifted", "Add row t of enc.pos_emb.weight to frame t of each chunk.", WHISPER_STEM),
    *_of_a_stack(Side.ENCODER, ENCODED),
    *_of_a_stack(Side.DECODER, HIDDEN),
    KnownFault("ada-stale-delay", "Compute the ada scales from the current delay, in tokens.", "dec.block.*"),
]
FITTED = {fault.id: fault for fault in _FAULTS}


def floor_depth() -> Number:
    def floored(depth: float) -> p.MakePatch:
        return p.call(torch.maximum, lambda maximum, level, floor: maximum(level, floor + (8 - depth)))

    return Number(FITTED["mel-floor"], floored, 8, (1, 14))


def _frontend() -> Iterator[Number]:
    def offset(added: float) -> p.MakePatch:
        return p.call(torch.maximum, lambda maximum, level, floor: maximum(level, floor) + (added - 4))

    def divided(divisor: float) -> p.MakePatch:
        return p.around(lambda _, run, samples: run(samples) * 4 / divisor)

    yield floor_depth()
    yield Number(FITTED["mel-offset"], offset, 4)
    yield Number(FITTED["mel-scale"], divided, 4, (0.1, 100), Scale.LOGARITHMIC)


def _window(side: Side, stack: Stack) -> Number:
    def visible(size: float) -> p.MakePatch:
        return p.mask(lambda q, k, _: (k <= q) & (q - k < size))

    right = stack.window or stack.positions
    usual = (right - 1, right + 1) if stack.window else ()
    narrow, wide = (FITTED[f"{side}-window-too-{way}"] for way in ("narrow", "wide"))
    return Number(narrow, visible, right, (1, 4 * right), Scale.WHOLE, usual, if_larger=wide)


def _stack(side: Side, stack: Stack) -> Iterator[Number]:
    def epsilon(eps: float) -> p.MakePatch:
        return p.attributes(eps=lambda _: eps, variance_epsilon=lambda _: eps)

    def scores(scale: float) -> p.MakePatch:
        return p.attributes(scaling=lambda _: max(scale, 1e-30))  # torch's causal attention gives NaN at 0

    log, scale = Scale.LOGARITHMIC, stack.head_dim**-0.5
    named = {1: FITTED[f"{side}-query-unscaled"], 1 / stack.head_dim: FITTED[f"{side}-query-scaled-twice"]}
    yield Number(FITTED[f"{side}-norm-eps"], epsilon, stack.eps, (1e-7, 1), log, (1e-6,), may_vanish=True)
    yield Number(FITTED[f"{side}-attention-scale"], scores, scale, (1e-3, 20), log, tuple(named), named)
    if not stack.rope_theta:
        return
    thetas, offsets = (1e4, 1e6, 1e8), (-_FURTHEST, _FURTHEST)
    yield Number(FITTED[f"{side}-rope-theta"], partial(_rope, "theta"), stack.rope_theta, (1e2, 1e10), log, thetas)
    yield Number(FITTED[f"{side}-rope-scale"], partial(_rope, "scale"), 1, (1 / 32, 32), log)
    yield Number(FITTED[f"{side}-query-position-offset"], partial(_rope, "query_offset"), 0, offsets, Scale.WHOLE)
    yield _window(side, stack)


def _rope(setting: str, value: float) -> p.MakePatch:
    return p.rope(**{setting: value})


def position_offset(side: Side, first_row: int) -> Number:
    """From that row on. In a whole block, only the distance between two positions counts."""
    fault, span = FITTED[f"{side}-position-offset"], (-_FURTHEST, _FURTHEST)
    return Number(fault, lambda offset: p.rope(offset=(first_row, offset)), 0, span, Scale.WHOLE)


def numbers(case: Case) -> list[Number]:
    def shifted(rows: float) -> p.MakePatch:
        return p.weights(lambda table: table.roll(-int(rows), 0), "embed_positions.weight")

    hp, delay = case.hp, case.delay
    found = [*_frontend(), *_stack(Side.ENCODER, hp.encoder), *_stack(Side.DECODER, hp.decoder)]
    if case.rules.has_delay:
        span = (0, max(_FURTHEST, delay * TOKEN_MS))
        return [*found, Number(FITTED["ada-stale-delay"], p.stale_delay, delay, span, Scale.WHOLE, (6, 30))]
    shifts = (-CHUNK_FRAMES / 2, CHUNK_FRAMES / 2)
    return [*found, Number(FITTED["enc-positions-shifted"], shifted, 0, shifts, Scale.WHOLE)]
