"""Prove that a port's weights are a checkpoint's: all there, each under its own name, and no more than rounded."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import xxhash

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.checkpoint.tensors import SourceTensor
from voxgate.convert.matching import names
from voxgate.convert.matching.finding import Found, entries_of, find
from voxgate.convert.matching.readings import Reading
from voxgate.convert.matching.roundings import is_a_rounding
from voxgate.convert.matching.stored import Stored, stored_tensors, weight_files
from voxgate.convert.parallel import in_order
from voxgate.convert.verify import Verification
from voxgate.convert.verify_values import Difference, Quantiser, is_badly_quantised
from voxgate.errors import some
from voxgate.files.findings import Finding
from voxgate.files.gguf_file import row_slices
from voxgate.model.catalog import EMBEDDING, HEAD, POSITIONS, Entry
from voxgate.support.terminal import progress


@dataclass(frozen=True)
class Match:
    entry: Entry
    reading: Reading
    source: SourceTensor
    digest: str = ""  # of its values, if they are not the source's

    def values(self, start: int, stop: int) -> np.ndarray:
        rows = self.reading.window(slice(start, stop), slice(0, math.prod(self.entry.shape[1:])))
        return rows.astype(np.float32, order="C").reshape(-1, *self.entry.shape[1:])


@dataclass(frozen=True)
class PortWeights:
    matches: dict[str, Match]  # by the catalog's names
    verification: Verification


def _slack(match: Match, source: np.ndarray) -> float:
    """By how much another tool may differ where it works the values out by itself."""
    if match.entry.name == POSITIONS:
        return 3e-4  # late positions lose digits in float32
    if "computed" in match.source.transform:
        return 1e-6
    return 2**-20 * float(np.abs(source).max()) if "LoRA" in match.source.transform else 0


def _difference(match: Match, rows: tuple[int, int]) -> tuple[Difference, bytes]:
    """With a digest of these rows, if they are not the source's."""
    source, tensor = match.source.rows(*rows).reshape(rows[1] - rows[0], -1), match.reading.tensor
    values = match.reading.window(slice(*rows), slice(0, source.shape[1]))
    bits = f"u{source.itemsize}"
    if values.dtype == source.dtype and np.array_equal(values.view(bits), source.view(bits)):
        return Difference(), b""
    values, source = values.astype(np.float32, order="C"), source.astype(np.float32)
    with np.errstate(all="ignore"):
        errors = (values - source).ravel()
        if not (squared_error := float(errors @ errors)):
            return Difference(), b""
        if tensor.type.quantised and not match.reading.is_transposed and math.isfinite(squared_error):
            is_wrong = is_badly_quantised(values, source, Quantiser(tensor.type, tensor.is_weighted))
        else:
            is_wrong = not is_a_rounding(values, source, _slack(match, source))
    return Difference(is_wrong, squared_error, float(np.vdot(source, source))), xxhash.xxh3_128_digest(values.data)


def _proved(matches: list[Match], result: Verification) -> Iterator[Match]:
    jobs = [(match, rows) for match in matches for rows in row_slices(match.entry.shape)]
    with progress("Verifying", len(jobs), "slices") as advance:
        for match, slices in groupby(in_order(lambda job: _difference(*job), jobs), key=lambda done: done[0][0]):
            differences, digests = zip(*(outcome for _, outcome in slices), strict=True)
            error, size = sum(one.squared_error for one in differences), sum(one.squared_size for one in differences)
            if any(one.is_wrong for one in differences):
                result.findings.append(_finding(match.entry, match.reading, "differs from the checkpoint's"))
            elif error:
                result.rounded[match.entry.name] = math.sqrt(error / size) if size else 0.0
            advance(len(differences))
            yield replace(match, digest=xxhash.xxh3_128_hexdigest(b" ".join(digests)))


def _finding(entry: Entry, reading: Reading, fault: str) -> Finding:
    return Finding(entry.gate, f"tensor {reading.tensor.name[:80]} {fault} {entry.name}", entry.name)


def _of_the_missing(found: Found) -> Iterator[Finding]:
    """A port may compute the tables. One that is a matrix has a shape of its own, so a wrong one is still noticed."""
    for entry, spare in found.missing.items():
        is_needed = entry.hf and entry.name != POSITIONS
        if spare and (is_needed or len(entry.shape) > 1):
            message = f"no tensor holds {entry.name}: {some(name[:80] for name in spare)} would fit it, but differs"
            yield Finding(entry.gate, message, entry.name)
        elif is_needed:
            yield Finding(entry.gate, f"tensor {entry.name} is missing", entry.name)


def _of_fused_biases(found: Found) -> Iterator[Finding]:
    """k has no bias, so its part of a fused one must be zeros."""
    parts = defaultdict[Stored, list[Entry]](list)
    for entry, reading in found.matches.items():
        if len(entry.shape) == 1 and reading.tensor.rows > entry.shape[0]:
            parts[reading.tensor].append(entry)
    for tensor, entries in parts.items():
        rest = tensor.window(slice(0, tensor.rows), slice(0, 1)).astype(np.float32)
        for entry in entries:
            rest[found.matches[entry].offset :][: entry.shape[0]] = 0
        if rest.any():
            yield _finding(entries[0], found.matches[entries[0]], "has values that the checkpoint lacks, beside")


def _check_places(found: Found, result: Verification) -> None:
    distinct = {entry: reading for entry, reading in found.matches.items() if entry not in found.twins}
    if (misplaced := names.misplaced(distinct)) is None:
        result.notes.append("Its names follow no pattern, so they cannot show that no two tensors have changed places.")
    for entry in misplaced or ():
        result.findings.append(_finding(entry, distinct[entry], "is named or laid out as another, but holds"))
    for entry in names.in_the_other_rope_order(distinct):
        result.findings.append(_finding(entry, distinct[entry], "is in another RoPE order than its stack, and holds"))
    if found.left_over:
        result.notes.append(f"These are none of the model's tensors, and were left alone: {some(found.left_over, 6)}.")


def _prove_copy(paths: list[Path], checkpoint: Checkpoint) -> PortWeights:
    found, order = find(checkpoint, stored_tensors(paths)), [entry.name for entry in entries_of(checkpoint)]
    result = Verification(
        [*_of_the_missing(found), *_of_fused_biases(found)], len(found.matches), has_known_layout=False
    )
    result.runnable = len(found.matches) > len(found.missing)
    _check_places(found, result)
    matches = [Match(entry, reading, checkpoint.tensors[entry.name]) for entry, reading in found.matches.items()]
    proved = {match.entry.name: match for match in _proved(matches, result)}
    result.findings.sort(key=lambda finding: order.index(finding.weight or ""))
    return PortWeights(proved, result)


def prove(path: Path, checkpoint: Checkpoint) -> PortWeights:
    """`path` is a file or a folder. If that holds Mistral's own copy beside another, both must be right."""
    checkpoint = replace(checkpoint, tensors={HEAD: checkpoint.tensors[EMBEDDING], **checkpoint.tensors})
    files = weight_files(path)
    copies = ([file for file in files if file.name.startswith("consolidated") == is_own] for is_own in (False, True))
    first, *others = (_prove_copy(paths, checkpoint) for paths in copies if paths)
    first.verification.findings += [finding for other in others for finding in other.verification.findings]
    return first
