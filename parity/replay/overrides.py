"""Replace torch functions where HF's code calls them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.overrides import TorchFunctionMode


class Overrides(TorchFunctionMode):
    """Each is f(original, *arguments). Of several, the last to be entered is called first."""

    def __init__(self, calls: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        override = self.calls.get(func)
        return override(func, *args, **kwargs or {}) if override else func(*args, **kwargs or {})
