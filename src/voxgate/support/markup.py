"""Markdown and HTML in which text from users' files stays text."""

import re
from pathlib import Path

import jinja2

from voxgate.support.terminal import one_line, printable


def inert(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|~#!$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text))


def rendered(template: Path, **values: object) -> str:
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return printable(environment.get_template(template.name).render(values))
