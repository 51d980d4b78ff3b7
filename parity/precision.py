"""Notes on an arithmetic that does not suit the port. Neither changes a verdict."""

from collections.abc import Collection, Iterator, Sequence
from statistics import median

from voxgate.model.arithmetic import BY_WEIGHTS, F32, FLOAT32, Arithmetic, Place
from voxgate.model.gates import Side
from voxgate.parity import policy
from voxgate.parity.result import GateResult

_MUCH_FINER = 10  # times the port's error is that of its declared rounding
_NAMES = {Side.ENCODER: "encoder", Side.DECODER: "decoder"}


def _share_of_the_noise(gate: GateResult) -> float:
    """A gate that is within the float32 floor may have had no rounding imitated."""
    assert gate.error and gate.limit
    return 0 if gate.error.rel_l2 < policy.TENSOR_FLOOR else policy.MARGIN * gate.error.rel_l2 / gate.limit


def finer_than_declared(arithmetic: Arithmetic, gates: Sequence[GateResult]) -> Iterator[str]:
    for side, name in _NAMES.items():
        blocks = [gate for gate in gates if gate.name.startswith(f"{side}.block.") and gate.error and gate.limit]
        rounds_blocks = arithmetic[side].having(Place.CONV, F32) != FLOAT32
        if rounds_blocks and blocks and median(map(_share_of_the_noise, blocks)) < 1 / _MUCH_FINER:
            yield (
                f"The {name} is much finer than {arithmetic}, so its limits are wider than they need be. "
                f"Declare {side}=f32 for it. If that is too narrow, the report gives the setting that fits."
            )


def ggml_on_float_weights(arithmetic: Arithmetic, matrix_types: Collection[str]) -> Iterator[str]:
    if BY_WEIGHTS in (arithmetic.enc.inputs, arithmetic.dec.inputs) and set(matrix_types) == {"F32"}:
        yield (
            "ggml rounds a layer's input by the type of its weights. These are F32, so it imitates almost nothing. "
            "If the port reads other types, give its file with --gguf or --weights. Or add, say, inputs=int8:32."
        )
