"""The `--vox-…` options. pytest loads this in every project where voxgate is installed, so it imports little."""

import argparse
from typing import Any

import pytest

_REPEATABLE = {
    "model": "a SOURCE (default: the tiny fixtures)",
    "type": "a type to convert to",
    "type-for": "PATTERN=TYPE",
    "audio": "a clip (default: the probe clips)",
}
_SINGLE = (
    "gguf mmproj layout engine llama-lib run candidate arithmetic tolerances lora base "
    "language target-language prompt device"
)
_NUMBERS = "delay-ms stream-chunk-ms max-tokens timeout"
_FLAGS = "translate stream no-screen no-shortcuts thorough unpooled no-flash-attn"


class _OneValue(argparse.Action):
    """By itself, argparse would keep the last of two values and drop the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if earlier not in (None, value):
            parser.error(f"{option} takes one value, and was given {earlier!r} and {value!r}.")
        setattr(namespace, self.dest, value)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("voxgate", "voxgate gates; each option is as in `voxgate check`")
    for name, meaning in _REPEATABLE.items():
        group.addoption(f"--vox-{name}", action="append", default=[], metavar="VALUE", help=f"{meaning}; repeatable")
    for name in _SINGLE.split():
        group.addoption(f"--vox-{name}", action=_OneValue, metavar="VALUE")
    for name in _NUMBERS.split():
        group.addoption(f"--vox-{name}", action=_OneValue, type=int, metavar="N")
    for name in _FLAGS.split():
        group.addoption(f"--vox-{name}", action="store_true")
    for name in ("gate", "allow", "inner"):
        group.addoption(f"--vox-{name}", action="append", default=[], metavar="PATTERN")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "xdist_group(name): run these items on one pytest-xdist worker")
