"""Edits that compute exactly the same function, so that no judge could tell them apart.

Each function gives groups of such edits. An answer that is in a group makes all of that group acceptable.
"""

import math
from dataclasses import replace

from tests.generated.places import stack_of
from tests.generated.plants import Answer
from tests.generated.sources import entries
from voxgate.model.catalog import POSITIONS

NEARLY_ZERO = 1e-3  # a fitted factor, where a relative bound has no meaning


def with_identities(hp, answers, place=None):
    """The answers, and then all that are the same as one of them in this place's blocks."""
    found = list(answers)
    for answer in answers:
        groups = list(_groups_outside_blocks(answer))
        for number in place.numbers if place else ():
            groups += _groups_in_block(hp, place.side, number, answer)
        for group in groups:
            if any(_same(answer, member) for member in group):
                found += [replace(member, weight_optional=True, by_identity=True) for member in group]
    # These two are other words for the same edit, so they must still name its tensor.
    biases = [answer for answer in answers if answer.cause == "enc-bias-dropped"]
    found += [replace(answer, cause="weight-dropped", by_identity=True) for answer in biases]
    zeroed = [answer for answer in found if answer.cause == "weight-dropped"]
    return found + [
        replace(answer, cause="weight-scaled", value=0, under=NEARLY_ZERO, by_identity=True)
        for answer in zeroed
        if not is_norm_weight(answer.weight)
    ]


def is_norm_weight(name):
    return name.endswith(".weight") and ("norm" in name or "ln_post" in name)


def _same(one, other):
    return (one.cause, one.weight) == (other.cause, other.weight)


def _dropped(*names):
    return [Answer("weight-dropped", weight=name) for name in names]


def _scaled(factor, *names):
    return [Answer("weight-scaled", factor, name) for name in names]


def _groups_outside_blocks(answer):
    yield _dropped("proj.linear_1.weight", "proj.linear_2.weight")  # no biases, and GELU keeps zero
    yield [*_dropped(POSITIONS), Answer("enc-positions-missing", weight=POSITIONS)]
    yield [Answer("weight-16-bit", weight=POSITIONS), Answer("enc-positions-16-bit", weight=POSITIONS)]
    if answer.value == 1:
        yield [Answer("rows-stale", 1), Answer("rows-repeated", 1)]


def _groups_in_block(hp, side, number, answer):
    prefix = f"{side}.blocks.{number}."
    if answer.weight and not answer.weight.startswith(prefix):
        return
    names = entries(hp)

    def weights(*layers):
        return [f"{prefix}{layer}.weight" for layer in layers if f"{prefix}{layer}.weight" in names]

    def unbiased(layer):
        return f"{prefix}{layer}.bias" not in names

    # The scores are linear in a q or k that has no bias.
    score_weights = weights(*filter(unbiased, ("attn.q", "attn.k")))
    right_scale = stack_of(hp, side).head_dim ** -0.5
    yield from _score_groups(side, right_scale, score_weights, answer)

    # With no biases, the attention's result is linear in v and in its output layer.
    if unbiased("attn.v"):
        yield _scaled(answer.value, *weights("attn.v", "attn.o"))
        yield [*_dropped(*weights("attn.v", "attn.o")), Answer(f"{side}-attention-missing")]

    # A gated FFN's product is linear in up and in down, and zero without its gate. Only down may have a bias.
    yield _scaled(answer.value, *weights("ffn.up", "ffn.down"))
    if gated := weights("ffn.gate", "ffn.up", "ffn.down"):
        yield _dropped(*gated) + [Answer(f"{side}-ffn-missing")] * unbiased("ffn.down")

    yield [*_dropped(*weights("ada.linear_1", "ada.linear_2")), Answer("ada-scale-missing")]


def _score_groups(side, right_scale, score_weights, answer):
    cause = f"{side}-attention-scale"
    if answer.cause == "weight-dropped":
        yield [*_dropped(*score_weights), Answer(cause, 0, under=NEARLY_ZERO * right_scale)]
        return
    named_scales = {f"{side}-query-unscaled": 1.0, f"{side}-query-scaled-twice": right_scale**2}
    if answer.cause == "weight-scaled":
        scale = answer.value * right_scale
    elif answer.cause == cause:
        scale = answer.value
    elif answer.cause in named_scales:
        scale = named_scales[answer.cause]
    else:
        return
    named = [Answer(name) for name, value in named_scales.items() if math.isclose(value, scale)]
    yield [Answer(cause, scale), *named, *_scaled(scale / right_scale, *score_weights)]


def same_reordering(stack, name, order):
    """Query heads that trade places within their KV group do what the output layer's columns would."""
    group = stack.heads // stack.kv_heads
    if any(head // group != slot // group for slot, head in enumerate(order)):
        return []
    twins = {"attn.q.weight": "attn.o.weight", "attn.o.weight": "attn.q.weight"}
    return [
        Answer("weight-heads-reordered", weight=name.replace(one, twin), weight_optional=True, by_identity=True)
        for one, twin in twins.items()
        if name.startswith("dec") and name.endswith(one)
    ]
