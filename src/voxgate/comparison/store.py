"""Each task's result in the cache, so that a run which is stopped loses only the clips in hand."""

import json
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from voxgate.comparison.tasks import Heard, Said
from voxgate.support import cache

Result = TypeVar("Result", Heard, Said)
_SHELF, _FIELDS = "clips", "fields.json"


def has(key: str) -> bool:
    return cache.find(_SHELF, key) is not None


def keep(key: str, result: Heard | Said) -> None:
    def write(folder: Path) -> None:
        fields = dict(vars(result))
        for name in [name for name, value in fields.items() if isinstance(value, np.ndarray)]:
            np.save(folder / f"{name}.npy", fields.pop(name))
        (folder / _FIELDS).write_text(json.dumps(fields))

    cache.entry(_SHELF, key, write)


def load(kind: type[Result], key: str, arrays: bool = True) -> Result:
    """Of a key that it `has`. Each array holds a file open, so without `arrays` they are left empty."""
    folder = cache.root() / _SHELF / key
    mapped: dict[str, Any] = {path.stem: np.load(path, "r") if arrays else np.empty(0) for path in folder.glob("*.npy")}
    return kind(**json.loads((folder / _FIELDS).read_text()), **mapped)
