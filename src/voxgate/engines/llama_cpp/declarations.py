"""From C headers to what cffi can read: the declarations of some functions, and of the types that those need."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from cffi import FFI

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_CPLUSPLUS = re.compile(r"^\s*#\s*ifdef\s+__cplusplus.*?^\s*#\s*(?:endif|else)", re.DOTALL | re.MULTILINE)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_CONSTANT = re.compile(r"^[ \t]*#\s*define\s+(\w+)[ \t]+(-?\d\w*)[ \t]*$", re.MULTILINE)
_DECORATION = re.compile(r"\b[A-Z]+_(?:API|RESTRICT|NORETURN)\b")
_DEPRECATED = re.compile(r'\s*\w*DEPRECATED\s*\((.*),\s*(?:"[^"]*"\s*)+\)\s*;', re.DOTALL)
_WORD = re.compile(r"[A-Za-z_]\w*")


def _preprocessed(headers: Iterable[str]) -> str:
    text = _COMMENT.sub(lambda found: found[1] or " ", "\n".join(headers))
    constants = dict(_CONSTANT.findall(text))
    text = _DECORATION.sub("", _DIRECTIVE.sub("", _CPLUSPLUS.sub("", text)))
    return _WORD.sub(lambda word: constants.get(word[0], word[0]), text)


def _statements(text: str) -> Iterator[str]:
    """Those at the top level, less the functions that have a body."""
    depth = start = 0
    for mark in re.finditer(r'"[^"\n]*"|[{};]', text):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth or mark[0] not in ("}", ";"):
            continue
        statement = text[start : mark.end()]
        if mark[0] == ";":
            current = _DEPRECATED.fullmatch(statement)
            yield " ".join((f"{current[1]};" if current else statement).split())
        if mark[0] == ";" or statement.partition("{")[0].rstrip().endswith(")"):
            start = mark.end()


def _names(statement: str) -> Iterator[str]:
    """Those that it declares."""
    if tagged := re.match(r"(?:typedef )?(struct|union|enum) ?(\w*) ?\{(.*)\}", statement):
        kind, tag, body = tagged.groups()
        yield tag
        yield from re.findall(r"(?:^|,) ?(\w+)", body) if kind == "enum" else ()
        yield from _WORD.findall(statement[tagged.end() :])
    elif pointer := re.match(r"typedef [^(]*\( ?\* ?(\w+) ?\)", statement):
        yield pointer[1]
    else:
        yield from _WORD.findall(statement.partition("(")[0])[-1:]


def declarations(headers: Iterable[str], functions: Collection[str]) -> str:
    """A function that the headers lack is left out."""
    statements = list(dict.fromkeys(_statements(_preprocessed(headers))))
    by_name = defaultdict[str, list[str]](list)
    for statement in statements:
        for name in _names(statement):
            by_name[name].append(statement)
    needed, open_names = set[str](), list(functions)
    while open_names:
        for statement in by_name.pop(open_names.pop(), ()):
            needed.add(statement)
            open_names += _WORD.findall(statement)
    text = "\n".join(statement for statement in statements if statement in needed)
    return re.sub(r"sizeof ?\((\w+)\)", lambda size: str(FFI().sizeof(size[1])), text)
