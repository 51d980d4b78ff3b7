"""Faults of a KV cache, which leave the prompt's rows right. Each says which keys a decoding step sees."""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from voxgate.parity.replay import Patch

RING, SPARE = 16, 8  # slots for the steps; slots of zeros beyond the last position

# f(query's position, key's position, prompt's length). The spare slots have the position -1.
CACHE_FAULTS = {
    "never advances": lambda query, key, prompt: (key >= 0) & ((key < prompt) | (key == query)),
    "lacks the step's own key": lambda query, key, prompt: (key >= 0) & (key < query),
    "has unmasked padding": lambda query, key, prompt: key <= query,
    "wraps after 16 steps": lambda query, key, prompt: (key >= 0) & ((key < prompt) | (key > query - RING)),
}


def attend(fault, prompt, window, q, k, v, scale):
    """The queries are those of the last keys."""
    keys = torch.cat([torch.arange(k.shape[2]), torch.full([SPARE], -1)])
    queries = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    causal = (keys <= queries) & ((keys > queries - (window or 1 << 30)) | (keys < 0))
    visible = causal & torch.where(queries < prompt, keys >= 0, fault(queries, keys, prompt))
    k, v = (F.pad(part, (0, 0, 0, SPARE)) for part in (k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)


def at_each_step(fault):
    """For the reference, which runs all positions in one pass."""

    def variation(case, stage):
        def faulty(_, q, k, v, scale, **__):
            return attend(fault, len(case.prompt), stage.stack.window, q, k, v, scale)

        return [Patch(calls={F.scaled_dot_product_attention: faulty})] if stage.stack else []

    return variation


class InTransformers(TorchFunctionMode):
    """For `generate`, in which only the decoder's steps have one query."""

    def __init__(self, fault, prompt, window):
        super().__init__()
        self.settings = fault, prompt, window

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention and args[0].shape[2] == 1:
            return attend(*self.settings, *args[:3], kwargs["scale"])
        return func(*args, **kwargs or {})
