"""What any GGUF file is, from its header."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.errors import VoxgateError
from voxgate.files.gguf_file import GgufFile, Strings
from voxgate.files.layouts.pairing import find_mmproj
from voxgate.files.model_files import is_text_model

_LONGEST_LISTED = 32


def _shown(value: Any) -> Any:
    if type(value) is float:
        return float(f"{value:.7g}") if math.isfinite(value) else str(value)
    if not isinstance(value, Strings | np.ndarray | list):
        return value
    if len(value) > _LONGEST_LISTED:
        return f"({len(value)} entries)"
    return list(map(_shown, value.tolist() if isinstance(value, np.ndarray) else value))


def _bytes_by_type(file: GgufFile) -> dict[str, int]:
    """A tensor of an unknown type reaches to the next one."""
    infos = sorted(file.tensors.values(), key=lambda info: info.offset)
    ends = [*(info.offset for info in infos[1:]), file.size - file.data_start]
    sizes: Counter[str] = Counter()
    for info, end in zip(infos, ends, strict=False):
        sizes[info.type.name] += info.nbytes if info.type.block_bytes else end - info.offset
    return dict(sizes.most_common())


def _described(file: GgufFile) -> dict[str, Any]:
    return {
        "file": str(file.path),
        "bytes": file.size,
        "bytes_by_type": _bytes_by_type(file),
        "keys": {key: _shown(value) for key, value in file.keys.items()},
        "tensors": [{"name": name, "type": info.type.name, "shape": info.shape} for name, info in file.tensors.items()],
    }


def inspect(gguf: str | Path, mmproj: str | Path | None = None) -> dict[str, Any]:
    """As plain JSON values. Under `mmproj` is the same for that file, if one is given or found."""
    file, other = GgufFile(Path(gguf)), GgufFile(Path(mmproj)) if mmproj else None
    if not other and is_text_model(file):
        with suppress(VoxgateError):
            other = find_mmproj(file)
    return _described(file) | {"mmproj": other and _described(other)}
