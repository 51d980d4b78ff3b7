"""Error rates between transcripts, and how far so much audio can be trusted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import jiwer
import numpy as np

from voxgate.comparison.normalising import characters

_RESAMPLES = 2000
_LOOP = re.compile(r"(.{1,80}?)\1{4,}", re.DOTALL)
_SHORTEST_LOOP = 24  # characters


@dataclass(frozen=True)
class Errors:
    """Of one transcript against another."""

    wrong_words: int
    words: int
    wrong_characters: int
    characters: int

    @classmethod
    def between(cls, wanted: str, found: str) -> "Errors":
        """Both texts are normalised."""
        old, new = characters(wanted), characters(found)
        if wanted == found:
            return cls(0, len(wanted.split()), 0, len(old))
        outputs = jiwer.process_words(wanted, found), jiwer.process_characters(old, new)
        in_words, in_characters = (edits.substitutions + edits.deletions + edits.insertions for edits in outputs)
        return cls(in_words, len(wanted.split()), in_characters, len(old))


def word_rate(clips: Sequence[Errors]) -> float:
    return sum(clip.wrong_words for clip in clips) / max(1, sum(clip.words for clip in clips))


def character_rate(clips: Sequence[Errors]) -> float:
    return sum(clip.wrong_characters for clip in clips) / max(1, sum(clip.characters for clip in clips))


def interval(errors: Sequence[int], words: Sequence[int]) -> tuple[float, float] | None:
    """The central 95% of their ratio, with whole clips resampled, since the errors within a clip go together."""
    if len(words) < 2:
        return None
    counts, random = np.array([errors, words]), np.random.default_rng(0)
    totals = np.array([counts[:, random.integers(len(words), size=len(words))].sum(1) for _ in range(_RESAMPLES)])
    low, high = np.quantile(totals[:, 0] / np.maximum(totals[:, 1], 1), [0.025, 0.975])
    return float(low), float(high)


def loops(found: str, wanted: str) -> bool:
    """Whether it says something five times or more in a row, and at twice the length that the other text does."""
    own, other = (max((len(run[0]) for run in _LOOP.finditer(f"{text} ")), default=0) for text in (found, wanted))
    return own >= max(_SHORTEST_LOOP, 2 * other)


def word_differences(wanted: str, found: str) -> list[tuple[str, str]]:
    """Runs of words, as each text has them. Where the two agree, both are the same."""
    old, new = wanted.split(), found.split()
    (chunks,) = jiwer.process_words(wanted, found).alignments
    runs = []
    for _, alike in groupby(chunks, key=lambda chunk: chunk.type == "equal"):
        run = list(alike)
        before, after = old[run[0].ref_start_idx : run[-1].ref_end_idx], new[run[0].hyp_start_idx : run[-1].hyp_end_idx]
        runs.append((" ".join(before), " ".join(after)))
    return runs
