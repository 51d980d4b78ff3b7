"""Write planned files in one pass over the checkpoint. None bears its name until all are whole and on disk."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from voxgate.convert.parallel import in_order
from voxgate.convert.plan import NO_DIGEST, FilePlan, Plan
from voxgate.errors import VoxgateError, some
from voxgate.files import ggml
from voxgate.files.findings import all_zeros
from voxgate.files.gguf_file import ALIGNMENT, GgufFile, row_slices, stored_keys
from voxgate.files.stamps import DIGEST_KEYS, DIGESTS_KEY, keys_digest
from voxgate.support import cache, disks
from voxgate.support.outputs import Output, claim, partial_path, replacing_together
from voxgate.support.snapshots import reading
from voxgate.support.terminal import log, progress

_LARGEST_F16 = 65504  # quantised blocks keep their scales and offsets in F16


def _encode(name: str, values: np.ndarray, kind: ggml.TensorType) -> np.ndarray:
    if kind.quantised:
        values = values.astype(np.float32, copy=False)
    packed = ggml.encode(values, kind)
    if kind.quantised:
        fits = max(values.max(), -values.min()) <= _LARGEST_F16
    else:
        fits = values.dtype == ggml.float_dtype(kind.name) or ggml.all_finite(packed.view(ggml.float_dtype(kind.name)))
    if not fits:
        raise VoxgateError(f"{name} holds a value that overflows {kind.name}. Convert with --type f32.")
    return packed


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _exists(output: Path) -> VoxgateError:
    return VoxgateError(
        f"{output} exists and is not this model in this type. Pass --force to replace it, or another -o."
    )


def _with_digests(plan: FilePlan, digests: Sequence[str]) -> bytes:
    length = len(NO_DIGEST).to_bytes(8, "little")
    blank, filled = (length.join(map(str.encode, listed)) for listed in (plan.keys[DIGESTS_KEY], digests))
    header = plan.header.replace(blank, filled, 1)
    return header.replace(NO_DIGEST.encode(), keys_digest(header).encode(), 1)


def _without_digests(header: bytes) -> dict[str, bytes]:
    return {key: stored for key, stored in stored_keys(header).items() if key not in DIGEST_KEYS}


def _digests_to_match(plan: FilePlan, output: Path) -> list[str]:
    """An earlier file may be replaced only by its like: the same keys, and tensors with these digests."""
    try:
        earlier = GgufFile(output)
        listed = [str(digest) for digest in earlier.keys.get(DIGESTS_KEY) or ()]
    except (VoxgateError, TypeError, ValueError):
        raise _exists(output) from None
    if earlier.is_big_endian or earlier.tensors != plan.tensors or len(listed) != len(plan.tensors):
        raise _exists(output)
    if _without_digests(earlier.header()) != _without_digests(plan.header):
        raise _exists(output)
    return listed


class _Target:
    """A file that takes its tensors' rows in order. The header comes last, so a partial file is no GGUF."""

    def __init__(self, path: Path, plan: FilePlan, file: BinaryIO, expected: list[str] | None) -> None:
        self.path, self.plan, self._file, self._expected = path, plan, file, expected
        self._hasher, self._digests = xxhash.xxh3_128(), list[str]()
        file.seek(len(plan.header))

    def add(self, name: str, packed: np.ndarray, stop: int) -> None:
        info = self.plan.tensors[name]
        self._file.write(packed.data)
        self._hasher.update(packed.data)
        if stop < info.shape[0]:
            return
        self._file.write(bytes(-info.nbytes % ALIGNMENT))
        digest = self._hasher.hexdigest()
        if self._expected and self._expected[len(self._digests)] != digest:
            raise _exists(self.path)
        self._digests.append(digest)
        self._hasher.reset()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        if hasattr(os, "posix_fadvise"):  # what is on disk need not push the checkpoint out of memory
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        self._file.seek(0)
        self._file.write(_with_digests(self.plan, self._digests))
        self._file.flush()
        os.fsync(self._file.fileno())


def _write_tensors(plan: Plan, targets: Sequence[_Target]) -> None:
    sources = plan.sources
    empty = {place.name for place in plan.layout.places(plan.checkpoint.hp) if place.entry.role.is_matrix}  # so far

    def encode(job: tuple[str, tuple[int, int]]) -> dict[_Target, np.ndarray]:
        name, rows = job
        source, values = sources[name].name, sources[name].rows(*rows)
        if not ggml.all_finite(values):
            raise VoxgateError(f"{source} holds NaN or infinity. The checkpoint is damaged, or its training diverged.")
        if not ggml.all_zero(values):
            empty.discard(name)
        types = {target: target.plan.tensors[name].type for target in targets if name in target.plan.tensors}
        packed = {kind: _encode(source, values, kind) for kind in set(types.values())}
        return {target: packed[kind] for target, kind in types.items()}

    def sync() -> None:
        for target in targets:
            target.sync()

    slices = [(name, rows) for name, tensor in sources.items() for rows in row_slices(tensor.shape)]
    size = sum(target.plan.size for target in targets)
    with progress("Converting", size / 1e6, "MB") as advance, ThreadPoolExecutor(1) as disk:
        # Syncing as we go lets the disk work beside the processor, not after it.
        syncing = disk.submit(sync)
        for (name, (_, stop)), encoded in in_order(encode, slices):
            for target, packed in encoded.items():
                target.add(name, packed, stop)
                advance(packed.size / 1e6)
            if stop == sources[name].shape[0] and syncing.done():
                syncing.result()
                syncing = disk.submit(sync)
        syncing.result()
    if empty:
        log.warning("%s", all_zeros(sorted(sources[name].name for name in empty)))


def room_for(sizes: Mapping[Path, int]) -> list[disks.Room]:
    """For files of these sizes, which share a folder."""
    if not sizes:
        return []
    first = next(iter(sizes))
    remedy = cache.OTHER_DISK if cache.holds(first) else "give -o a path on another disk"
    names = some(path.name for path in sizes)
    return [disks.Room(first.parent, sum(sizes.values()), names, remedy)]


def _make_room(files: Mapping[Path, FilePlan]) -> None:
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path(path).unlink(missing_ok=True)  # a killed run's, which takes up room
    disks.require_room(room_for({path: plan.size for path, plan in files.items()}))


def write(plans: Sequence[Plan], output: str | Path | None, force: bool = False) -> list[Path]:
    """The plans are of one checkpoint in one layout. Returns the paths, each main file before its mmproj."""
    named = [file for plan in plans for file in plan.by_path(output).items()]
    for path, _ in named:
        if path.exists() and not path.is_file():
            raise VoxgateError(f"{path} is not a plain file. Give -o a file name.")
    claim([Output(path.resolve(), "a GGUF file", _is_gguf) for path, _ in named], plans[0].checkpoint.files.all())
    files = {path.resolve(): plan for path, plan in named}
    with ExitStack() as locks:
        for path in sorted(files):
            locks.enter_context(cache.lock(str(path)))
        expected = {path: _digests_to_match(plan, path) for path, plan in files.items() if path.exists() and not force}
        _make_room(files)
        try:
            with replacing_together(list(files)) as partials, ExitStack() as opened:
                targets = [
                    _Target(path, plan, opened.enter_context(partial.open("xb")), expected.get(path))
                    for (path, plan), partial in zip(files.items(), partials, strict=True)
                ]
                with reading(plans[0].checkpoint.files.all()):
                    _write_tensors(plans[0], targets)
                for target in targets:
                    target.finish()
        except OSError as error:
            if cache.holds(named[0][0]):
                raise  # the cache says what to do about its own disk
            raise VoxgateError(
                f"Could not write {named[0][0]}: {error.strerror}. Any earlier file is untouched."
            ) from error
    return [path for path, _ in named]
