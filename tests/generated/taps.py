"""Record a port's inner gates."""

import torch


def tap(port, places, adjacent_pairs=False):
    """A dict that the next run fills, for places such as `enc.block.1`, `dec.block.0` and `enc.conv`."""
    blocks = {block.name: block for stack in port.blocks.values() for block in stack}
    gates = {}
    for place in places:
        if place == "enc.conv":
            _tap_stem(port.stem, gates)
        else:
            _tap_block(blocks[place], gates, adjacent_pairs)
    return gates


def _tap_stem(stem, gates):
    def append(gate, output):  # a stem may run feed by feed
        rows = output.transpose(1, 2).flatten(0, 1)
        gates[gate] = torch.cat([gates[gate], rows]) if gate in gates else rows

    for number, activation in enumerate(stem.activations):
        gate = f"enc.conv.{number}.out"
        activation.register_forward_hook(lambda _, __, output, gate=gate: append(gate, output))


def _tap_block(block, gates, adjacent_pairs):
    def keep(name, tensor):
        rows = tensor.flatten(0, 1)
        if adjacent_pairs and block.rotary and name in ("attn.q", "attn.k", "attn.q_rot", "attn.k_rot"):
            halves = rows.unflatten(1, (-1, 2, block.stack.head_dim // 2))
            rows = halves.transpose(2, 3).flatten(1)
        gates.setdefault(f"{block.name}.{name}", rows.clone())  # of a sub-layer that runs twice, the first run

    def keep_rotated(_, operands):
        keep("attn.q_rot", operands[0].transpose(1, 2).flatten(2))
        keep("attn.k_rot", operands[1].transpose(1, 2).flatten(2))

    inputs = {"attn.in": block.q, "attn.mixed": block.out, "ffn.in": block.ffn_first, "ffn.hidden": block.ffn_last}
    for name, module in inputs.items():
        module.register_forward_pre_hook(lambda _, given, name=name: keep(name, given[0]))
    outputs = {"attn.q": block.q, "attn.k": block.k, "attn.v": block.v}
    outputs |= {"attn.out": block.out, "ffn.out": block.ffn_last}
    for name, module in outputs.items():
        module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
    if block.rotary:
        block.mixer.register_forward_pre_hook(keep_rotated)
