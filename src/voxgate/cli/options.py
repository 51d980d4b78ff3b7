"""Options that several commands share, and their output."""

import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from voxgate.support.terminal import one_line, write

T = TypeVar("T")
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path, readable=False)
POSITIVE = click.IntRange(min=1)


def _together(*options: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


source_options = _together(
    click.option("--lora", metavar="DIR", help="Merge this LoRA adapter."),
    click.option(
        "--base", metavar="SOURCE", help="An adapter's model, or where to find missing tokenizer and frontend files."
    ),
)
TYPES_HELP = "auto (the source's precision), f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m, q5_1, q5_0, q4_1 or q4_0."
build_options = _together(
    click.option(
        "--type-for", multiple=True, metavar="PATTERN=TYPE", help="Override the type of matching tensors: 'enc.*=q8_0'."
    ),
    click.option(
        "--layout",
        type=click.Choice(["transcribe.cpp", "llama.cpp"]),
        help="The engine to write for. llama.cpp takes two files.  [default: transcribe.cpp]",
    ),
    click.option("--unpooled", is_flag=True, help="2507: write llama.cpp's files so that it does not pool the audio."),
    source_options,
)
label_options = _together(
    click.option("--name", metavar="NAME", help="The model's name.  [default: its repo's or its folder's]"),
    click.option("--license", metavar="ID", help="Such as apache-2.0.  [default: the model card's]"),
    click.option("--languages", metavar="XX,YY", help="[default: the model card's, or else Voxtral's own]"),
)
mmproj_option = click.option(
    "--mmproj", type=PATH, metavar="FILE", help="Of a llama.cpp text model.  [default: the one beside it that fits]"
)
engine_options = _together(
    click.option(
        "--engine",
        type=click.Choice(["runtime", "transcribe-cpp", "llama.cpp"]),
        default="runtime",
        help="The port to run.",
    ),
    click.option(
        "--llama-lib",
        type=PATH,
        metavar="DIR",
        help="Your build of llama.cpp.  [default: that of llama-mtmd-cli on PATH, or llama-cpp-python's]",
    ),
    click.option("--flash-attn/--no-flash-attn", default=True, help="For llama.cpp, whose own default is to use it."),
)
inner_option = click.option(
    "--inner", multiple=True, metavar="PATTERN", help="Add these inner gates, such as enc.block.3. Repeatable."
)
request_options = _together(
    click.option("--language", metavar="XX", help="2507: the spoken language. By default no hint is given."),
    click.option("--translate", is_flag=True, help="2507: translate the speech."),
    click.option("--target-language", metavar="XX", help="2507: translate to this language, not English."),
    click.option("--prompt", metavar="TEXT", help="2507: an instruction about the audio."),
    click.option("--stream", is_flag=True, help="Realtime: feed the audio in small pieces."),
    click.option(
        "--stream-chunk-ms", type=POSITIVE, default=80, metavar="N", help="The size of those pieces.  [default: 80]"
    ),
    click.option("--delay-ms", type=int, metavar="N", help="Realtime: 80 to 1200 in steps of 80, or 2400."),
    click.option("--max-tokens", type=POSITIVE, metavar="N", help="Stop after this many tokens."),
    click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu"),
)


def take(kind: type[T], given: dict[str, Any]) -> T:
    """Build a dataclass from the options that bear its fields' names, and remove those."""
    return kind(**{field.name: given.pop(field.name) for field in fields(kind) if field.name in given})  # type: ignore[arg-type]


def say(line: object) -> None:
    write(one_line(line) + "\n", sys.stdout)
