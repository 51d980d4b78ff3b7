"""One replay function: any stage, on any input, with any patches."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from voxgate.model.gates import Part, Side
from voxgate.model.hparams import Stack
from voxgate.parity.reference.weights import Loader, adapted
from voxgate.parity.replay.inner import Taps
from voxgate.parity.replay.overrides import Overrides
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.rope import Rope
from voxgate.parity.replay.savings import LARGE, EarlierProducts, SomeRows, faster_products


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
    part: Part | None = None  # these two, if its gate lies inside another stage
    within: str | None = None
    given: tuple[Part, ...] = ()  # the inner gates that are its last inputs

    @property
    def host(self) -> str:
        """The gate of the whole stage."""
        return self.within or self.gate

    @property
    def unaided(self) -> "Stage":
        """The same, but computing its inner gates by itself."""
        return replace(self, inputs=self.inputs[:1], given=()) if self.given else self

    def opened(self, inner: Mapping[str, Part]) -> Iterator["Stage"]:
        """A stage for each of these gates inside it, and then itself. Each takes those before it as inputs."""
        stage = self
        for gate, part in inner.items():
            yield replace(stage, gate=gate, part=part, within=self.gate)
            stage = replace(stage, inputs=(*stage.inputs, gate), given=(*stage.given, part))
        yield stage

    @property
    def weights(self) -> list[str]:
        return [self.table] if self.table else [self.prefix + name for name, _ in self.module.named_parameters()]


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
        def call(original: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
            assert self._storage, "only a port's weights have a stored type"
            name = self.stage.table or self.stage.prefix + next(name for name in tensors if tensors[name] is weight)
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
