"""The faults that are a wrong choice: of an activation, a kind of norm, or how a block's parts are joined."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from voxgate.model.gates import ENCODED, HIDDEN, PROJECTED, STEM, Side
from voxgate.parity.reference import WHISPER_STEM, Stage
from voxgate.parity.replay import Form, KnownFault
from voxgate.parity.replay import patches as p
from voxgate.parity.replay import wiring as w

_GELU = "Use the exact GELU (erf)."
# The stages, the functions that HF calls there, the one right activation if there is one, and the remedy.
_PLACES: dict[str, tuple[str, list[object], str | None, str]] = {
    "stem": (f"{WHISPER_STEM} {STEM}", [F.gelu], "gelu-exact", _GELU),
    "enc": ("enc.block.*", [F.gelu, F.silu], None, "Use the exact GELU (erf) in 2507, and SiLU in Realtime."),
    "proj": (PROJECTED, [F.gelu], "gelu-exact", _GELU),
    "dec": ("dec.block.*", [F.silu], "silu", "Use SiLU."),
    "ada": ("dec.block.*", [F.gelu], "gelu-exact", _GELU),
}


def _activations() -> Iterator[KnownFault]:
    for place, (stages, replaced, right, remedy) in _PLACES.items():
        for name, function in w.ACTIVATIONS.items():
            if name != right:
                yield KnownFault(f"{place}-{name}", remedy, stages, (w.activation(function, *replaced),))


def _normed_after(scale_first: bool, parts: w.Parts, x: Tensor) -> Tensor:
    x = parts.attention_norm(x + parts.attention(x))
    if scale_first:
        return parts.ffn_norm(x + parts.ffn(parts.ada_scale(x)))
    return parts.ada_scale(parts.ffn_norm(x + parts.ffn(x)))


# fmt: off
def _of_a_stack(side: Side, last_norm: str) -> Iterator[KnownFault]:
    def wired(name: str, remedy: str, *wirings: w.Wiring) -> KnownFault:
        return KnownFault(f"{side}-{name}", remedy, f"{side}.block.*", tuple(map(w.rewired, wirings)))

    norms = f"{side}.block.* {last_norm}"
    if side is Side.ENCODER:
        yield KnownFault("enc-norm-rms", "The 2507 encoder has LayerNorm: subtract the mean.", norms, (w.RMS_NORM,))
        yield KnownFault("enc-norm-unbiased", "Divide the variance's sum by n, not n - 1.", norms, (w.UNBIASED,))
    yield KnownFault(f"{side}-norm-layer", "This is an RMS norm: do not subtract the mean.", norms, (w.LAYER_NORM,))
    yield KnownFault(f"{side}-norm-plus-one", "Multiply by a norm's weight, not by 1 + weight.", norms, (w.PLUS_ONE,))
    yield wired("norm-after", "Norm each sub-layer's input, and leave the residual as it is.",
                lambda b, x: _normed_after(True, b, x), lambda b, x: _normed_after(False, b, x))
    yield wired("attention-residual-missing", "Add the attention's output to its input.",
                lambda b, x: b.second_half(b.attended(x)))
    yield wired("ffn-residual-missing", "Add the FFN's output to its input.",
                lambda b, x: b.fed(b.first_half(x)))
    yield wired("attention-missing", "Run the attention, and load its v and output weights.",
                lambda b, x: b.second_half(x))
    yield wired("ffn-missing", "Run the FFN, and load each of its weights.",
                lambda b, x: b.first_half(x))
    yield wired("attention-repeated", "Run each block's attention once.",
                lambda b, x: b.second_half(b.first_half(b.first_half(x))))
    yield wired("ffn-repeated", "Run each block's FFN once.",
                lambda b, x: b.second_half(b.second_half(b.first_half(x))))
    yield wired("block-repeated", "Run each block once.",
                lambda b, x: b.second_half(b.first_half(b.second_half(b.first_half(x)))))
# fmt: on


CHOICES = [*_activations(), *_of_a_stack(Side.ENCODER, ENCODED), *_of_a_stack(Side.DECODER, HIDDEN)]
CHOICE_FORMS = [form for fault in CHOICES for form in fault.forms]
SKIPPED = {side: KnownFault(f"{side}-block-skipped", "Run every block.", f"{side}.block.*") for side in Side}
_NOTHING_DONE = p.around(lambda _, run, x: x)


def skipping(block: Stage) -> Form:
    """Its value is the block's number."""
    return Form(SKIPPED[block.side], _NOTHING_DONE, block.block, frozenset([block.gate]))
