"""Faults in one tensor, or in the same tensor of every block."""

from dataclasses import dataclass, replace

import torch

from tests.generated import places
from tests.generated.identities import is_norm_weight, same_reordering, with_identities
from tests.generated.plants import Answer, Plant
from tests.generated.sources import entries
from voxgate.model.catalog import Entry

# The tensors outside the blocks, by the starts of their names: the stem, the projector and the last norms.
OTHER_STAGES = (("enc.conv.", "enc.pos_emb."), ("proj.",), ("enc.ln_post.", "enc.final_norm."), ("dec.output_norm.",))
HEADED = ("attn.q.weight", "attn.k.weight", "attn.v.weight", "attn.o.weight", "attn.out.weight")


@dataclass(frozen=True)
class Target:
    entry: Entry  # in the first block of its place
    stage: tuple[Entry, ...]
    place: places.Place | None

    @property
    def names(self):
        return self.in_each_block(self.entry.name)

    @property
    def siblings(self):
        return [other for other in self.stage if other.shape == self.entry.shape and other != self.entry]

    def in_each_block(self, name):
        return [in_block(name, number) for number in self.place.numbers] if self.place else [name]

    def __str__(self):
        return in_block(self.entry.name, "*") if len(self.names) > 1 else self.entry.name


def in_block(name, number):
    side, blocks, _, rest = name.split(".", 3)
    return f"{side}.{blocks}.{number}.{rest}"


def _targets(hp, prefixes, place=None):
    stage = tuple(entry for entry in entries(hp).values() if entry.name.startswith(prefixes))
    return [Target(entry, stage, place) for entry in stage]


def _block_targets(hp, place):
    return _targets(hp, f"{place.side}.blocks.{place.numbers[0]}.", place)


def _target(random, hp, suits=lambda target: True):
    outside = [target for prefixes in OTHER_STAGES for target in _targets(hp, prefixes) if suits(target)]
    if outside and random.random() < 0.25:
        return random.choice(outside)
    inside = _block_targets(hp, places.some_blocks(random, hp))
    return random.choice([target for target in inside if suits(target)])


def _plant(source, target, description, edit, cause, value=None):
    answers = [Answer(cause, value, name) for name in target.names]
    answers = with_identities(source.hp, answers, target.place)
    return Plant(source, f"{target} {description}", edit, target.entry.gate, answers)


def _changing(target, change):
    def edit(port):
        for name in target.names:
            tensor = port.tensor(name)
            tensor.copy_(change(tensor.clone()))

    return edit


def _copying(target, origins):
    def edit(port):
        for name, origin in zip(target.names, origins, strict=True):
            port.tensor(name).copy_(port.tensor(origin))

    return edit


def dropped(random, source):
    target = _target(random, source.hp)
    name = target.entry.name
    blank = torch.ones_like if is_norm_weight(name) else torch.zeros_like
    cause = "enc-bias-dropped" if name.startswith("enc.blocks.") and name.endswith(".bias") else "weight-dropped"
    return _plant(source, target, "dropped", _changing(target, blank), cause)


def scaled(random, source):
    target, factor = _target(random, source.hp), places.log_uniform(random, 0.25, 4)
    edit = _changing(target, lambda tensor: tensor * factor)
    return _plant(source, target, f"times {factor:.4g}", edit, "weight-scaled", factor)


def transposed(random, source):
    target = _target(random, source.hp, lambda target: len(target.entry.shape) == 2)
    rows, columns = target.entry.shape
    edit = _changing(target, lambda matrix: matrix.reshape(columns, rows).T)
    return _plant(source, target, "transposed", edit, "weight-transposed")


def in_16_bits(random, source):
    target, dtype = _target(random, source.hp), random.choice([torch.bfloat16, torch.float16])
    edit = _changing(target, lambda tensor: tensor.to(dtype))
    return _plant(replace(source, float32=True), target, f"in {dtype}", edit, "weight-16-bit")


def _head_order(random, heads):
    """For each slot, the head that it holds."""
    right = list(range(heads))
    turn = random.randrange(1, heads)
    one, other = random.sample(right, 2)
    swapped = [{one: other, other: one}.get(head, head) for head in right]
    orders = [right[::-1], right[turn:] + right[:turn], swapped]
    if divisors := [groups for groups in range(2, heads) if heads % groups == 0]:
        interleaved = torch.arange(heads).reshape(random.choice(divisors), -1).T
        orders.append(interleaved.flatten().tolist())
    return random.choice(orders)


def heads_reordered(random, source):
    target = _target(random, source.hp, lambda target: target.entry.name.endswith(HEADED))
    stack = target.place.stack
    axis = 1 if ".attn.o" in target.entry.name else 0
    order = _head_order(random, target.entry.shape[axis] // stack.head_dim)

    def reorder(matrix):
        heads = matrix.split(stack.head_dim, axis)
        return torch.cat([heads[head] for head in order], axis)

    plant = _plant(source, target, f"with heads {order}", _changing(target, reorder), "weight-heads-reordered")
    twins = [twin for name in target.names for twin in same_reordering(stack, name, order)]
    return replace(plant, answers=[*plant.answers, *twins])


def other_rope_order(random, source):
    place = places.some_blocks(random, source.hp, places.rope_sides(source.hp))
    rotated = [target for target in _block_targets(source.hp, place) if target.entry.name.endswith(HEADED[:2])]
    target = random.choice(rotated)

    def as_pairs(matrix):
        halves = matrix.unflatten(0, (-1, 2, place.stack.head_dim // 2))
        return halves.transpose(1, 2).flatten(0, 2)

    return _plant(source, target, "in adjacent pairs", _changing(target, as_pairs), "weight-heads-reordered")


def from_other_block(random, source):
    place = places.one_block(random, source.hp)
    target = random.choice(_block_targets(source.hp, place))
    other = random.choice([number for number in range(place.stack.layers) if number not in place.numbers])
    edit = _copying(target, [in_block(target.entry.name, other)])
    return _plant(source, target, f"from block {other}", edit, "weight-from-other-block", other)


def from_sibling(random, source):
    target = _target(random, source.hp, lambda target: target.siblings)
    sibling = random.choice(target.siblings).name
    edit = _copying(target, target.in_each_block(sibling))
    return _plant(source, target, f"from {sibling}", edit, "weight-from-sibling")


def kinds(hp):
    return {
        "weight-dropped": dropped,
        "weight-scaled": scaled,
        "weight-transposed": transposed,
        "weight-16-bit": in_16_bits,
        "weight-heads-reordered": heads_reordered,
        "weight-heads-reordered-for-rope": other_rope_order,
        "weight-from-other-block": from_other_block,
        "weight-from-sibling": from_sibling,
    }
