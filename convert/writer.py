"""Run a plan. Nothing bears the output's name until it is whole and on disk."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from voxgate.convert.parallel import in_order
from voxgate.convert.plan import Plan
from voxgate.errors import VoxgateError
from voxgate.files import ggml
from voxgate.files.gguf_file import ALIGNMENT, GgufFile, pack_value, row_slices
from voxgate.files.layouts.transcribe_cpp import DIGESTS_KEY
from voxgate.support import cache
from voxgate.support.outputs import Output, claim, partial_path, replacing
from voxgate.support.terminal import progress

_LARGEST_F16 = 65504  # quantised blocks keep their scales and offsets in F16


def _encode(plan: Plan, name: str, rows: tuple[int, int]) -> np.ndarray:
    tensor, kind = plan.checkpoint.tensors[name], plan.tensors[name].type
    values = tensor.rows(*rows)
    if not ggml.all_finite(values):
        raise VoxgateError(f"{tensor.name} holds NaN or infinity. The checkpoint is damaged, or its training diverged.")
    if kind.quantised:
        values = values.astype(np.float32, copy=False)
    packed = ggml.encode(values, kind)
    if kind.quantised:
        fits = max(values.max(), -values.min()) <= _LARGEST_F16
    else:
        fits = values.dtype == ggml.float_dtype(kind.name) or ggml.all_finite(packed.view(ggml.float_dtype(kind.name)))
    if not fits:
        raise VoxgateError(f"{tensor.name} holds a value that overflows {kind.name}. Convert with --type f32.")
    return packed


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(os, "posix_fadvise"):  # what is on disk need not push the checkpoint out of memory
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _write_tensors(plan: Plan, file: BinaryIO) -> Iterator[str]:
    """Write the data, and yield each tensor's digest."""
    slices = [(name, rows) for name, info in plan.tensors.items() for rows in row_slices(info.shape)]
    hasher = xxhash.xxh3_128()
    with progress("Converting", plan.size / 1e6, "MB") as advance, ThreadPoolExecutor(1) as disk:
        # Syncing as we go lets the disk work beside the processor, not after it.
        syncing = disk.submit(_sync, file.fileno())
        for (name, (_, stop)), packed in in_order(lambda job: _encode(plan, *job), slices):
            file.write(packed.data)
            hasher.update(packed.data)
            advance(packed.size / 1e6)
            if stop == plan.tensors[name].shape[0]:
                file.write(bytes(-plan.tensors[name].nbytes % ALIGNMENT))
                yield hasher.hexdigest()
                hasher.reset()
                if syncing.done():
                    syncing.result()
                    syncing = disk.submit(_sync, file.fileno())
        syncing.result()


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _exists(output: Path) -> VoxgateError:
    return VoxgateError(
        f"{output} exists and is not this model in this type. Pass --force to replace it, or another -o."
    )


def _digests_to_match(plan: Plan, output: Path) -> list[str]:
    """An earlier file may be replaced only by its like, which these digests decide."""
    try:
        digests = GgufFile(output).keys.get(DIGESTS_KEY)
        listed = [str(digest) for digest in digests or ()]
    except (VoxgateError, TypeError, ValueError):
        raise _exists(output) from None
    with output.open("rb") as earlier:
        if earlier.read(len(plan.header)) != _with_digests(plan, listed):
            raise _exists(output)
    return listed


def _with_digests(plan: Plan, digests: list[str]) -> bytes:
    return plan.header.replace(pack_value(plan.keys[DIGESTS_KEY]), pack_value(digests), 1)


def write(plan: Plan, output: Path, force: bool = False) -> None:
    output = output.resolve()
    if output.exists() and not output.is_file():
        raise VoxgateError(f"{output} is not a plain file. Give -o a file name.")
    claim([Output(output, "a GGUF file", _is_gguf)], plan.checkpoint.files.all())
    with cache.lock(str(output)):
        expected = _digests_to_match(plan, output) if output.exists() and not force else None
        output.parent.mkdir(parents=True, exist_ok=True)
        partial_path(output).unlink(missing_ok=True)  # a killed run's, which takes up room
        if (free := shutil.disk_usage(output.parent).free) < plan.size:
            raise VoxgateError(
                f"{output} needs {plan.size / 1e9:.2f} GB of free space, and there is {free / 1e9:.2f} GB. "
                "Make room, or give -o a path on another disk."
            )
        try:
            with replacing(output) as partial, partial.open("xb") as file:
                file.seek(len(plan.header))  # the header comes last, so a partial file is no GGUF
                digests: list[str] = []
                for digest in _write_tensors(plan, file):
                    if expected and expected[len(digests)] != digest:
                        raise _exists(output)
                    digests.append(digest)
                file.seek(0)
                file.write(_with_digests(plan, digests))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise VoxgateError(f"Could not write {output}: {error.strerror}. Any earlier file is untouched.") from error
