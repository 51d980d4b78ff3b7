"""Find each of a checkpoint's tensors among a port's, by a small sample of its values."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.matching.names import agrees_in_words
from voxgate.convert.matching.readings import Need, Reading, readings
from voxgate.convert.matching.stored import Stored
from voxgate.model.catalog import EMBEDDING, HEAD, Entry, catalog

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 16, 64
_NEAR = 0.8  # of a sample's size. An unrelated one is 1.4 away, and the coarsest rounding 0.65


@dataclass
class Found:
    matches: dict[Entry, Reading] = field(default_factory=dict)  # the nearest, which may still be wrong
    missing: dict[Entry, list[str]] = field(default_factory=dict)  # with the unmatched tensors of a shape that fits
    twins: set[Entry] = field(default_factory=set)  # whose samples equal another's, so that they may be exchanged
    left_over: list[str] = field(default_factory=list)


def _sampled(need: Need) -> tuple[slice, slice]:
    """From the middle, since an embedding's outer rows may never have been trained. A vector is taken whole."""
    if len(need.shape) == 1:
        return slice(0, need.shape[0]), slice(0, 1)
    row = max(0, need.shape[0] // 2 - _SAMPLED_ROWS)
    return slice(row, min(row + _SAMPLED_ROWS, need.shape[0])), slice(0, min(_SAMPLED_COLUMNS, need.columns))


def _distances(samples: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each sample to each of the others, relative to its size."""
    with np.errstate(all="ignore"):
        rows = [np.linalg.norm(others - sample, axis=1) / (np.linalg.norm(sample) + 1e-30) for sample in samples]
    return np.nan_to_num(np.stack(rows), nan=np.inf)


def _pairs(
    need: Need, entries: Sequence[Entry], checkpoint: Checkpoint, options: Sequence[Reading], found: Found
) -> list[tuple[float, Entry, Reading]]:
    rows, columns = _sampled(need)
    sources = (checkpoint.tensors[entry.name].rows(rows.start, rows.stop) for entry in entries)
    samples = np.stack([part.reshape(len(part), -1)[:, columns].astype(np.float32).ravel() for part in sources])
    counts = Counter(sample.tobytes() for sample in samples)
    found.twins |= {entry for entry, sample in zip(entries, samples, strict=True) if counts[sample.tobytes()] > 1}
    if not options:
        return []
    distances = _distances(samples, np.stack([one.window(rows, columns).astype(np.float32).ravel() for one in options]))
    nearest = distances.argsort(axis=1, kind="stable")[:, : max(counts.values()) + 3]
    near = ((n, m) for n, row in enumerate(nearest) for m in row if distances[n, m] < _NEAR)
    return [(float(distances[n, m]), entries[n], options[m]) for n, m in near]


def _with_the_head(found: Found, head: Entry, embedding: Entry, spare: list[Reading]) -> None:
    """A head that equals the embedding may be stored once. If there are two, the nearer is taken for the lookup."""
    if head not in found.matches and embedding in found.matches:
        found.matches[head] = spare[0] if spare else found.matches[embedding]
    if {head, embedding} <= found.matches.keys():
        first, second = found.matches[embedding], found.matches[head]
        if False in (agrees_in_words(embedding, first.tensor.name), agrees_in_words(head, second.tensor.name)):
            found.matches |= {embedding: second, head: first}


def entries_of(checkpoint: Checkpoint) -> list[Entry]:
    """The last is the head. It is there even if it is tied, since a port may round that apart from the embedding."""
    entries = catalog(checkpoint.hp)
    embedding = next(entry for entry in entries if entry.name == EMBEDDING)
    tied = [replace(embedding, name=HEAD, gate="dec.logits_raw")] * checkpoint.hp.family.tied_head
    return [*entries, *tied]


def find(checkpoint: Checkpoint, tensors: Sequence[Stored]) -> Found:
    """`checkpoint` must hold a tensor for each of `entries_of`."""
    entries, found, by_need = entries_of(checkpoint), Found(), defaultdict[Need, list[Entry]](list)
    rows_of = {entry.name.rpartition(".")[0]: entry.shape[0] for entry in entries}
    for entry in entries:
        by_need[Need.of(entry, rows_of)].append(entry)
    options = {need: readings(need, tensors) for need in by_need}
    pairs = [pair for need, alike in by_need.items() for pair in _pairs(need, alike, checkpoint, options[need], found)]
    taken = set()
    for _, entry, reading in sorted(pairs, key=lambda pair: pair[0]):
        if entry not in found.matches and reading.span not in taken:
            found.matches[entry] = reading
            taken.add(reading.span)

    def spare(entry: Entry) -> list[Reading]:
        return [reading for reading in options[Need.of(entry, rows_of)] if reading.span not in taken]

    by_name = {entry.name: entry for entry in entries}
    if by_name[HEAD] in found.twins:
        _with_the_head(found, by_name[HEAD], by_name[EMBEDDING], spare(by_name[HEAD]))
    used = {reading.tensor.name for reading in found.matches.values()}
    found.left_over = list(dict.fromkeys(tensor.name for tensor in tensors if tensor.name not in used))
    lacking = (entry for entry in entries if entry not in found.matches)
    found.missing = {entry: list(dict.fromkeys(one.tensor.name for one in spare(entry))) for entry in lacking}
    found.matches = {entry: found.matches[entry] for entry in entries if entry in found.matches}
    return found
