"""How many rows a right port may dump of a gate."""

from dataclasses import dataclass
from enum import Enum, auto

from voxgate.model.gates import BEFORE_ATTENTION, HIDDEN, MEL, Gate, Side
from voxgate.model.hparams import CHUNK_SAMPLES, TOKEN_SAMPLES
from voxgate.parity.reference.model import Case
from voxgate.parity.replay.conventions import Convention


@dataclass(frozen=True)
class Fit:
    """Where a port's rows lie among those that its input gives."""

    first: int = 0
    convention: Convention | None = None


class Progress(Enum):
    """How far a Realtime port decoded, which is how far its encoder must have gone."""

    ALL_TOKENS = auto()
    STOPPED = auto()  # rightly, before the end of the audio
    UNPROVED = auto()


@dataclass(frozen=True)
class Lengths:
    case: Case
    positions: int  # Realtime: as many as the port has rows of audio
    progress: Progress
    tokens_known: bool = False

    def fit(self, gate: Gate, rows: int, full: int) -> Fit | None:
        """None if the length is wrong. `full` is what the reference makes of the port's own input."""
        if gate.side is Side.ENCODER:
            return Fit() if rows == full else self._audio_side(gate, rows, full)
        if fit := Fit() if rows == full else self._text_side(rows, full):
            return fit
        in_last_block = gate.block == self.case.hp.decoder.layers - 1
        after_attention = gate.name == HIDDEN or (in_last_block and gate.part not in BEFORE_ATTENTION)
        first = len(self.case.prompt) - 1
        if after_attention and (first + rows == full or self._text_side(first + rows, full)):
            return Fit(first, Convention.LOGIT_ROWS_ONLY)
        return None

    def _audio_side(self, gate: Gate, rows: int, full: int) -> Fit | None:
        token = gate.rows_per_token
        if not self.case.hp.family.streams:
            whole_chunks = rows < full and rows % (token * CHUNK_SAMPLES // TOKEN_SAMPLES) == 0
            return Fit(0, Convention.FIRST_CHUNKS) if whole_chunks else None
        # A mel that is one token short is a fault of padding, unless the tokens show that none was lost.
        if rows == full - token and (self.progress is Progress.ALL_TOKENS or gate.name != MEL):
            return Fit(0, Convention.LAST_POSITION_UNRUN)
        stopped = self.progress is Progress.STOPPED and len(self.case.prompt) * token <= rows < full
        return Fit(0, Convention.AUDIO_ENDS_WITH_TOKENS) if stopped else None

    def _text_side(self, rows: int, full: int) -> Fit | None:
        """`full` covers the prompt and the known tokens. Whether those end rightly is for `tokens` to say."""
        prompt = len(self.case.prompt)
        if not self.case.hp.family.streams:  # some ports run the last token, or even one step ahead
            return (
                Fit()
                if rows == prompt or (abs(rows - full) == 1 if self.tokens_known else prompt < rows < full)
                else None
            )
        if rows == prompt:
            return Fit(0, Convention.PROMPT_ONLY)
        if rows == self.positions - 1:
            return Fit(0, Convention.LAST_POSITION_UNRUN)
        least = full - 1 if self.tokens_known else prompt
        return Fit() if least <= rows <= self.positions else None
