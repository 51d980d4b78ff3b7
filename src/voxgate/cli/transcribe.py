"""transcribe."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from voxgate.cli.options import PATH, request_options, say
from voxgate.errors import VoxgateError
from voxgate.request import Request
from voxgate.support.terminal import log

if TYPE_CHECKING:
    from voxgate.runtime import Transcript


def _live(label: str) -> Callable[[str], None]:
    """Prints text as it comes, to the same effect as printing it all, stripped, at the end."""
    held, started = "", False

    def show(text: str) -> None:
        nonlocal held, started
        text = held + text if started else text.lstrip()
        held = text[len(text.rstrip()) :]
        if text.strip():
            say(("" if started else label) + text.rstrip(), end="")
            started = True

    return show


def _render(transcript: "Transcript", file: str, form: str, label: str) -> str:
    from voxgate.runtime.text.subtitles import subtitles

    if form == "text":
        return label + transcript.text
    if form != "json":
        return subtitles(transcript.words or [], form)
    fields = {"file": file} | {name: getattr(transcript, name) for name in ("text", "tokens", "stop_reason", "seconds")}
    if transcript.words is not None:
        fields["words"] = [asdict(word) | {"text": word.text.strip()} for word in transcript.words]
    return json.dumps(fields)


@click.command()
@click.argument("gguf", type=PATH)
@click.argument("audio", nargs=-1, required=True)
@request_options
@click.option("--format", "form", type=click.Choice(["text", "json", "srt", "vtt"]), default="text")
@click.option("--dump", type=PATH, metavar="DIR", help="Write every gate to this folder.")
@click.option("--raw-pcm", is_flag=True, help="The audio has no header: 16-bit little-endian, mono, 16 kHz.")
def transcribe(gguf: Path, audio: tuple[str, ...], form: str, dump: Path | None, raw_pcm: bool, **given: Any) -> int:
    """Run a GGUF file on audio or video files, or on stdin for -."""
    from voxgate import runtime
    from voxgate.audio import open_audio
    from voxgate.runtime.text.transcript import CUT_SHORT

    if len(audio) > 1 and (dump or form in ("srt", "vtt")):
        raise click.UsageError("--dump, srt and vtt take one recording at a time.")
    request = Request(**given)
    model = runtime.load(gguf, request.device)
    request.validate(model.hp)
    if form in ("srt", "vtt") and not model.hp.family.streams:
        raise VoxgateError("A 2507 model has no timestamps. Use --format text or json, or a Realtime model.")
    live, status = request.stream and form == "text", 0
    for file in audio:
        started, label = time.monotonic(), f"{file}: " if len(audio) > 1 else ""
        try:
            with open_audio(file, raw_pcm) as heard:
                transcript = runtime.transcribe(
                    model, heard, request, on_text=_live(label) if live else None, dump=dump
                )
        except VoxgateError as error:
            log.error("Error: %s", error)
            status = 2
            continue
        say("" if live else _render(transcript, file, form, label))
        if reason := CUT_SHORT.get(transcript.stop_reason):
            log.warning("%s: the text is cut short (%s): %s.", file, transcript.stop_reason, reason)
        elapsed, seconds = time.monotonic() - started, transcript.seconds
        speed = f"{seconds / elapsed:.2f} times real time"
        log.info(
            "%s: %.1f s of audio and %d tokens in %.1f s, %s", file, seconds, len(transcript.tokens), elapsed, speed
        )
    return status
