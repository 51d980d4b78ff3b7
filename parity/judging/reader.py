"""A port's dump, read in the shapes that the gates expect."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor

from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.model.gates import MEL, step_of
from voxgate.model.hparams import CHUNK_SAMPLES, FRAMES_PER_TOKEN, HOP, TOKEN_SAMPLES
from voxgate.parity.faults import symptoms
from voxgate.parity.reference.model import AUDIO, Case
from voxgate.request import Request


@dataclass(frozen=True)
class Candidate:
    dump: Dump
    request: Request  # as it was really run
    arithmetic: str = "f32"  # unless the user says otherwise
    dumps_a_second_pass: bool = False  # its dec.* are not from the pass that chose its tokens


class Unreadable(Exception):
    """A dumped gate that cannot be compared, which fails it."""

    def __init__(self, message: str, causes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.causes = list(causes)


def matches(gate: str, pattern: str) -> bool:
    """A glob, or the start of a name up to a dot."""
    return fnmatchcase(gate, pattern) or fnmatchcase(gate, f"{pattern}.*")


def dump_shape(case: Case, gate: str) -> tuple[int, ...]:
    hp, tokens = case.hp, case.audio_tokens
    if gate == MEL:
        return hp.mels, tokens * TOKEN_SAMPLES // HOP
    if step_of(gate) is not None:
        return (hp.vocab,)
    if gate.startswith("enc."):
        return tokens * FRAMES_PER_TOKEN, hp.encoder.width
    return tokens if gate == AUDIO or hp.family.streams else len(case.prompt), hp.decoder.width


class Reader:
    """`judged` are the gates to compare. Only they may stand in for the reference's, so none goes unchecked."""

    def __init__(self, dump: Dump, case: Case, judged: Collection[str]) -> None:
        self.dump, self.case, self.judged = dump, case, judged

    def _array(self, gate: str) -> np.ndarray:
        try:
            return self.dump.read(gate)
        except (VoxgateError, OSError) as error:
            raise Unreadable(f"Cannot be read: {str(error).rstrip('.')}.") from None

    def ids(self, gate: str) -> list[int]:
        ids = self._array(gate).ravel()
        if not ((ids >= 0) & (ids < self.case.hp.vocab) & (ids == ids.round())).all():
            raise Unreadable(
                f"Holds values that are no token ids: they must be whole numbers below {self.case.hp.vocab}."
            )
        return ids.astype(int).tolist()

    def rows(self, gate: str) -> Tensor:
        """[time, width], the mel too. Of a 2507 encoder gate, the first chunks may be all there is."""
        array, wanted = self._array(gate), dump_shape(self.case, gate)
        while array.ndim > len(wanted) and len(array):  # a batch of one, or of chunks
            array = np.concatenate(array, axis=-1 if gate == MEL else 0)
        rows, (count, width) = np.atleast_2d(array), wanted if len(wanted) == 2 else (1, *wanted)
        if gate == MEL:
            rows, count, width = rows.T, width, count
        chunks = (
            1
            if self.case.hp.family.streams or gate.startswith(("dec", "stream"))
            else len(self.case.padded) // CHUNK_SAMPLES
        )
        if rows.shape[1:] != (width,) or len(rows) not in range(count // chunks, count + 1, count // chunks):
            raise Unreadable(_misshapen(array.shape, wanted), symptoms.of_shape(self.case, gate, array.shape, wanted))
        if len(bad := np.flatnonzero(~np.isfinite(rows).all(1))):
            raise Unreadable(
                f"Holds NaN or infinity in {len(bad)} of {len(rows)} rows, from row {bad[0]}. "
                "Look for an overflow of 16-bit floats, or memory that was never written."
            )
        return torch.from_numpy(np.ascontiguousarray(rows)).to(self.case.reference.device)

    def rows_if_sound(self, gate: str) -> Tensor | None:
        try:
            return self.rows(gate) if gate in self.dump else None
        except Unreadable:
            return None


def _misshapen(found: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if found == wanted[::-1]:
        return f"Is transposed: its shape is {list(found)}, not {list(wanted)}. Use NumPy's order, not ggml's."
    hint = " Was it made from other audio, or with another request?" if set(found) & set(wanted) else ""
    return f"Has the shape {list(found)}, not {list(wanted)}.{hint}"
