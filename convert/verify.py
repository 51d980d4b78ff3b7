"""Prove a model's files: against the catalog, their own digests, and the checkpoint that they claim to be."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import xxhash

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.parallel import in_order
from voxgate.convert.sources import source_for
from voxgate.convert.verify_keys import changed_keys, key_findings
from voxgate.convert.verify_values import Difference, compare
from voxgate.errors import VoxgateError
from voxgate.files import ggml, stamps
from voxgate.files.findings import Finding, all_zeros
from voxgate.files.gguf_file import GgufFile, Strings, row_slices
from voxgate.files.model_files import FileTensor, ModelFiles
from voxgate.model.gates import MEL, PROMPT
from voxgate.support.terminal import log, progress

_DIFFERS = "differs from the checkpoint"
_UNPAIRED = "has its rows unpermuted, in Hugging Face's order: llama.cpp needs each head's RoPE pairs adjacent"


@dataclass
class Verification:
    findings: list[Finding] = field(default_factory=list)
    tensors: int = 0
    digests_checked: bool = False  # of every file
    rounded: dict[str, float] = field(default_factory=dict)  # right but inexact tensors, with their relative L2 error
    runnable: bool = True  # whether it has the checkpoint's tensors in the checkpoint's shapes
    zero_matrices: list[str] = field(default_factory=list)
    has_known_layout: bool = True  # if not, only its tensors were checked
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.findings


def _digests(file: GgufFile, result: Verification) -> dict[str, str]:
    listed = None if stamps.was_rewritten(file) else file.keys.get(stamps.DIGESTS_KEY)
    if isinstance(listed, Strings) and len(listed) == len(file.tensors):
        return dict(zip(file.tensors, listed, strict=True))
    if listed is not None or stamps.is_ours(file):
        result.findings.append(Finding(MEL, f"key {stamps.DIGESTS_KEY} does not list one digest a tensor"))
    return {}


@dataclass(frozen=True)
class _Rows:
    packed: np.ndarray
    are_zero: bool
    fault: str | None = None
    difference: Difference = field(default_factory=Difference)  # from the checkpoint's


def _examine(tensor: FileTensor, rows: tuple[int, int], checkpoint: Checkpoint | None) -> _Rows:
    place, kind = tensor.place, tensor.info.type
    packed = tensor.file.packed(place.name, *rows)
    values = ggml.decode(packed, kind) if kind.quantised else packed.view(ggml.float_dtype(kind.name))
    found = _Rows(packed, ggml.all_zero(values))
    if not ggml.all_finite(values):
        return replace(found, fault="holds NaN or infinity")
    if not checkpoint:
        return found
    with np.errstate(all="ignore"):
        difference = compare(tensor, packed, source_for(place, checkpoint), rows)
        if not difference.is_wrong:
            return replace(found, difference=difference)
        unpaired = (
            place.paired_head and not compare(tensor, packed, checkpoint.tensors[place.entry.name], rows).is_wrong
        )
    return replace(found, fault=_UNPAIRED if unpaired else _DIFFERS, difference=difference)


def _check_tensors(
    model: ModelFiles, tensors: Sequence[FileTensor], checkpoint: Checkpoint | None, result: Verification
) -> None:
    listed = [_digests(file, result) for file in model.files.values()]
    result.digests_checked = all(listed)
    digests = {name: digest for of_file in listed for name, digest in of_file.items()}
    jobs = [(tensor, rows) for tensor in tensors for rows in row_slices(tensor.place.shape)]
    examined = in_order(lambda job: _examine(*job, checkpoint), jobs)
    with progress("Verifying", sum(tensor.info.nbytes for tensor in tensors) / 1e6, "MB") as advance:
        for place, slices in groupby(examined, key=lambda done: done[0][0].place):
            hasher, fault, squared_error, squared_size = xxhash.xxh3_128(), None, 0.0, 0.0
            is_empty = place.entry.role.is_matrix
            for _, found in slices:
                hasher.update(found.packed.data)
                fault = fault or found.fault
                is_empty &= found.are_zero
                squared_error += found.difference.squared_error
                squared_size += found.difference.squared_size
                advance(found.packed.size / 1e6)
            if is_empty:
                result.zero_matrices.append(place.name)
            if digests.get(place.name) not in (None, hasher.hexdigest()):
                fault = fault or "does not match its digest: the file changed after it was written"
            if fault:
                result.findings.append(Finding(place.entry.gate, f"tensor {model.where(place)} {fault}", place.name))
            elif squared_error:
                result.rounded[place.entry.name] = math.sqrt(squared_error / squared_size) if squared_size else 0.0


def verify_files(
    model: ModelFiles, checkpoint: Checkpoint | None = None, gates: Collection[str] | None = None
) -> Verification:
    """With `gates`, only the values of the tensors that feed those are read."""
    result = Verification(tensors=sum(len(file.tensors) for file in model.files.values()), runnable=False)
    if checkpoint and model.layout.family != checkpoint.hp.family:
        found, wanted = model.layout.family.architecture, checkpoint.hp.family.architecture
        result.findings.append(
            Finding(PROMPT, f"the model is of the other family: {found}, where the checkpoint is {wanted}")
        )
        return result
    try:
        hp = checkpoint.hp if checkpoint else model.hyperparameters()
        result.findings += key_findings(model, checkpoint) if checkpoint else changed_keys(model)
    except VoxgateError as error:
        result.findings.append(Finding(MEL, str(error)))
        return result
    structure = list(model.structure_findings(hp))
    result.findings += structure
    result.runnable = not structure
    if result.runnable:
        wanted_tensors = [one for one in model.tensors(hp).values() if gates is None or one.place.entry.gate in gates]
        _check_tensors(model, wanted_tensors, checkpoint, result)
    if result.zero_matrices:
        log.warning("%s: %s", model.name, all_zeros(result.zero_matrices))
    return result
