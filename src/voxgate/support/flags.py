"""Options, spelled as on the command line."""

from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any


def flags(options: Any) -> Iterator[str]:
    """For each field of a dataclass that has a default and another value. A field's name is its option's."""
    for option in fields(options):
        value, flag = getattr(options, option.name), "--" + option.name.replace("_", "-")
        if is_dataclass(value):
            yield from flags(value)
        elif option.default is MISSING or value == option.default:
            continue
        elif isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        else:
            for item in value if isinstance(value, list | tuple) else [value]:
                yield from (flag, str(item))
