"""Ports that are imitations of rounding, with seeds that no limit uses. They are cheap enough to count a rate."""

from itertools import count, product

from benchmarks.trained import REQUEST, gate_sets
from tests import hf_port
from voxgate import api
from voxgate.audio import load_audio
from voxgate.convert.verify import verify_files
from voxgate.files.model_files import ModelFiles
from voxgate.model.arithmetic import Arithmetic
from voxgate.model.gates import PROJECTED, Graph, logits_gate
from voxgate.parity.measure.search import greedy
from voxgate.parity.options import Options
from voxgate.parity.reference import ALL_LOGITS, IDS, SAMPLES, Reference
from voxgate.parity.replay import Executor, Hypothesis, Trace
from voxgate.parity.replay.storage import FileStorage
from voxgate.request import Request

_SEEDS = count(1000)


def traced(source, audio, gguf=None):
    """The reference's own greedy run, on the file's weights."""
    checkpoint, files = api.open_checkpoint(source), gguf and ModelFiles.open(gguf, None)
    storage = FileStorage(checkpoint, files, files and verify_files(files, checkpoint))
    trace = Trace(Reference(checkpoint.files, checkpoint.hp, storage=storage).case(load_audio(audio), REQUEST))
    tokens = greedy(trace.case, trace[PROJECTED], REQUEST.max_tokens)
    trace.decode(tokens[:-1], range(len(tokens)))
    return trace


def _gates(trace, arithmetic):
    """It is fed the reference's tokens, and so ends with the first token that it would choose otherwise."""
    case, graph = trace.case, Graph(trace.case.hp)
    fed = trace[IDS][len(case.prompt) :].tolist()
    variation = Hypothesis(Arithmetic.parse(arithmetic)).imitated(next(_SEEDS))
    executor = Executor(case, {name: trace[name] for name in (SAMPLES, IDS)}, [variation])
    stages = executor.run("Imitating", [*case.stages, case.head(range(len(fed) + 1))], bar=False)
    values = {stage.gate: executor.values[stage.gate][0] for stage in stages}
    chosen = values[ALL_LOGITS].argmax(1).tolist()
    last = next((step for step, token in enumerate(fed) if token != chosen[step]), len(fed))
    gates = {logits_gate(step): values[ALL_LOGITS][step] for step in range(last + 1)}
    for gate in (gate for gate in graph if gate.is_activation):
        gates[gate.name] = values[gate.name][: len(case.prompt) + last if gate.side == "dec" else None]
    return gates | {"tokens": chosen[: last + 1]}


def held_out_checks(source, audio, work, rounds):
    """The options of one check for each round, arithmetic and set of gates. Each has a seed of its own."""
    gguf = api.convert(source, work / f"{source.name}-held-out.gguf", api.Build("q8_0"), force=True)
    files = {"f32": None, "bf16": None, "ggml": gguf}
    traces = {file: traced(source, audio, file) for file in (None, gguf)}
    sets = gate_sets(traces[None].case.hp)
    for number, (arithmetic, file), name in product(range(rounds), files.items(), sets):
        gates = _gates(traces[file], arithmetic)
        folder = hf_port.save(gates, work / "dump", sets[name])
        request = Request(language=REQUEST.language, max_tokens=len(gates["tokens"]))
        options = Options(source, file, audio=[audio], request=request, candidate=folder, arithmetic=arithmetic)
        yield f"round {number}, {arithmetic}, {name}", options
        for path in folder.iterdir():
            path.unlink()
