"""Prove a GGUF file: against the catalog, its own digests, and the checkpoint that it claims to be."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.checkpoint.tensors import SourceTensor
from voxgate.convert.metadata import model_keys
from voxgate.convert.parallel import in_order
from voxgate.errors import VoxgateError
from voxgate.files import ggml
from voxgate.files.gguf_file import GgufFile, Strings, row_slices, type_code
from voxgate.files.layouts import transcribe_cpp
from voxgate.files.layouts.transcribe_cpp import DIGESTS_KEY, VERSION_KEY, Finding
from voxgate.model.catalog import POSITIONS, Entry, catalog
from voxgate.model.gates import MEL, PROMPT, TOKENS
from voxgate.model.hparams import Hyperparameters
from voxgate.support.terminal import progress

# One step of each type's grid, as a share of its block's largest weight. Rounding stays within it.
_STEP = {
    "Q8_0": 1 / 127,
    "Q6_K": 1 / 24,
    "Q5_K": 1 / 8,
    "Q4_K": 1 / 4,
    "Q5_1": 2 / 31,
    "Q5_0": 1 / 15,
    "Q4_1": 2 / 15,
    "Q4_0": 1 / 7.5,
}
_SMALLEST_SCALE = 2.0**-24 * 4096  # below this, a block's F16 scale underflows
_SAMPLED_WEIGHTS = 1 << 14


@dataclass
class Verification:
    findings: list[Finding] = field(default_factory=list)
    tensors: int = 0
    digests_checked: bool = False
    rounded: dict[str, float] = field(default_factory=dict)  # right but inexact tensors, with their relative L2 error
    runnable: bool = True  # whether it has the checkpoint's tensors in the checkpoint's shapes

    @property
    def passed(self) -> bool:
        return not self.findings


def _gate_of(key: str, hp: Hyperparameters) -> str:
    first_gates = {
        "eos_token": TOKENS,
        "tokenizer.": PROMPT,
        "token_id": PROMPT,
        "delay": PROMPT,
        ".encoder.": "enc.block.0.out",
        ".projector.": "proj.out",
        f"{hp.family.architecture}.": "dec.block.0.out",
    }
    return next((gate for part, gate in first_gates.items() if part in key), MEL)


def _key_findings(file: GgufFile, checkpoint: Checkpoint) -> Iterator[Finding]:
    for key, wanted in model_keys(checkpoint).items():
        found, gate = file.keys.get(key), _gate_of(key, checkpoint.hp)
        if found is None:
            yield Finding(gate, f"key {key} is missing")
        elif file.key_types[key] != type_code(wanted):
            yield Finding(gate, f"key {key} has GGUF type {file.key_types[key]}, not {type_code(wanted)}")
        elif not isinstance(found, Strings | np.ndarray):
            if found != wanted:
                found, wanted = (f"{v:.7g}" if type(v) is float else reprlib.repr(v) for v in (found, wanted))
                yield Finding(gate, f"key {key} is {found}, but the checkpoint has {wanted}")
        elif len(found) != len(wanted):
            yield Finding(gate, f"key {key} has {len(found)} entries, but the checkpoint gives {len(wanted)}")
        elif wrong := next(((n, a, b) for n, (a, b) in enumerate(zip(found, wanted, strict=True)) if a != b), None):
            yield Finding(gate, "key {}: entry {} is {!r}, but the checkpoint gives {!r}".format(key, *wrong))


def _badly_quantised(values: np.ndarray, source: np.ndarray, kind: ggml.TensorType, ours: bool) -> bool:
    largest = np.abs(source).reshape(-1, kind.block_weights).max(axis=1, keepdims=True)
    if (np.abs(values - source).reshape(-1, kind.block_weights) > largest * _STEP[kind.name] + _SMALLEST_SCALE).any():
        return True
    # A fine-tune can differ from its base by less than a step. Quantising some rows again shows it:
    # they land on other steps. Another tool may choose other steps too, but no worse ones.
    rows = slice(None, None, max(1, source.size // _SAMPLED_WEIGHTS))
    again = ggml.decode(ggml.encode(source[rows], kind), kind).reshape(source[rows].shape)
    error = np.linalg.norm(again - source[rows])
    if ours:
        return bool(np.linalg.norm(values[rows] - again) > 0.2 * error)
    return bool(np.linalg.norm(values[rows] - source[rows]) > 1.25 * error + 2**-8 * np.linalg.norm(source[rows]))


def _compare(
    file: GgufFile, name: str, packed: np.ndarray, tensor: SourceTensor, rows: tuple[int, int]
) -> tuple[bool, float, float]:
    """Whether the rows are wrong, their squared error, and the source's squared size."""
    kind, source = file.tensors[name].type, tensor.rows(*rows)
    exact = not kind.quantised and np.array_equal(packed, ggml.encode(source, kind))
    if exact and source.dtype == ggml.float_dtype(kind.name):
        return False, 0.0, 0.0
    source = source.astype(np.float32)
    values = ggml.decode(packed, kind).reshape(source.shape)
    if kind.quantised:
        wrong = _badly_quantised(values, source, kind, VERSION_KEY in file.keys)
    elif tensor.transform == "computed":  # others compute these in float32, where late positions lose digits
        wrong = not np.allclose(values, source, rtol=1e-6, atol=3e-4 if name == POSITIONS else 5e-7)
    elif "LoRA" in tensor.transform:  # another machine sums the update in another order
        ulp = {"F32": 2**-22, "F16": 2**-11, "BF16": 2**-8}[kind.name]
        wrong = not np.allclose(values, source, rtol=ulp, atol=2**-20 * np.abs(source).max() + 2**-25)
    else:
        wrong = not exact and not np.array_equal(values, source)
    return wrong, float(np.square(values - source).sum()), float(np.square(source).sum())


def _check_tensors(file: GgufFile, entries: list[Entry], checkpoint: Checkpoint | None, result: Verification) -> None:
    def examine(job: tuple[Entry, tuple[int, int]]) -> tuple[np.ndarray, bool, tuple[bool, float, float]]:
        name, rows = job[0].name, job[1]
        packed, kind = file.packed(name, *rows), file.tensors[name].type
        finite = ggml.all_finite(
            ggml.decode(packed, kind) if kind.quantised else packed.view(ggml.float_dtype(kind.name))
        )
        with np.errstate(all="ignore"):
            compared = _compare(file, name, packed, checkpoint.tensors[name], rows) if checkpoint else (False, 0.0, 0.0)
        return packed, finite, compared

    listed = file.keys.get(DIGESTS_KEY)
    result.digests_checked = isinstance(listed, Strings) and len(listed) == len(file.tensors)
    digests = dict(zip(file.tensors, listed, strict=True)) if listed is not None and result.digests_checked else {}
    if not digests and (listed is not None or VERSION_KEY in file.keys):
        result.findings.append(Finding(MEL, f"key {DIGESTS_KEY} does not list one digest a tensor"))

    jobs = [(entry, rows) for entry in entries for rows in row_slices(entry.shape)]
    hasher, sums, faults = xxhash.xxh3_128(), np.zeros(2), defaultdict[str, str](str)
    with progress("Verifying", file.size / 1e6, "MB") as advance:
        for (entry, (_, stop)), (packed, finite, (wrong, *squares)) in in_order(examine, jobs):
            name = entry.name
            hasher.update(packed.data)
            sums += squares
            advance(packed.size / 1e6)
            if wrong or not finite:
                faults[name] = faults[name] or ("differs from the checkpoint" if finite else "holds NaN or infinity")
            if stop < entry.shape[0]:
                continue
            if digests and digests[name] != hasher.hexdigest():
                faults[name] = faults[name] or "does not match its digest: the file changed after it was written"
            if faults[name]:
                result.findings.append(Finding(entry.gate, f"tensor {name} {faults[name]}", name))
            elif sums[0]:
                result.rounded[name] = math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0
            hasher.reset()
            sums[:] = 0


def verify_file(
    file: GgufFile, checkpoint: Checkpoint | None = None, gates: Collection[str] | None = None
) -> Verification:
    """With `gates`, only the values of the tensors that feed those are read."""
    transcribe_cpp.require_voxtral(file)
    result = Verification(tensors=len(file.tensors))
    if checkpoint:
        hp = checkpoint.hp
        if (family := file.keys["general.architecture"]) != hp.family.architecture:
            wanted = hp.family.architecture
            other = Finding(PROMPT, f"the model is of the other family: {family}, where the checkpoint is {wanted}")
            return Verification([other], len(file.tensors), runnable=False)
        result.findings += _key_findings(file, checkpoint)
    else:
        try:
            hp = transcribe_cpp.hyperparameters(file)
        except VoxgateError as error:
            return Verification([Finding(MEL, str(error))], len(file.tensors), runnable=False)
    structure = list(transcribe_cpp.structure_findings(file, hp))
    result.findings += structure
    result.runnable = not structure
    if result.runnable:
        _check_tensors(
            file, [entry for entry in catalog(hp) if gates is None or entry.gate in gates], checkpoint, result
        )
    return result
