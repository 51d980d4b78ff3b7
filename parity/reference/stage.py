"""One replay function: any stage, on any input, with any patches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from voxgate.model.hparams import Stack
from voxgate.parity.reference.weights import Weights, adapted


@dataclass(frozen=True)
class Patch:
    """A change to how a stage runs: imitated rounding, a fault, or a KV cache."""

    calls: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)  # a torch function: f(original, *args)
    attributes: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # of any module that has them
    weights: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None  # returns the ones to replace
    kwargs: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # likewise
    around: Callable[..., Tensor] | None = None  # f(run, *inputs)


class _Overrides(TorchFunctionMode):
    def __init__(self, calls: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        override = self.calls.get(func)
        return override(func, *args, **kwargs or {}) if override else func(*args, **kwargs or {})


@dataclass(frozen=True, eq=False)
class Stage:
    """The step from some gates to the next. Inputs and output are [time, width]."""

    gate: str
    inputs: tuple[str, ...]
    module: nn.Module  # on the meta device
    prefix: str  # of its weights' names
    call: Callable[..., Tensor]  # f(module's forward, *inputs): fits the shapes to what HF takes and gives
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # as HF passed them in one recorded forward
    stack: Stack | None = None  # if it is a transformer block


class Loaded:
    """A stage with its weights widened, to be run any number of times and then let go."""

    def __init__(self, stage: Stage, weights: Weights) -> None:
        self.stage = stage
        self.tensors = {name: weights.load(stage.prefix + name) for name, _ in stage.module.named_parameters()}
        adapters = ((name, weights.adapter(stage.prefix + name)) for name in self.tensors)
        self.adapters = {name.removesuffix(".weight"): adapter for name, adapter in adapters if adapter}

    @contextmanager
    def _patched(self, patches: Sequence[Patch]) -> Iterator[None]:
        def apply_adapter(adapter: Any, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return adapted(adapter, inputs[0], output, layer.bias)

        with ExitStack() as undo:
            for name, adapter in self.adapters.items():
                undo.enter_context(
                    self.stage.module.get_submodule(name).register_forward_hook(partial(apply_adapter, adapter))
                )
            for patch in patches:
                for name, change in patch.attributes.items():
                    for module in (module for module in self.stage.module.modules() if name in vars(module)):
                        undo.callback(setattr, module, name, getattr(module, name))
                        setattr(module, name, change(getattr(module, name)))
            for patch in patches:
                if patch.calls:
                    undo.enter_context(_Overrides(patch.calls))
            yield

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor], patches: Sequence[Patch] = ()) -> Tensor:
        tensors = dict(self.tensors)
        for patch in patches:
            for name, tensor in (patch.weights(tensors) if patch.weights else {}).items():
                tensor.stored_as = getattr(tensor, "stored_as", None) or getattr(tensors[name], "stored_as", None)  # type: ignore[attr-defined]
                tensors[name] = tensor

        def forward(*args: Tensor, **more: Any) -> Any:
            kwargs = {**self.stage.kwargs, **more}
            for patch in patches:
                kwargs |= patch.kwargs(kwargs) if patch.kwargs else {}
            return functional_call(self.stage.module, tensors, args, kwargs, tie_weights=False)

        run = partial(self.stage.call, forward)
        for patch in patches:
            run = partial(patch.around, run) if patch.around else run
        with self._patched(patches):
            return run(*inputs)
