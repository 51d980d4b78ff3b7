"""Options, declared once as the fields of a dataclass, for the command line, pytest and the library."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from voxgate.errors import VoxgateError

T = TypeVar("T")
_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool, "True or False"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str | os.PathLike, "a string"),
    Path: (str | os.PathLike, "a path"),
}


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    metavar: str | None = None
    choices: Sequence[str] = ()
    bounds: tuple[float, float | None] | None = None
    flag: str = ""  # without its dashes. These four come from the field, unless the flag is given
    name: str = ""
    kind: type = str  # of one value
    repeats: bool = False

    @property
    def help_in_full(self) -> str:
        meaning, bracket, default = self.help.partition("  [")
        return meaning + " Repeatable." * self.repeats + bracket + default

    def require(self, value: Any) -> None:
        """Refuse what the command line would refuse."""
        types, wanted = _KINDS[self.kind]
        least, most = self.bounds or (None, None)
        for one in value if self.repeats and isinstance(value, list) else [value]:
            if not isinstance(one, types):
                raise VoxgateError(f"{self.name} takes {wanted}, not {one!r}.")
            if self.choices and one not in self.choices:
                raise VoxgateError(f"{self.name} takes one of {', '.join(self.choices)}, not {one!r}.")
            if least is not None and not least <= one <= (most or math.inf):
                raise VoxgateError(f"{self.name} takes {wanted} from {least:g} {f'to {most:g}' if most else 'up'}.")


def option(default: Any, help: str, metavar: str | None = None, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(default, help, metavar, **more)})


def group(kind: type, without: Collection[str] = ()) -> Any:
    """A field that holds a dataclass of further options."""
    return field(default_factory=kind, metadata={"without": without})


def _own(cls: Any) -> list[Option]:
    options = []
    for one in (one for one in fields(cls) if "option" in one.metadata):
        repeats = get_origin(one.type) is Sequence
        single = get_args(one.type)[0] if repeats else one.type
        kind = next(kind for kind in (Path, bool, int, float, str) if kind in (get_args(single) or [single]))
        flag = one.metadata["option"].flag or one.name.replace("_", "-")
        options.append(replace(one.metadata["option"], flag=flag, name=one.name, kind=kind, repeats=repeats))
    return options


def declared(cls: Any) -> Iterator[Option]:
    """In the order of the fields, with those of each group in its place."""
    own = {option.name: option for option in _own(cls)}
    for one in fields(cls):
        if is_dataclass(one.type):
            yield from (option for option in declared(one.type) if option.name not in one.metadata["without"])
        elif one.name in own:
            yield own[one.name]


def normalise(options: Any) -> None:
    """For `__post_init__`: a string may stand for a path, and one value for a list of them."""
    for option in _own(type(options)):
        value = getattr(options, option.name)
        if option.repeats:
            values = [value] if isinstance(value, str | os.PathLike) else value
            value = tuple(map(Path, values) if option.kind is Path else values)
        elif option.kind is Path and value is not None:
            value = Path(value)
        object.__setattr__(options, option.name, value)


def _listed(value: Any) -> Any:
    """So that a generator, such as a glob, is read only once."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value


def from_keywords(cls: type[T], keywords: Mapping[str, Any], **others: Any) -> T:
    """A keyword is an option's field or its flag, as in `max_tokens`. `others` are the fields that are no options."""
    names = {spelling: one.name for one in declared(cls) for spelling in (one.name, one.flag.replace("-", "_"))}
    if unknown := sorted(keywords.keys() - names.keys()):
        raise VoxgateError(
            f"There is no option {unknown[0]}. The options are {', '.join(sorted(set(names.values())))}."
        )
    values = {names[keyword]: value for keyword, value in keywords.items()}
    if len(values) < len(keywords):
        raise VoxgateError(f"An option was given under two names, among {', '.join(keywords)}. Give it once.")
    values = {name: _listed(value) for name, value in values.items() if value is not None}
    for given in (one for one in declared(cls) if one.name in values):
        given.require(values[given.name])
    for one in fields(cls):  # type: ignore[arg-type]
        if is_dataclass(kind := one.type):
            inner = {option.name: values.pop(option.name) for option in declared(kind) if option.name in values}
            values[one.name] = kind(**inner)  # type: ignore[operator]
    return cls(**values, **others)


def flags(options: Any) -> Iterator[str]:
    """The command line's words for each option that is not at its default."""
    for one in fields(options):
        value, flag = getattr(options, one.name), "--" + one.name.replace("_", "-")
        if is_dataclass(value):
            yield from flags(value)
        elif one.default is MISSING or value == one.default:
            continue
        elif isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        else:
            for item in value if isinstance(value, tuple) else [value]:
                yield from (flag, str(item))
