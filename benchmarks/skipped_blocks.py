"""On trained weights, a port that skips any one block must never pass: python -m benchmarks.skipped_blocks"""

import sys
from collections import Counter
from functools import cache
from itertools import product
from unittest import mock

from benchmarks.common import benchmark
from tests import hf_port
from tests.helpers import SHORT, VERDICT_ONLY, checked, hf_model, model
from voxgate.audio import load_audio
from voxgate.fixtures.shapes import SHAPES
from voxgate.model.gates import Graph
from voxgate.parity.explain import skipped_blocks
from voxgate.parity.replay.executor import Executor
from voxgate.parity.replay.trace import digest_rows
from voxgate.request import Request

NAME = "trained-2507"
KEPT_STAGES = 3000
SETS = {"logits-only": hf_port.LOGITS_ONLY, "recommended": hf_port.RECOMMENDED, "full": hf_port.FULL}
# The port is in bf16 for that arithmetic. For the others it is in float32, which fits under a limit most easily.
DTYPES = {"bf16": "bfloat16", "ggml": "float32", "f16": "float32", "f32": "float32", "ggml-arm": "float32"}
GRAPH = Graph(SHAPES[NAME])
BLOCKS = [gate.name for gate in GRAPH if gate.stack]


@cache
def port(dtype):
    return hf_model(model(NAME), dtype)


def dump_without(block, dtype, request, work):
    """Each set of gates, in a folder of its own."""
    folder = work / f"{dtype}-{block}-{request.max_tokens}"
    if not folder.exists():
        with hf_port.modules_by_gate(port(dtype))[block].register_forward_hook(lambda _, inputs, __: inputs[0]):
            gates = hf_port.generated_gates(
                port(dtype), model(NAME), load_audio(SHORT), request, max_new_tokens=request.max_tokens
            )
        folder.mkdir()
        for name, patterns in SETS.items():
            hf_port.save(gates, folder / name, patterns)
    return folder


def remembering_stages():
    """The ports differ in one block, so most of the reference's work for one has been done for another."""
    compute, known = Executor._output, {}

    def output(executor, loaded, variation, inputs, rows):
        if loaded.stage.table:
            return compute(executor, loaded, variation, inputs, rows)
        key = (loaded.stage.gate, variation, str(rows), *map(digest_rows, inputs))
        known[key] = known.pop(key) if key in known else compute(executor, loaded, variation, inputs, rows)
        if len(known) > KEPT_STAGES:
            del known[next(iter(known))]
        return known[key]

    return mock.patch.object(Executor, "_output", output)


def verdict(block, arithmetic, gates, tokens, work):
    """Screening, naming and the replay of other blocks' skips can only add faults or doubts, so they are left out."""
    request, open_blocks = Request(language="en", max_tokens=int(tokens)), skipped_blocks._open_blocks
    folder = dump_without(block, DTYPES[arithmetic], request, work) / gates

    # In a full dump, a block is judged from its own input whatever else is selected.
    selected = [block, *GRAPH[block].inputs] if gates == "full" else []

    def only_this_one(*arguments):
        return open_blocks(*arguments[:-1], [stage for stage in arguments[-1] if stage.gate == block])

    with mock.patch.object(skipped_blocks, "_open_blocks", only_this_one):
        options = {"arithmetic": arithmetic, "request": request, "gate": selected, **VERDICT_ONLY}
        return checked(NAME, candidate=folder, **options).verdict.value


if __name__ == "__main__":
    passes = 0
    # One token is the least evidence that a port can give. The widest limit is also tried with nine.
    cells = [f"{arithmetic}/{gates}/1" for arithmetic, gates in product(DTYPES, SETS)]
    cells.append("bf16/logits-only/9")
    with benchmark(__doc__, *cells) as (work, parts, _), remembering_stages():
        for part in parts:
            verdicts = {block: verdict(block, *part.split("/"), work) for block in BLOCKS}
            passed = [block for block, found in verdicts.items() if found == "pass"]
            print(f"{part}: {dict(Counter(verdicts.values()))}", *passed)
            passes += "pass" in verdicts.values()
    sys.exit(bool(passes))
