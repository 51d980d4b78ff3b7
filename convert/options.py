"""The options of a conversion."""

from collections.abc import Sequence
from dataclasses import dataclass

from voxgate.support.options import normalise, option

TYPES_HELP = "auto (the source's precision), f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m, q5_1, q5_0, q4_1 or q4_0."
LABELS = ("name", "license", "languages")  # in place of what the source and its model card say
OF_THE_SOURCE = ("lora", "base")


@dataclass(frozen=True)
class Build:
    """How to turn a checkpoint into a file."""

    type: str = option("auto", TYPES_HELP, "TYPE")
    type_for: Sequence[str] = option((), "Override the type of matching tensors: 'enc.*=q8_0'.", "PATTERN=TYPE")
    lora: str | None = option(None, "Merge this LoRA adapter.", "DIR")
    base: str | None = option(None, "An adapter's model, or where to find missing tokenizer files.", "SOURCE")
    layout: str | None = option(
        None,
        "The engine to write for. llama.cpp takes two files.  [default: transcribe.cpp]",
        choices=("transcribe.cpp", "llama.cpp"),
    )
    unpooled: bool = option(False, "2507: write llama.cpp's files so that it does not pool the audio.")
    name: str | None = option(None, "The model's name.  [default: its repo's or its folder's]", "NAME")
    license: str | None = option(None, "Such as apache-2.0.  [default: the model card's]", "ID")
    languages: str | None = option(None, "[default: the model card's, or else Voxtral's own]", "XX,YY")

    def __post_init__(self) -> None:
        normalise(self)
