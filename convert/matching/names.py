"""Whether a file's own names agree with what its tensors were found to hold.

Values cannot show that two tensors have changed places. Names can, if they follow any pattern: each kind of tensor
then has one form of name, whose number rises with the block. And a name must not be the usual word for another tensor.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from voxgate.convert.matching.readings import Reading
from voxgate.model.catalog import EMBEDDING, HEAD, Entry

_REGULAR = 0.6  # of the tensors must follow a pattern, for one to be taken as meant
# Rivals, which could change places. Each is a pattern for its name in the catalog, with the words that ports use.
_RIVALS = (
    {r"weight$": "weight gamma", r"bias$": "bias beta"},
    {r"attn": "attn attention input", r"ffn": "ffn mlp fc1 fc2 post final"},
    {r"attn\.q": "q wq query", r"attn\.k": "k wk key", r"attn\.v": "v wv value", r"attn\.o": "o wo out output"},
    {r"ffn\.gate": "gate w1", r"ffn\.up": "up w3"},
    {r"ffn\.(gate|up|fc1)": "gate up fc1", r"ffn\.(down|fc2)": "down fc2"},
    {EMBEDDING: "embed embd embedding embeddings", HEAD: "head output"},
)
_IN_ORDER = (r"enc\.conv\.\d\.bias", r"proj\.linear_\d\.weight")
_BLOCK = re.compile(r"(?<=blocks\.)\d+")
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+|\d+(?!.*(?<![A-Za-z\d])\d)")  # one that stands alone, if any does


def agrees_in_words(entry: Entry, name: str) -> bool | None:
    """None if the name has no usual word for this tensor or its rivals, or has those of several."""
    words, answers = set(re.split(r"[\W_]+", name.lower())), []
    for rivals in (rivals for rivals in _RIVALS if any(re.search(rival, entry.name) for rival in rivals)):
        meant = [rival for rival, usual in rivals.items() if words.intersection(usual.split())]
        answers += [bool(re.search(meant[0], entry.name))] if len(meant) == 1 else []
    return all(answers) if answers else None


def _out_of_order(names: Mapping[Entry, str]) -> Iterator[Entry]:
    """Of two layers outside the blocks whose names differ only in a number, the first has the lower one."""
    for pattern in _IN_ORDER:
        pair = {entry: name for entry, name in names.items() if re.fullmatch(pattern, entry.name)}
        forms, own = {re.sub(r"\d", "#", name) for name in pair.values()}, list(pair.values())
        if len(forms) == 1 and own != sorted(own):
            yield from pair


@dataclass(frozen=True)
class _InABlock:
    entry: Entry
    kind: str  # its name in the catalog, without the block's number
    block: int
    form: tuple[object, ...]  # its stored name without the number, and how it lies there
    number: int

    @property
    def role(self) -> str:
        """Its kind without its stack, since both stacks may have one form of name."""
        return self.kind.partition(".")[2]

    @classmethod
    def of(cls, entry: Entry, reading: Reading, block: int) -> "_InABlock":
        name, found = reading.tensor.name, _NUMBER.search(reading.tensor.name)
        form = (_NUMBER.sub("#", name, 1), reading.offset, reading.axes)
        return cls(entry, _BLOCK.sub("#", entry.name), block, form, int(found[0][:9]) if found else 0)


def _astray(tensors: list[_InABlock]) -> list[Entry] | None:
    """Those that break the pattern of the names, or None if there is no pattern."""
    counts = Counter(one.kind for one in tensors)
    tensors = [one for one in tensors if counts[one.kind] > 1]
    forms, roles, offsets = (defaultdict[object, Counter](Counter) for _ in range(3))
    for one in tensors:
        forms[one.kind][one.form] += 1
        roles[one.form][one.role] += 1
        offsets[one.entry.is_audio][one.number - one.block] += 1

    def is_usual(value: object, among: Counter) -> bool:
        return 2 * among[value] > among.total()

    alike = (one for one in tensors if is_usual(one.form, forms[one.kind]))
    fitting = [one for one in alike if is_usual(one.role, roles[one.form])]
    if len(fitting) <= _REGULAR * len(tensors):
        return None
    in_place = {one.entry for one in fitting if is_usual(one.number - one.block, offsets[one.entry.is_audio])}
    return [one.entry for one in tensors if one.entry not in in_place]


def misplaced(matches: Mapping[Entry, Reading]) -> list[Entry] | None:
    """The tensors that are under a name that is not theirs, or None if the names cannot show that."""
    blocks = ((entry, _BLOCK.search(entry.name)) for entry in matches)
    astray = _astray([_InABlock.of(entry, matches[entry], int(block[0])) for entry, block in blocks if block])
    if astray is None:
        return None
    names = {entry: reading.tensor.name for entry, reading in matches.items()}
    sharing = Counter(names.values())
    said = {entry: agrees_in_words(entry, name) for entry, name in names.items() if sharing[name] == 1}
    agreement = Counter(said.values())
    words_are_meant = agreement[True] >= agreement[False]
    astray += _out_of_order(names)
    return [entry for entry in matches if entry in astray or (words_are_meant and said.get(entry) is False)]


def in_the_other_rope_order(matches: Mapping[Entry, Reading]) -> Iterator[Entry]:
    """One stack turns all its queries and keys in one way."""
    for is_audio in (True, False):
        orders = {e: one.paired_head for e, one in matches.items() if e.rope_head and e.is_audio == is_audio}
        usual = Counter(orders.values()).most_common(1)
        yield from (entry for entry, order in orders.items() if order != usual[0][0])
