"""Dump folders: `<gate>.f32` with `<gate>.json`, or `<gate>.npy`; and `text.txt`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.errors import VoxgateError
from voxgate.model.gates import MEL, TEXT
from voxgate.support.settings import Settings

FORMAT_VERSION = 1
REFERENCE, RUNTIME = "voxgate-reference", "voxgate-runtime"
_TEXT_FILE = "text.txt"


class Dump:
    """The gates in a folder, each read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise VoxgateError(f"{folder} is not a folder. Give the folder that holds the dumped gates.")
        self.folder = folder
        files = [path for path in folder.iterdir() if not path.name.startswith(".")]
        tensors = [path for path in files if path.suffix in (".f32", ".npy")]
        self.names = {path.name if path.stem == TEXT else path.stem for path in tensors}  # the text is no tensor
        self.names |= {TEXT for path in files if path.name == _TEXT_FILE}

    def __contains__(self, gate: str) -> bool:
        return gate in self.names

    def sidecar(self, gate: str) -> dict[str, Any]:
        """What the gate's JSON file says, if it can be read. Only `read` complains about it."""
        try:
            return dict(Settings.read(self.folder / f"{gate}.json").values)
        except (OSError, VoxgateError):
            return {}

    def writers(self) -> set[str]:
        """The `source.kind` of every sidecar."""
        sources = (self.sidecar(gate).get("source") for gate in self.names)
        return {str(source.get("kind")) for source in sources if isinstance(source, dict)}

    def text(self) -> str:
        return (self.folder / _TEXT_FILE).read_bytes().decode("utf-8-sig", errors="replace")

    def read(self, gate: str) -> np.ndarray:
        raw, npy = self.folder / f"{gate}.f32", self.folder / f"{gate}.npy"
        if raw.exists() and npy.exists():
            raise VoxgateError(f"both {raw.name} and {npy.name} are there: delete the stale one")
        return self._read_raw(raw) if raw.exists() else self._read_npy(npy)

    @staticmethod
    def _read_npy(path: Path) -> np.ndarray:
        try:
            return np.array(np.lib.format.open_memmap(path, "r").astype(np.float32, casting="same_kind"), order="C")
        except Exception as error:  # NumPy's header parser raises many kinds
            raise VoxgateError(f"{path.name} is not a whole .npy file of numbers ({error})") from None

    @staticmethod
    def _read_raw(path: Path) -> np.ndarray:
        described = path.with_suffix(".json")
        if not described.exists():
            raise VoxgateError(f"{path.name} has no {described.name} to give its shape")
        sidecar = Settings(Settings.read(described).values, described.name)
        shape, size = sidecar.typed("shape", list), path.stat().st_size
        if len(shape) > 8 or not all(type(axis) is int and 0 <= axis < 1 << 31 for axis in shape):
            raise sidecar.refuse("shape", "it must list whole numbers")
        for key, value in (("dtype", "f32"), ("layout", "row-major")):
            if sidecar.get(key) not in (None, value):
                raise sidecar.refuse(key, f"it must be {value!r}")
        if size != (needed := 4 * math.prod(shape)):
            either = f"{path.name} is truncated, or " if size < needed else ""
            raise VoxgateError(
                f"{either}the shape {shape} in {described.name} is wrong: it needs {needed} bytes, and there are {size}"
            )
        return np.fromfile(path, "<f4").reshape(shape)


class DumpWriter:
    """Writes gates as their rows arrive. A run that fails leaves nothing."""

    def __init__(self, folder: Path, writer: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.writer = folder, writer
        self._sidecars: dict[str, dict[str, Any]] = {}
        self._clear(Dump(folder))

    def _clear(self, earlier: Dump) -> None:
        """Gates left from another run would be judged with this one's, so ours go and others' are refused."""
        for gate in earlier.names - {TEXT}:
            if earlier.sidecar(gate).get("source") != {"kind": self.writer}:
                raise VoxgateError(f"{self.folder} already holds {gate} from another run. Give an empty folder.")
        if earlier.names == {TEXT}:
            raise VoxgateError(f"{self.folder} already holds a {_TEXT_FILE}. Give an empty folder.")
        for gate in earlier.names:
            for name in (f"{gate}.f32", f"{gate}.json") if gate != TEXT else (_TEXT_FILE,):
                (self.folder / name).unlink()

    def append(self, gate: str, rows: np.ndarray, **notes: object) -> None:
        """Add rows to a gate. The mel comes as [frames, mels], like the rest."""
        shape = self._sidecars.setdefault(gate, {"shape": [0, *rows.shape[1:]], **notes})["shape"]
        shape[0] += len(rows)
        with (self.folder / f"{gate}.f32").open("ab") as file:
            file.write(np.ascontiguousarray(rows, "<f4").data)

    def write_text(self, text: str) -> None:
        (self.folder / _TEXT_FILE).write_bytes(text.encode())

    def __enter__(self) -> "DumpWriter":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not failure:
            self._finish()
            return
        for gate in self._sidecars:
            (self.folder / f"{gate}.f32").unlink(missing_ok=True)

    def _finish(self) -> None:
        if MEL in self._sidecars:
            path, shape = self.folder / f"{MEL}.f32", self._sidecars[MEL]["shape"]
            np.fromfile(path, "<f4").reshape(shape).T.copy().tofile(path)
            shape.reverse()
        for gate, sidecar in self._sidecars.items():
            common = {"dtype": "f32", "layout": "row-major", "source": {"kind": self.writer}}
            content = {"name": gate, **sidecar, **common, "format_version": FORMAT_VERSION}
            (self.folder / f"{gate}.json").write_text(json.dumps(content) + "\n")
