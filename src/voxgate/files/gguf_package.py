"""The `gguf` package's modules, without its `__init__`, which imports mistral-common and doubles `inspect`'s time."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING

__all__ = ["constants", "gguf_writer"]

if TYPE_CHECKING:
    from gguf import constants, gguf_writer
else:
    _bare = ModuleSpec("_bare_gguf", None, is_package=True)
    _bare.submodule_search_locations = find_spec("gguf").submodule_search_locations
    sys.modules[_bare.name] = module_from_spec(_bare)
    constants, gguf_writer = (import_module(f"{_bare.name}.{name}") for name in __all__)
