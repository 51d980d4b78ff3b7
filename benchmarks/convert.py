"""Conversion beside a synced copy and beside the bare quantiser: python -m benchmarks.convert"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import benchmark, fixture, measure, voxgate, warm


def synced_copy(shards, work):
    run = measure("sh", "-c", 'out=$1; shift; cat "$@" > "$out" && sync "$out"', "sh", work / "copy", *shards)
    (work / "copy").unlink()
    return run


def converted(source, kind, work):
    run = voxgate("convert", source, "--type", kind, "-o", work / "out.gguf", "--force")
    size, inspected = (work / "out.gguf").stat().st_size, voxgate("inspect", work / "out.gguf")
    (work / "out.gguf").unlink()
    return run, f"{run.gigabytes:.2f} GB peak, file {size / 1e9:.2f} GB, inspect {inspected.seconds:.2f} s"


def beside_copy(source, kind, work, rounds=3):
    shards, copies, runs = sorted(source.glob("model*.safetensors")), [], []
    for _ in range(rounds):
        warm(*shards)
        os.sync()
        copies.append(synced_copy(shards, work).seconds)
        warm(*shards)
        os.sync()
        run, facts = converted(source, kind, work)
        runs.append(run.seconds)
    ours, copy = statistics.median(runs), statistics.median(copies)
    print(f"{source.name} {kind}: {ours:.1f} s, {ours / copy:.2f} times a synced copy ({copy:.1f} s); {facts}")


def bare_quantiser(source, kind):
    """Only the calls to ggml, on every slice of the real weights, with all cores busy."""
    import numpy as np

    from voxgate import api
    from voxgate.files import ggml
    from voxgate.files.gguf_file import row_slices

    plan = api.plan(source, api.Build(kind))

    def quantise(job):
        name, rows = job
        values = plan.checkpoint.tensors[name].rows(*rows).astype(np.float32)
        started = time.perf_counter()
        ggml.encode(values, plan.tensors[name].type)
        return time.perf_counter() - started

    quantised = {name: info for name, info in plan.tensors.items() if info.type.quantised}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [(name, rows) for name, info in quantised.items() for rows in row_slices(info.shape)]
        return sum(pool.map(quantise, jobs)) / os.cpu_count()


WIDE = """
import sys
from dataclasses import replace
from pathlib import Path
from voxgate.fixtures import build, shapes, weights
hp = shapes.with_depth(shapes.SHAPES["full-2507"], 2, 3)
hp = replace(hp, decoder=replace(hp.decoder, width=5120, ffn=32768))
build.write_checkpoint(hp, Path(sys.argv[1]), weights.random(0))
"""

if __name__ == "__main__":
    with benchmark(__doc__, "bf16", "realtime", "q8_0", "widths", "q4_k_m") as (work, parts, _):
        for kind in sorted({"bf16", "q8_0"} & set(parts)):
            beside_copy(fixture("full-2507", work), kind, work)
        if "realtime" in parts:
            beside_copy(fixture("full-2602", work), "bf16", work)
        if "widths" in parts:
            measure(sys.executable, "-c", WIDE, work / "24b-widths")
            for kind in ("bf16", "q8_0"):
                print(f"the 24B's widths, {kind}: {converted(work / '24b-widths', kind, work)[1]}")
        if "q4_k_m" in parts:
            warm(*fixture("full-2507", work).glob("model*.safetensors"))
            (run, facts), bare = (
                converted(work / "full-2507", "q4_k_m", work),
                bare_quantiser(work / "full-2507", "q4_k_m"),
            )
            print(
                f"full-2507 q4_k_m: {run.seconds:.0f} s, {run.seconds / bare:.2f} times the quantiser "
                f"({bare:.0f} s); {facts}"
            )
