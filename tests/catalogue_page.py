"""Write docs/catalogue.md from the registry of faults: python -m tests.catalogue_page"""

from itertools import groupby

from tests.helpers import ROOT
from voxgate.parity.catalogue.registry import KINDS

PAGE = ROOT / "docs" / "catalogue.md"
OPENING = """\
# The catalogue of faults

A report gives one of these ids as a fault's cause, and `--allow` takes the same ids.
[The method](method.md#finding-the-cause) says how each is found, and [Faults](faults.md) says how reliably. A fault
with an empty last column shows on any clip.

<!-- `make catalogue` writes this page from parity/catalogue/. Do not edit it by hand. -->
"""
NOTES = {
    "Numbers": """\
The fault's `value` is the number that the port uses: its theta, its epsilon, its scale of the scores, its window, its
offset in rows, or its delay in tokens. The value has as few digits as fit the port, and an epsilon that is too small to
measure is given as 0.""",
    "Choices": """\
An activation's id names the place, and then the function that the port uses there. The `value` of a skipped block is
the block's number.""",
    "Weights": """\
The fault's `weight` names the tensor. Its `value` is the factor, or the block from which the tensor was taken.

Sometimes several tensors would give the same error, as a factor on `ffn.up` and one on `ffn.down` do. Then `weight` is
null and the message names each of them. [Inner gates](checking.md#inner-gates) tell them apart. A fault that is
identical to one above goes by that name, so a scaled q with no bias is `dec-attention-scale`.""",
    "Rows": "The fault's `value` is the number of rows that the remedy speaks of, and `first_row` is where they start.",
    "Padding and resampling": "The `value` of `padding-right-miscounted` is the port's number of tokens of silence.",
}


def _table(faults):
    def advice(fault):
        return fault.remedy, fault.needs

    order = list(dict.fromkeys(map(advice, faults)))
    rows = ["| Id | Remedy | It shows only with |", "|---|---|---|"]
    for (remedy, needs), alike in groupby(sorted(faults, key=lambda fault: order.index(advice(fault))), advice):
        rows.append(f"| {', '.join(f'`{fault.id}`' for fault in alike)} | {remedy} | {needs} |")
    return "\n".join(rows)


def page():
    sections = (filter(None, (f"## {kind}", NOTES.get(kind), _table(faults))) for kind, faults in KINDS.items())
    return "\n".join([OPENING, *("\n\n".join(section) + "\n" for section in sections)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
