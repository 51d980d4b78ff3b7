"""Where in a stack a fault lies, and the random draws that several kinds share."""

import math
from dataclasses import dataclass

from tests.generated.plants import Plant
from voxgate.model.gates import ENCODED, HIDDEN
from voxgate.model.hparams import Stack

SIDES = ("enc", "dec")
LAST_NORM_GATES = {"enc": ENCODED, "dec": HIDDEN}


@dataclass(frozen=True)
class Place:
    side: str
    stack: Stack
    numbers: tuple[int, ...]  # of its blocks; none for the stack's last norm

    @property
    def gate(self):
        return f"{self.side}.block.{self.numbers[0]}.out" if self.numbers else LAST_NORM_GATES[self.side]

    def blocks(self, port):
        return [port.blocks[self.side][number] for number in self.numbers]

    def norms(self, port):
        if not self.numbers:
            return [port.last_norm[self.side]]
        return [norm for block in self.blocks(port) for norm in (block.norm_attn, block.norm_ffn)]

    def __str__(self):
        if not self.numbers:
            return f"the last {self.side} norm"
        return f"every {self.side} block" if len(self.numbers) > 1 else f"{self.side} block {self.numbers[0]}"


def stack_of(hp, side):
    return hp.encoder if side == "enc" else hp.decoder


def rope_sides(hp):
    return [side for side in SIDES if stack_of(hp, side).rope_theta]


def one_block(random, hp, sides=SIDES):
    side = random.choice(sides)
    stack = stack_of(hp, side)
    return Place(side, stack, (random.randrange(stack.layers),))


def some_blocks(random, hp, sides=SIDES):
    """One block of a stack, or all of them."""
    place = one_block(random, hp, sides)
    every = Place(place.side, place.stack, tuple(range(place.stack.layers)))
    return random.choice([place, every])


def some_norms(random, hp, sides=SIDES):
    """Some blocks, or the last norm."""
    place = some_blocks(random, hp, sides)
    return Place(place.side, place.stack, ()) if random.random() < 0.25 else place


def in_blocks(source, place, description, edit_block, answers, **details):
    """A plant that makes the same edit in each block of a place."""

    def edit(port):
        for block in place.blocks(port):
            edit_block(block)

    return Plant(source, f"{description} in {place}", edit, place.gate, answers, **details)


def in_norms(source, place, description, edit_norm, answers, **details):
    def edit(port):
        for norm in place.norms(port):
            edit_norm(norm)

    return Plant(source, f"{description} in {place}", edit, place.gate, answers, **details)


def log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


def count(random, low, high):
    """A whole number, more often a small one."""
    return int(log_uniform(random, low, high + 1))


def signed_count(random, high):
    return random.choice([-1, 1]) * count(random, 1, high)
