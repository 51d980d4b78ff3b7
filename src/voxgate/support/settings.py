"""Typed access to the settings in users' files, with errors that name the file and the setting."""

import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from voxgate.errors import VoxgateError

T = TypeVar("T")
MAX_JSON_BYTES = 64 << 20  # the published tekken.json has 15 MB
MAX_SIZE = 1 << 24


def reject_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise VoxgateError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def parse_object(data: bytes, where: object) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        for key, value in pairs if len(values) < len(pairs) else ():
            if values[key] != value:
                raise VoxgateError(f"{where} sets {key[:200]} twice, to different values. Keep one.")
        return values

    try:
        parsed = json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise VoxgateError(f"{where} is not valid JSON ({error}). Repair it or fetch it again.") from None
    if not isinstance(parsed, dict):
        raise VoxgateError(f"{where} should hold a JSON object. Repair it or fetch it again.")
    return parsed


class Settings:
    """One level of a JSON object or of GGUF keys. Nothing has a default."""

    def __init__(self, values: Mapping[str, Any], file: object, prefix: str = "") -> None:
        self.values, self.file, self.prefix = values, file, prefix
        self.used: set[str] = set()

    @classmethod
    def read(cls, path: Path) -> "Settings":
        if path.stat().st_size > MAX_JSON_BYTES:
            raise VoxgateError(f"{path} is past the limit of {MAX_JSON_BYTES >> 20} MB for a JSON file.")
        data = path.read_bytes()
        reject_lfs_pointer(path, data)
        return cls(parse_object(data, path), path)

    def refuse(self, key: str, reason: str) -> VoxgateError:
        found = f"is {reprlib.repr(self.values[key])}" if key in self.values else "is missing"
        return VoxgateError(f"{self.file}: {self.prefix}{key} {found}, but {reason}.")

    def get(self, key: str) -> Any:
        self.used.add(key)
        return self.values.get(key)

    def typed(self, key: str, kind: type[T]) -> T:
        value = self.get(key)
        if not isinstance(value, kind):
            raise self.refuse(key, f"it must be a {kind.__name__}")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.typed(key, dict), self.file, f"{self.prefix}{key}.")

    def size(self, key: str, most: int = MAX_SIZE) -> int:
        value = self.get(key)
        if type(value) is not int or not 0 < value <= most:
            raise self.refuse(key, f"it must be a whole number from 1 to {most}")
        return value

    def number(self, key: str) -> float:
        """A positive number, rounded to the float32 that a GGUF key holds."""
        value = self.get(key)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.refuse(key, "it must be a positive number")
        return float(np.float32(value))

    def require(self, wanted: Mapping[str, object]) -> None:
        """Refuse a GGUF file whose keys are not these."""
        for key, value in wanted.items():
            if type(self.get(key)) is not type(value) or self.get(key) != value:
                raise self.refuse(key, f"a Voxtral file of these sizes needs {value!r}. Convert it again")

    def only(self, **supported: object) -> None:
        """Refuse each of these settings if it is there with another value."""
        for key, value in supported.items():
            if self.get(key) not in (None, value):
                can = "cannot express it" if value is None else f"can only express {value!r}"
                raise self.refuse(key, f"the GGUF format for Voxtral {can}")
