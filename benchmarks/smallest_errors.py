"""The smallest errors that a check catches on trained weights: python -m benchmarks.smallest_errors"""

from dataclasses import replace

import torch

from benchmarks import trained
from benchmarks.common import benchmark
from benchmarks.held_out import traced
from voxgate.files.dumps import Dump
from voxgate.model.arithmetic import Arithmetic
from voxgate.model.gates import Graph
from voxgate.parity.family_rules import Progress
from voxgate.parity.measure import Comparison, row_sizes
from voxgate.parity.measure.sweep import measure
from voxgate.parity.replay import Hypothesis, Patch, Reader, Replayer

PORTS = ("float32", "f16", "bf16", "ggml, BF16", "ggml, Q8_0")
# The decoder of `medium` is that of trained-2507.
BLOCKS = {"trained-2507": {"enc": (1, 3, 5), "dec": (1, 16, 28)}, "medium": {"enc": (1, 12, 22)}}


def without_ffn(case, stage):
    return [Patch(modules={"fc2|mlp": lambda _, forward, x: 0 * forward(x)})]


def with_full_limits(replayer, gate):
    """The block's comparison after every imitation, and what its FFN adds."""
    measured = measure(replayer, [gate], Progress.ALL_TOKENS)
    replayer, region, declared = measured.replayer, measured.region_of[gate], replayer.declared
    *outputs, lacking = replayer.replay(region, [declared.exact, *declared.imitations, without_ffn])
    return Comparison.of(replayer, region, outputs), outputs[0] - lacking


def smallest(at, change):
    """The least multiple of this change that puts the port's rows over a limit, to within 2%."""
    low, high = 1e-7, 10
    while high > 1.02 * low:
        middle = (low * high) ** 0.5
        holds = replace(at, found=at.found + middle * change).holds
        low, high = (middle, high) if holds else (low, middle)
    return high


def unlisted(at):
    """A random direction in each row, of that row's size."""
    noise = torch.randn(at.found.shape, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.normalize(noise) * row_sizes(at.clean).float()[:, None]


if __name__ == "__main__":
    with benchmark(__doc__, *BLOCKS) as (work, parts, audio):
        print("| Model | Port | Gate | Row noise | Gain | Gain of the FFN | Unlisted | Times the noise |")
        for name, port in ((name, port) for name in parts for port in PORTS):
            options = trained.PORTS[port].options(trained.source(name, work), audio, work)
            trace = traced(options.source, audio, options.gguf)
            hp, declared = trace.case.hp, Hypothesis(Arithmetic.parse(options.arithmetic))
            reader = Reader(Dump(options.candidate), Graph(hp), hp.vocab, "cpu")
            for gate in (f"{side}.block.{n}.out" for side, numbers in BLOCKS[name].items() for n in numbers):
                at, ffn = with_full_limits(Replayer(trace.case, reader, declared, trace, None, True), gate)
                assert at.holds, (name, port, gate)
                noise = float(at.deviation.by_row.median())
                found = [smallest(at, change) for change in (at.clean, ffn, unlisted(at))]
                figures = " | ".join(f"{figure:.1e}" for figure in (noise, *found))
                print(f"| {name} | {port} | {gate} | {figures} | {found[-1] / noise:.1f} |")
