"""The `--vox-…` options. pytest loads this in every project where voxgate is installed, so it imports little."""

import argparse
from typing import Any

import pytest

from voxgate.parity.options import Options
from voxgate.support.options import declared

MATRIX = ("model", "type", "audio")  # each value of these gives cells of its own


class _OneValue(argparse.Action):
    """By itself, argparse would keep the last of two values and drop the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if earlier not in (None, value):
            parser.error(f"{option} takes one value, and was given {earlier!r} and {value!r}.")
        setattr(namespace, self.dest, value)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("voxgate", "voxgate gates; each option is as in `voxgate check`")
    group.addoption("--vox-model", action="append", metavar="SOURCE", help="Repeatable. [default: the sharp fixtures]")
    for option in declared(Options):
        flag = f"--vox-no-{option.flag}" if option.default is True else f"--vox-{option.flag}"
        settings: dict[str, Any] = {"action": "store_const", "const": not option.default}
        if option.kind is not bool:
            action = "append" if option.repeats or option.name in MATRIX else _OneValue
            settings = {"action": action, "type": option.kind, "metavar": option.metavar or "VALUE"}
        group.addoption(flag, dest=f"vox_{option.name}", help=option.help_in_full, **settings)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "xdist_group(name): run these items on one pytest-xdist worker")
