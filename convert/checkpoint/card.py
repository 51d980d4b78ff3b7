"""What a model card says of a model: its licence, its base models and its languages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from voxgate.support.hub import MODEL_CARD, is_repo_id
from voxgate.support.terminal import log

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---", re.DOTALL | re.MULTILINE)
_MOST_CHARACTERS = 1 << 20  # that are read of it
# ISO 639 gives the two-letter code to a group of languages, and speech data sets name the group's standard variety.
_STANDARD_VARIETIES = {"arb": "ar", "azj": "az", "cmn": "zh", "ekk": "et", "khk": "mn", "lvs": "lv"}
_STANDARD_VARIETIES |= {"npi": "ne", "ory": "or", "pes": "fa", "swh": "sw", "uzn": "uz", "zsm": "ms"}


@dataclass(frozen=True)
class Card:
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    base_models: tuple[str, ...] = ()  # hub repo ids
    languages: tuple[str, ...] = ()


MISTRALS = Card("apache-2.0", "Apache License 2.0", "https://www.apache.org/licenses/LICENSE-2.0")


def _front_matter(path: Path) -> dict[str, Any]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        found = _FRONT_MATTER.match(file.read(_MOST_CHARACTERS))
    try:
        # Every value stays text. The usual loader, and so the `gguf` package's, reads Norwegian's `no` as false.
        fields = yaml.load(found[1].expandtabs(2), yaml.BaseLoader) if found else None
    except (yaml.YAMLError, RecursionError) as error:
        reason = getattr(error, "problem", "it cannot be parsed")
        log.warning("Nothing was taken from %s, whose front matter is not valid YAML: %s.", path, reason)
        return {}
    return {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}


def _listed(fields: dict[str, Any], key: str) -> list[str]:
    value = fields.get(key)
    items = value if isinstance(value, list) else [value]
    return [item.strip() for item in items if isinstance(item, str) and item.strip() not in ("", "null", "~")]


def _shortest_code(code: str) -> str:
    """Engines take a hint by its two-letter code, if the language has one."""
    if len(code) == 2 or code in _STANDARD_VARIETIES:
        return _STANDARD_VARIETIES.get(code, code)
    import pycountry

    language = pycountry.languages.get(alpha_3=code) or pycountry.languages.get(bibliographic=code)
    return getattr(language, "alpha_2", code)


def language_codes(words: Iterable[str]) -> tuple[str, ...]:
    """`pt-BR` and `por` are `pt`, and a word such as `multilingual` is none."""
    tags = (re.fullmatch(r"([a-z]{2,3})(?:[-_]\w+)*", word.strip().lower()) for word in words)
    return tuple(dict.fromkeys(_shortest_code(tag[1]) for tag in tags if tag))


def read_card(folders: Iterable[Path]) -> Card:
    """From the first of these that has one."""
    fields = next((_front_matter(folder / MODEL_CARD) for folder in folders if (folder / MODEL_CARD).is_file()), {})
    # A list does not say that users may choose, so each of its licences is taken to apply.
    licence = " AND ".join(_listed(fields, "license")) or None
    name, link = (", ".join(_listed(fields, key)) or None for key in ("license_name", "license_link"))
    # peft's own card names its base as it was loaded, which is often a local path.
    bases = tuple(base for base in _listed(fields, "base_model") if is_repo_id(base) and not Path(base).exists())
    languages = language_codes(word for item in _listed(fields, "language") for word in item.split(","))
    return Card(licence, name, link, bases, languages)
