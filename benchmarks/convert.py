"""Conversion beside a synced copy and beside the bare quantiser: python -m benchmarks.convert"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import benchmark, fixture, measure, voxgate, warm


def synced_copy(shards, work):
    run = measure("sh", "-c", 'out=$1; shift; cat "$@" > "$out" && sync "$out"', "sh", work / "copy", *shards)
    (work / "copy").unlink()
    return run


def converted(source, kind, work, layout="transcribe.cpp"):
    run = voxgate("convert", source, "--type", kind, "--layout", layout, "-o", work / "out.gguf", "--force")
    paths = [Path(line) for line in run.output.splitlines()]
    size, inspected = sum(path.stat().st_size for path in paths), voxgate("inspect", paths[0])
    for path in paths:
        path.unlink()
    return run, f"{run.gigabytes:.2f} GB peak, file {size / 1e9:.2f} GB, inspect {inspected.seconds:.2f} s"


def beside_copy(source, kind, work, layout="transcribe.cpp", rounds=3):
    shards, copies, runs = sorted(source.glob("model*.safetensors")), [], []
    for _ in range(rounds):
        warm(*shards)
        os.sync()
        copies.append(synced_copy(shards, work).seconds)
        warm(*shards)
        os.sync()
        run, facts = converted(source, kind, work, layout)
        runs.append(run.seconds)
    ours, copy = statistics.median(runs), statistics.median(copies)
    print(
        f"{source.name} {kind}, {layout}: {ours:.1f} s, {ours / copy:.2f} times a synced copy ({copy:.1f} s); {facts}"
    )
    return ours


def llama_cpps_converter(script, source, work, ours):
    """It runs once for each file, and does not sync, which is added. voxgate then proves what it wrote."""
    runs = []
    with tempfile.TemporaryDirectory(dir=work) as folder:
        warm(*source.glob("model*.safetensors"))
        for more in ([], ["--mmproj"]):
            runs.append(measure(sys.executable, script, source, "--outtype", "bf16", "--outfile", folder, *more))
        seconds = sum(run.seconds for run in runs) + measure("sync").seconds
        peak, proof = max(run.gigabytes for run in runs), voxgate("verify", *Path(folder).iterdir(), "--source", source)
    print(f"llama.cpp's converter: {seconds:.1f} s, {seconds / ours:.2f} times voxgate's; {peak:.2f} GB peak")
    print(f"verify --source on its files: {proof.seconds:.1f} s, {proof.output.split()[0]}")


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
    with benchmark(__doc__, "bf16", "realtime", "q8_0", "llama", "widths", "q4_k_m") as (work, parts, _):
        for kind in sorted({"bf16", "q8_0"} & set(parts)):
            beside_copy(fixture("full-2507", work), kind, work)
        if "realtime" in parts:
            beside_copy(fixture("full-2602", work), "bf16", work)
        if "llama" in parts:
            seconds = beside_copy(fixture("full-2507", work), "bf16", work, "llama.cpp")
            if script := os.environ.get("LLAMA_CONVERTER"):  # the path of convert_hf_to_gguf.py
                llama_cpps_converter(script, work / "full-2507", work, seconds)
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
