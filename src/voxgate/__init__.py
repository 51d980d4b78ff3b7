"""Convert Voxtral to GGUF, run it, and check any port against Hugging Face."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voxgate.library import check, compare
    from voxgate.runtime import load

__version__ = "0.1.0"
__all__ = ["check", "compare", "load"]
_HOMES = {"check": "voxgate.library", "compare": "voxgate.library", "load": "voxgate.runtime"}


def __getattr__(name: str) -> Any:
    """Each is imported when it is first used, since torch takes seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module 'voxgate' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
