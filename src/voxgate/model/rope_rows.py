"""The two orders of q's and k's rows. RoPE turns rows i and i + half of a head together, or rows 2i and 2i + 1."""

from collections.abc import Callable

import numpy as np

Rows = Callable[[int, int], np.ndarray]  # start, stop


def _reordered(read: Rows, head: int, groups: int) -> Rows:
    def rows(start: int, stop: int) -> np.ndarray:
        first = start - start % head
        heads = read(first, stop + -stop % head)
        reordered = heads.reshape(-1, groups, head // groups, *heads.shape[1:]).swapaxes(1, 2).reshape(heads.shape)
        return reordered[start - first : stop - first]

    return rows


def halves_from_pairs(read: Rows, head: int) -> Rows:
    return _reordered(read, head, head // 2)


def pairs_from_halves(read: Rows, head: int) -> Rows:
    return _reordered(read, head, 2)
