"""One replay function: any stage, on any input, with any patches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from voxgate.model.gates import Side
from voxgate.model.hparams import Stack
from voxgate.parity.reference.overrides import Overrides
from voxgate.parity.reference.patch import Patch
from voxgate.parity.reference.savings import LARGE, SomeRows, faster_products
from voxgate.parity.reference.weights import Loader, adapted


@dataclass(frozen=True, eq=False)
class Stage:
    """The step from some gates to the next. Inputs and output are [time, width]."""

    gate: str
    inputs: tuple[str, ...]
    side: Side
    module: nn.Module  # on the meta device
    prefix: str  # of its weights' names
    call: Callable[..., Tensor]  # f(module's forward, *inputs): fits the shapes to what HF takes and gives
    kwargs: Callable[[int], Mapping[str, Any]] | None = None  # what HF passes a block for so many rows
    stack: Stack | None = None  # these two, if it is a transformer block
    block: int | None = None
    table: str | None = None  # the name of its weight, if that is read in slices

    @property
    def weights(self) -> list[str]:
        return [self.table] if self.table else [self.prefix + name for name, _ in self.module.named_parameters()]


class Loaded:
    """A stage with its weights widened, to be run any number of times and then let go."""

    def __init__(self, stage: Stage, loader: Loader, widened: bool = True) -> None:
        """If not `widened`, a block's large matrices stay as they are stored. That is faster for a few rows."""

        def load(name: str) -> Tensor:
            stored = None if widened or not stage.stack else loader.unwidened(name, LARGE)
            return loader.load(name) if stored is None else stored

        self.stage, self._storage = stage, loader.storage
        self.tensors = {name: load(stage.prefix + name) for name, _ in stage.module.named_parameters()}
        adapters = ((name, loader.adapter(stage.prefix + name)) for name in self.tensors)
        self.adapters = {name.removesuffix(".weight"): adapter for name, adapter in adapters if adapter}
        self._is_large = bool(stage.table) or any(tensor.numel() >= LARGE for tensor in self.tensors.values())

    def _typed(self, product: Callable[..., Tensor], tensors: dict[str, Tensor]) -> dict[Any, Callable[..., Tensor]]:
        def call(original: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
            assert self._storage, "only a port's weights have a stored type"
            name = self.stage.table or self.stage.prefix + next(name for name in tensors if tensors[name] is weight)
            return product(self._storage.type_of(name), original, x, weight, *rest)

        return dict.fromkeys((F.linear, F.conv1d), call)

    @contextmanager
    def _patched(self, patches: Sequence[Patch], tensors: dict[str, Tensor], rows: SomeRows | None) -> Iterator[None]:
        def apply_adapter(adapter: Any, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return adapted(adapter, inputs[0], output, layer.bias)

        with ExitStack() as undo:
            for name, adapter in self.adapters.items():
                undo.enter_context(
                    self.stage.module.get_submodule(name).register_forward_hook(partial(apply_adapter, adapter))
                )
            if self._is_large:
                undo.enter_context(faster_products())
            if rows:
                undo.enter_context(rows.applied_to(self.stage.module))
            for patch in patches:
                for name, change in patch.attributes.items():
                    for module in (module for module in self.stage.module.modules() if name in vars(module)):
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
        tensors = dict(self.tensors)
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
        sampled = SomeRows(rows, inputs[0]) if rows and rows.step and rows.step > 1 and self.stage.stack else None
        with self._patched(patches, tensors, sampled):
            return run(*inputs)
