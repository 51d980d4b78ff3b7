"""What a checkpoint gives for each tensor of a layout, in the stored shape and order."""

from dataclasses import replace

import numpy as np

from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.checkpoint.tensors import SourceTensor, computed
from voxgate.files.layouts.layout import Place
from voxgate.model.catalog import EMBEDDING
from voxgate.model.rope_rows import pairs_from_halves


def _embedding_of(token: int, table: SourceTensor) -> SourceTensor:
    def values(start: int, stop: int) -> np.ndarray:
        return table.rows(token, token + 1)[0, start:stop]

    return replace(table, shape=table.shape[1:], rows=values).transformed(f"row {token}")


def source_for(place: Place, checkpoint: Checkpoint) -> SourceTensor:
    if place.token is not None:
        return _embedding_of(place.token, checkpoint.tensors[EMBEDDING])
    tensor = checkpoint.tensors.get(place.entry.name) or computed(np.zeros(place.shape))
    if place.paired_head:
        return replace(tensor, rows=pairs_from_halves(tensor.rows, place.paired_head)).transformed("RoPE rows paired")
    return tensor
