"""Run any stage, on any input, with any patches."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from voxgate.parity.reference import Reference, Stage
from voxgate.parity.reference.weights import LARGE, Loader, adapted
from voxgate.parity.replay.inner import Taps
from voxgate.parity.replay.overrides import Overrides
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.rope import Rope
from voxgate.parity.replay.savings import EarlierProducts, SomeRows, faster_products


@contextmanager
def _wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    forward = module.forward
    module.forward = partial(wrapper, module, forward)
    try:
        yield
    finally:
        module.forward = forward


class Loaded:
    """A stage with its weights widened, to be run any number of times and then let go."""

    def __init__(self, stage: Stage, loader: Loader, widened: bool = True) -> None:
        """If not `widened`, a block's large matrices stay as they are stored. That is faster for a few rows."""
        load = partial(loader.load, widened=widened or not stage.stack)
        self.stage, self._storage = stage, loader.storage
        self.tensors = {name: load(stage.prefix + name) for name, _ in stage.module.named_parameters()}
        adapters = ((name, loader.adapter(stage.prefix + name)) for name in self.tensors)
        self.adapters = {name.removesuffix(".weight"): adapter for name, adapter in adapters if adapter}
        self._modules = dict(stage.module.named_modules())
        self._is_large = bool(stage.table) or any(tensor.numel() >= LARGE for tensor in self.tensors.values())
        self._earlier = EarlierProducts(self.tensors.values())

    def _typed(self, product: Callable[..., Tensor], tensors: dict[str, Tensor]) -> dict[Any, Callable[..., Tensor]]:
        """A port multiplies by the merged weight, so an adapter's input is rounded as its layer's is."""
        names = {id(tensor): name for name, tensor in tensors.items()}
        names |= {id(down): f"{layer}.weight" for layer, (down, *_) in self.adapters.items()}

        def call(original: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
            assert self._storage, "only a port's weights have a stored type"
            name = self.stage.table or self.stage.prefix + names[id(weight)]
            return product(self._storage.type_of(name), original, x, weight, *rest)

        return dict.fromkeys((F.linear, F.conv1d), call)

    @contextmanager
    def _patched(self, patches: Sequence[Patch], tensors: dict[str, Tensor], rows: SomeRows | None) -> Iterator[None]:
        def apply_adapter(adapter: Any, layer: Any, forward: Any, x: Tensor) -> Tensor:
            return adapted(adapter, x, forward(x), layer.bias)

        adapters = {re.escape(name): partial(apply_adapter, adapter) for name, adapter in self.adapters.items()}
        wrappers = [item for patch in (Patch(modules=adapters), *patches) for item in patch.modules.items()]
        with ExitStack() as undo:
            for pattern, wrapper in wrappers:
                for module in (module for name, module in self._modules.items() if re.fullmatch(pattern, name)):
                    undo.enter_context(_wrapped(module, wrapper))
            if self._is_large:
                undo.enter_context(faster_products())
            if rows and self._is_large:
                undo.enter_context(self._earlier.overrides())
            if rows:
                undo.enter_context(rows.applied_to(self.stage.module))
            for patch in patches:
                for name, change in patch.attributes.items():
                    for module in (module for module in self._modules.values() if name in vars(module)):
                        undo.callback(setattr, module, name, getattr(module, name))
                        setattr(module, name, change(getattr(module, name)))
            for patch in patches:
                products = self._typed(patch.product, tensors) if patch.product else {}
                if calls := {**patch.calls, **products}:
                    undo.enter_context(Overrides(calls))
            yield

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor], patches: Sequence[Patch] = (), rows: slice | None = None) -> Tensor:
        """With `rows`, a block may compute only those."""
        stage, tensors = self.stage, dict(self.tensors)
        if stage.part or stage.given:
            taps = Taps(stage.stack, dict(zip(stage.given, inputs[1:], strict=True)), stage.part)
            inputs, patches = inputs[:1], taps.around(list(patches))
        rope = {name: value for patch in patches for name, value in patch.rope.items()}
        if rope and stage.stack and stage.stack.rope_theta:
            patches = [*patches, replace(Rope(stage.stack.rope_theta, stage.stack.head_dim), **rope).patch()]
        for patch in patches:
            tensors |= patch.weights(tensors) if patch.weights else {}

        def forward(*args: Tensor, **more: Any) -> Any:
            kwargs = {**self.stage.kwargs(args[0].shape[1]), **more} if self.stage.kwargs else more
            for patch in patches:
                kwargs |= patch.kwargs(kwargs) if patch.kwargs else {}
            return functional_call(self.stage.module, tensors, args, kwargs, tie_weights=False)

        run = partial(self.stage.call, forward)
        for patch in patches:
            run = partial(patch.around, run) if patch.around else run
        mixes_rows = any(patch.around or "" in patch.modules for patch in patches)
        sampled = (
            SomeRows(rows, inputs[0]) if rows and (rows.step or 1) > 1 and stage.stack and not mixes_rows else None
        )
        with self._patched(patches, tensors, sampled):
            return run(*inputs)


def loaded(reference: Reference, stage: Stage) -> Loaded:
    """Only the last stage stays in memory, since the passes over one gate follow each other."""
    if "loaded" not in reference.kept or reference.kept["loaded"].stage.module is not stage.module:
        reference.kept.pop("loaded", None)  # first, to free its weights
        reference.kept["loaded"] = Loaded(stage, reference.loader)
    reference.kept["loaded"].stage = stage
    return reference.kept["loaded"]
