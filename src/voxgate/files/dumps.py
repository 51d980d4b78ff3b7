"""Dump folders: `<gate>.f32` with `<gate>.json`, or `<gate>.npy`; and `text.txt`."""

import codecs
import copy
import json
import math
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.errors import VoxgateError
from voxgate.files.ggml import float_dtype
from voxgate.model.gates import MEL, TEXT
from voxgate.support.outputs import Output, claim, partial_path, replacing
from voxgate.support.settings import Settings

FORMAT_VERSION = 1
REFERENCE, RUNTIME = "voxgate-reference", "voxgate-runtime"
TEXT_FILE = "text.txt"
_BUFFER_BYTES = 1 << 16  # for each gate; a stream brings a few rows at a time
_SAVED_BF16 = np.dtype("V2")  # NumPy has no name for it


class Dump:
    """The gates in a folder, each read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise VoxgateError(f"{folder} is not a folder. Give the folder that holds the dumped gates.")
        self.folder = folder
        files = [path for path in folder.iterdir() if not path.name.startswith(".")]
        tensors = [path for path in files if path.suffix in (".f32", ".npy")]
        self.names = {path.name if path.stem == TEXT else path.stem for path in tensors}  # the text is no tensor
        self.names |= {TEXT for path in files if path.name == TEXT_FILE}

    def __contains__(self, gate: str) -> bool:
        return gate in self.names

    def without(self, gates: Collection[str]) -> "Dump":
        rest = copy.copy(self)
        rest.names = self.names.difference(gates)
        return rest

    def sidecar(self, gate: str) -> dict[str, Any]:
        """What the gate's JSON file says, if it can be read. Only `read` complains about it."""
        try:
            return dict(Settings.read(self.folder / f"{gate}.json").values)
        except (OSError, VoxgateError):
            return {}

    def writer(self, gate: str) -> str | None:
        """The `source.kind` in the gate's sidecar."""
        source = self.sidecar(gate).get("source")
        return str(source.get("kind")) if isinstance(source, dict) else None

    def writers(self) -> set[str]:
        return set(filter(None, map(self.writer, self.names)))

    def require_known_format(self) -> None:
        for gate in sorted(self.names):
            version = self.sidecar(gate).get("format_version")
            if type(version) is int and version > FORMAT_VERSION:
                found = f"{self.folder / gate}.json has dump format {version}, and this is {FORMAT_VERSION}"
                raise VoxgateError(f"{found}. Upgrade voxgate.")

    def text(self) -> str:
        path = self.folder / TEXT_FILE
        if (content := path.read_bytes()).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise VoxgateError(f"{path} is in UTF-16, as Windows PowerShell's > writes it. Save it as UTF-8.")
        return content.decode("utf-8-sig", errors="replace")

    def text_is_utf8(self) -> bool:
        """A right port's may not be either, if its tokens spell half a character."""
        content = (self.folder / TEXT_FILE).read_bytes()
        return content.decode(errors="replace").encode() == content

    def read(self, gate: str) -> np.ndarray:
        raw, npy = self.folder / f"{gate}.f32", self.folder / f"{gate}.npy"
        if raw.exists() and npy.exists():
            raise VoxgateError(f"both {raw.name} and {npy.name} are there: delete the stale one")
        return self._read_raw(raw) if raw.exists() else self._read_npy(npy)

    @staticmethod
    def _read_npy(path: Path) -> np.ndarray:
        try:
            stored = np.lib.format.open_memmap(path, "r")
            values = stored.view(float_dtype("BF16")) if stored.dtype == _SAVED_BF16 else stored
            return np.array(values.astype(np.float32, casting="same_kind"), order="C")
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
    """Writes gates as their rows arrive, under hidden names. A run that fails or is killed leaves no gate cut short."""

    def __init__(self, folder: Path, writer: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.writer, self._earlier = folder, writer, Dump(folder)
        self._sidecars: dict[str, dict[str, Any]] = {}
        self._unwritten = defaultdict[str, bytes](bytes)
        self._text: str | None = None
        self._clear()

    def _is_own(self, gate: str) -> bool:
        return self._earlier.sidecar(gate).get("source") == {"kind": self.writer}

    def _clear(self) -> None:
        """Gates left from another run would be judged with this one's, so ours go and others' are refused."""
        tensors = self._earlier.names - {TEXT}
        for gate in sorted(tensors):
            if not self._is_own(gate) or (self.folder / f"{gate}.npy").exists():
                raise VoxgateError(f"{self.folder} already holds {gate} from another run. Give an empty folder.")
        if self._earlier.names == {TEXT}:
            raise VoxgateError(f"{self.folder} already holds a {TEXT_FILE}. Give an empty folder.")
        # The text goes first and each sidecar last, so that whatever a kill leaves is still known for ours.
        (self.folder / TEXT_FILE).unlink(missing_ok=True)
        for gate in tensors:
            (self.folder / f"{gate}.f32").unlink()
            (self.folder / f"{gate}.json").unlink()

    def _partial(self, gate: str) -> Path:
        return partial_path(self.folder / f"{gate}.f32")

    def _sidecar(self, gate: str) -> Output:
        return Output(self.folder / f"{gate}.json", "a gate's sidecar", lambda _: self._is_own(gate))

    def append(self, gate: str, rows: np.ndarray, **notes: object) -> None:
        """Add rows to a gate. The mel comes as [frames, mels], like the rest."""
        if gate not in self._sidecars:
            claim([self._sidecar(gate)], ())
            self._partial(gate).unlink(missing_ok=True)
            self._sidecars[gate] = {"shape": [0, *rows.shape[1:]], **notes}
        self._sidecars[gate]["shape"][0] += len(rows)
        self._unwritten[gate] += np.ascontiguousarray(rows, "<f4").tobytes()
        if len(self._unwritten[gate]) > _BUFFER_BYTES:
            self._flush(gate)

    def _flush(self, gate: str) -> None:
        with self._partial(gate).open("ab") as file:
            file.write(self._unwritten.pop(gate, b""))

    def write_text(self, text: str) -> None:
        self._text = text

    def __enter__(self) -> "DumpWriter":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self._finish()
        finally:
            for gate in self._sidecars:
                self._partial(gate).unlink(missing_ok=True)

    def _finish(self) -> None:
        for gate in self._sidecars:
            self._flush(gate)
        if MEL in self._sidecars:
            path, shape = self._partial(MEL), self._sidecars[MEL]["shape"]
            np.fromfile(path, "<f4").reshape(shape).T.copy().tofile(path)
            shape.reverse()
        for gate, sidecar in self._sidecars.items():
            common = {"dtype": "f32", "layout": "row-major", "source": {"kind": self.writer}}
            content = {"name": gate, **sidecar, **common, "format_version": FORMAT_VERSION}
            self._sidecar(gate).write(json.dumps(content).encode() + b"\n")
            self._partial(gate).replace(self.folder / f"{gate}.f32")
        if self._text is not None:
            with replacing(self.folder / TEXT_FILE) as partial:
                partial.write_bytes(self._text.encode())
