"""The declared options as click's, and what the commands print."""

import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from voxgate.support.options import Option, declared
from voxgate.support.terminal import one_line, write

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path, readable=False)
POSITIVE = click.IntRange(min=1)


def _type_of(option: Option) -> Any:
    if option.choices:
        return click.Choice(option.choices)
    if option.bounds:
        ranged: Any = click.IntRange if option.kind is int else click.FloatRange
        return ranged(*option.bounds)
    return PATH if option.kind is Path else option.kind


def _as_clicks(option: Option) -> Decorator:
    flag, help = f"--{option.flag}", option.help_in_full
    if option.kind is bool:
        flags = f"{flag}/--no-{option.flag}" if option.default else flag
        return click.option(flags, option.name, is_flag=True, default=option.default, help=help)
    settings = {"default": option.default, "multiple": option.repeats, "metavar": option.metavar, "help": help}
    return click.option(flag, option.name, type=_type_of(option), **settings)


def options_of(cls: type, only: Collection[str] = (), without: Collection[str] = ()) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(list(declared(cls))):
            if option.name not in without and (option.name in only or not only):
                command = _as_clicks(option)(command)
        return command

    return apply


def say(line: object) -> None:
    write(one_line(line) + "\n", sys.stdout)
