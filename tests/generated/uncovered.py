"""Plants that none of the judge's hypotheses covers. Each must stay unexplained, and be placed at its operation."""

import torch
import torch.nn.functional as F

from tests.generated.plants import Plant
from tests.generated.sources import Source


def _output(module, change):
    return lambda block: getattr(block, module).register_forward_hook(lambda _, __, output: change(output))


def _input(module, change):
    return lambda block: getattr(block, module).register_forward_pre_hook(lambda _, given: change(given[0]))


def _weight(module, change):
    def edit(block):
        weight = getattr(block, module).weight
        weight.data = change(weight.data)

    return edit


def _attention(mix):
    """`mix(scores, values)` takes the place of softmax and the weighted sum."""

    def forward(queries, keys, values, mask, *, attention, scaling, **_):
        keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
        scores = queries @ keys.mT * scaling
        return mix(scores if mask is None else scores.masked_fill(~mask, -torch.inf), values).transpose(1, 2), None

    return lambda block: setattr(block.mixer, "forward", forward)


def _angles(change):
    def edit(block):
        right = block.rotary
        block.rotary = lambda x, positions: change(*right(x, positions))

    return edit


def _activation(function):
    def edit(block):
        module = block.layer.mlp.act_fn if block.gated else block.layer.activation_fn
        module.forward = function

    return edit


def _first_pairs_only(cos, sin):
    turned = torch.arange(cos.shape[-1]) % (cos.shape[-1] // 2) < 3
    return cos.where(turned, 1), sin.where(turned, 0)


def _norm_over_time(block):
    norm = block.norm_attn
    norm.forward = lambda x: F.layer_norm(x, x.shape[1:]) * norm.weight + norm.bias


def _mean_absolute_norm(block):
    norm = block.norm_ffn
    norm.forward = lambda x: x / x.abs().mean(-1, keepdim=True) * norm.weight


def _in_parallel(block):
    block.wiring = lambda own, x: x + own.attend(own.norm_attn(x)) + own.feed_forward(own.norm_ffn(x))


def _residual_halved(block):
    def wiring(own, x):
        x = x + own.attend(own.norm_attn(x))
        return x / 2 + own.feed_forward(own.norm_ffn(x))

    block.wiring = wiring


def _every_other_key(block):
    block.visible = lambda query, key: (key <= query) & ((query - key) % 2 == 0)


def _without_tail(weight):
    return weight * (torch.arange(weight.shape[1]) < weight.shape[1] - 7)


def _in_4_bits(weight):
    step = weight.abs().amax(1, keepdim=True) / 7
    return (weight / step).round() * step


# fmt: off
_IN_BLOCKS = [
    ("2507", "enc.block.1", "attn.in", "one norm over all rows", _norm_over_time),
    ("2602", "enc.block.0", "attn.in", "a norm's weight reversed", _weight("norm_attn", lambda w: w.flip(0))),
    ("2507", "dec.block.1", "attn.q", "a product's last 7 columns lost", _weight("q", _without_tail)),
    ("2602", "enc.block.2", "attn.q", "queries clipped", _output("q", lambda q: q.clamp(-1, 1))),
    ("2602", "dec.block.0", "attn.k", "a bias on the keys", _output("k", lambda k: k + 0.2)),
    ("2507", "enc.block.0", "attn.k", "keys in 4 bits", _weight("k", _in_4_bits)),
    ("2507", "dec.block.2", "attn.v", "values in 8-bit floats",
     _output("v", lambda v: v.to(torch.float8_e4m3fn).float())),
    ("2602", "enc.block.1", "attn.v", "values one channel off", _output("v", lambda v: v.roll(1, 2))),
    ("2602", "dec.block.1", "attn.q_rot", "RoPE on three pairs only", _angles(_first_pairs_only)),
    ("2602", "enc.block.0", "attn.q_rot", "sines and cosines exchanged", _angles(lambda cos, sin: (sin, cos.abs()))),
    ("2507", "dec.block.0", "attn.mixed", "scores capped by tanh",
     _attention(lambda s, v: s.where(s.isinf(), 2 * (s / 2).tanh()).softmax(-1) @ v)),
    ("2602", "dec.block.2", "attn.mixed", "softmax with 1 added to its sum",
     _attention(lambda s, v: F.pad(s, (0, 1)).softmax(-1)[..., :-1] @ v)),
    ("2602", "enc.block.1", "attn.mixed", "every other key masked", _every_other_key),
    ("2507", "enc.block.2", "attn.mixed", "the heads' outputs interleaved",
     _input("out", lambda x: x.unflatten(-1, (2, -1)).mT.flatten(-2))),
    ("2507", "dec.block.1", "attn.out", "an output row lost",
     _weight("out", lambda w: w * (torch.arange(len(w)) != 5)[:, None])),
    ("2602", "dec.block.1", "attn.out", "a GELU after the output layer", _output("out", F.gelu)),
    ("2602", "enc.block.2", "ffn.in", "a norm by the mean absolute value", _mean_absolute_norm),
    ("2507", "dec.block.0", "ffn.in", "attention and FFN in parallel", _in_parallel),
    ("2507", "enc.block.1", "ffn.hidden", "ReLU squared", _activation(lambda x: F.relu(x).square())),
    ("2602", "dec.block.0", "ffn.hidden", "a sigmoid for the gate", _activation(torch.sigmoid)),
    ("2602", "enc.block.0", "ffn.out", "a matrix in 4 bits", _weight("ffn_last", _in_4_bits)),
    ("2507", "dec.block.2", "ffn.out", "a product's last 7 columns lost", _weight("ffn_last", _without_tail)),
    ("2602", "dec.block.2", "out", "the residual halved", _residual_halved),
]
# fmt: on


def _in_block(family, place, part, description, edit):
    side, _, number = place.split(".")

    def plant(port):
        edit(port.blocks[side][int(number)])

    return place, Plant(Source(family), description, plant, f"{place}.out", inner_gate=f"{place}.{part}")


def _in_stem(family, gate, number, description, activation):
    def plant(port):
        port.stem.activations[number] = activation

    return "enc.conv", Plant(Source(family), description, plant, gate, inner_gate=f"enc.conv.{number}.out")


UNCOVERED = [  # each with the place whose inner gates show it
    *(_in_block(*row) for row in _IN_BLOCKS),
    _in_stem("2507", "enc.block.0.out", 0, "no GELU after the first convolution", torch.nn.Identity()),
    _in_stem("2602", "enc.embedder.out", 1, "a tanh after the second convolution", torch.nn.Tanh()),
]
