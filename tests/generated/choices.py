"""Faults that are a wrong choice: of an activation, of a norm, or of how a block is wired."""

from functools import partial

from torch import nn
from transformers.activations import ACT2FN

from tests.generated import places
from tests.generated.identities import with_identities
from tests.generated.places import in_blocks, in_norms
from tests.generated.plants import Answer, Plant
from voxgate.model.gates import PROJECTED, STEM

# By our name, transformers' name.
ACTIVATIONS = {
    "gelu-exact": "gelu",
    "gelu-tanh": "gelu_pytorch_tanh",
    "gelu-quick": "quick_gelu",
    "silu": "silu",
    "relu": "relu",
}


def _other_activation(random, right):
    return random.choice([name for name in ACTIVATIONS if name != right])


def _activation(name):
    return ACT2FN[ACTIVATIONS[name]]


def stem_activation(random, source):
    name = _other_activation(random, "gelu-exact")

    def edit(port):
        port.stem.activations = nn.ModuleList([_activation(name), _activation(name)])

    gate = STEM if source.hp.family.streams else "enc.block.0.out"
    return Plant(source, f"{name} in the stem", edit, gate, [Answer(f"stem-{name}")])


def projector_activation(random, source):
    name = _other_activation(random, "gelu-exact")

    def edit(port):
        port.projector.act = _activation(name)

    return Plant(source, f"{name} in the projector", edit, PROJECTED, [Answer(f"proj-{name}")])


def ffn_activation(side, random, source):
    place = places.some_blocks(random, source.hp, [side])
    gated = side == "dec" or not source.hp.family.whisper_encoder
    name = _other_activation(random, "silu" if gated else "gelu-exact")

    def edit(block):
        if gated:
            block.layer.mlp.act_fn = _activation(name)
        else:
            block.layer.activation_fn = _activation(name)

    return in_blocks(source, place, name, edit, [Answer(f"{side}-{name}")])


def ada_activation(random, source):
    place = places.some_blocks(random, source.hp, ["dec"])
    name = _other_activation(random, "gelu-exact")

    def edit(block):
        block.ada.forward = nn.Sequential(block.ada.linear1, _activation(name), block.ada.linear2).forward

    return in_blocks(source, place, f"{name} for the ada scale", edit, [Answer(f"ada-{name}")])


def _as_rms(norm):
    norm.forward = lambda x: nn.functional.rms_norm(x, norm.normalized_shape, norm.weight, norm.eps) + norm.bias


def _centred(norm):
    norm.register_forward_pre_hook(lambda _, inputs: inputs[0] - inputs[0].mean(-1, keepdim=True))


def _plus_one(norm):
    norm.weight.add_(1)


def wrong_norm(name, edit, sides, random, source):
    place = places.some_norms(random, source.hp, sides)
    return in_norms(source, place, name, edit, [Answer(f"{place.side}-{name}")])


def _attention(block, x):
    return block.attend(block.norm_attn(x))


def _ffn(block, x):
    return block.feed_forward(block.norm_ffn(x))


def _add_attention(block, x):
    return x + _attention(block, x)


def _add_ffn(block, x):
    return x + _ffn(block, x)


def _norm_after_attention(block, x):
    return block.norm_attn(x + block.attend(x))


def _norm_after_ffn(block, x):
    return block.norm_ffn(x + block.feed_forward(x))


# The steps of each wrong block. A right one has `_add_attention` and then `_add_ffn`.
WIRINGS = {
    "norm-after": (_norm_after_attention, _norm_after_ffn),
    "attention-residual-missing": (_attention, _add_ffn),
    "ffn-residual-missing": (_add_attention, _ffn),
    "attention-missing": (_add_ffn,),
    "ffn-missing": (_add_attention,),
    "attention-repeated": (_add_attention, _add_attention, _add_ffn),
    "ffn-repeated": (_add_attention, _add_ffn, _add_ffn),
    "block-repeated": (_add_attention, _add_ffn, _add_attention, _add_ffn),
}


def rewire(steps, block):
    def wiring(block, x):
        for step in steps:
            x = step(block, x)
        return x

    block.wiring = wiring


def wrong_wiring(name, random, source):
    place = places.some_blocks(random, source.hp)
    answers = with_identities(source.hp, [Answer(f"{place.side}-{name}")], place)
    return in_blocks(source, place, name, partial(rewire, WIRINGS[name]), answers)


def block_skipped(random, source):
    place = places.one_block(random, source.hp)
    answers = [Answer(f"{place.side}-block-skipped", place.numbers[0])]
    return in_blocks(source, place, "block-skipped", partial(rewire, ()), answers)


def kinds(hp):
    rms_sides = ["dec"] if hp.family.whisper_encoder else places.SIDES
    found = {
        "stem-activation": stem_activation,
        "enc-activation": partial(ffn_activation, "enc"),
        "proj-activation": projector_activation,
        "dec-activation": partial(ffn_activation, "dec"),
        "norm-layer": partial(wrong_norm, "norm-layer", _centred, rms_sides),
        "norm-plus-one": partial(wrong_norm, "norm-plus-one", _plus_one, places.SIDES),
        "block-skipped": block_skipped,
    }
    found |= {name: partial(wrong_wiring, name) for name in WIRINGS}
    if hp.family.streams:
        return found | {"ada-activation": ada_activation}
    return found | {"norm-rms": partial(wrong_norm, "norm-rms", _as_rms, ["enc"])}
