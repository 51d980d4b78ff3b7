"""transcribe."""

import sys
import time
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from voxgate.cli.command import Command
from voxgate.cli.options import PATH, POSITIVE, options_of, say
from voxgate.errors import VoxgateError, could_not_run
from voxgate.parity.options import Options
from voxgate.request import Request
from voxgate.support.disks import NO_ROOM
from voxgate.support.terminal import log, one_line, printable, write

if TYPE_CHECKING:
    from voxgate.runtime import Transcript


def _show(text: str) -> None:
    if not write(printable(text), sys.stdout):
        sys.exit(0)  # nobody is reading, and a microphone never ends


class _LiveLine:
    """Prints text as it comes, to the same effect as printing it all, stripped, at the end."""

    def __init__(self, label: str) -> None:
        self.label, self._held, self.started = label, "", False

    def add(self, text: str) -> None:
        text = self._held + text if self.started else text.lstrip()
        self._held = text[len(text.rstrip()) :]
        if text.strip():
            _show(("" if self.started else self.label) + text.rstrip())
            self.started = True


@click.command(cls=Command)
@click.argument("gguf", type=PATH)
@click.argument("audio", nargs=-1, required=True)
@options_of(Options, ["mmproj", "inner"])
@options_of(Request)
@click.option("--format", "form", type=click.Choice(["text", "json", "srt", "vtt"]), default="text")
@click.option("--dump", type=PATH, metavar="DIR", help="Write every gate to this folder.")
@click.option("--raw-pcm", is_flag=True, help="The audio has no header: 16-bit little-endian, mono, 16 kHz.")
@click.option("--track", type=POSITIVE, metavar="N", help="The audio track, from 1.  [default: the file's own]")
@click.option("--channel", type=POSITIVE, metavar="N", help="Hear one channel, from 1.  [default: their mix]")
@click.option("--output-dir", type=PATH, metavar="DIR", help="Write one file for each recording there.")
@click.option("--skip-existing", is_flag=True, help="Pass over the recordings that have one already.")
def transcribe(
    gguf: Path,
    audio: tuple[str, ...],
    form: str,
    dump: Path | None,
    output_dir: Path | None,
    skip_existing: bool,
    **given: Any,
) -> int:
    """Run a GGUF file on audio or video files, on folders of them, or on stdin for -."""
    from voxgate import runtime
    from voxgate.audio import open_audio
    from voxgate.audio.folders import find_recordings
    from voxgate.cli.transcripts import render, save, to_write

    if skip_existing and not output_dir:
        raise click.UsageError("--skip-existing needs --output-dir.")
    if (inner := given.pop("inner")) and not dump:
        raise click.UsageError("--inner adds gates to a dump, so it needs --dump.")
    found = find_recordings(audio, pipes=True)
    readable = [recording for recording in found if not recording.problem]
    outputs = to_write(readable, output_dir, form, skip_existing) if output_dir else {}
    spelling = {Path(name): name for name in audio}  # a file keeps the one that it was given in
    files = [spelling.get(one.path, str(one.path)) for one in (outputs.values() if output_dir else readable)]
    if len(files) > 1 and (dump or (form in ("srt", "vtt") and not output_dir)):
        raise click.UsageError("--dump takes one recording at a time, and so do srt and vtt without --output-dir.")
    reading = {name: given.pop(name) for name in ("raw_pcm", "track", "channel")}
    mmproj, request = given.pop("mmproj"), Request(**given)
    model = runtime.load(gguf, request.device, mmproj)
    request.validate(model.hp)
    if form in ("srt", "vtt") and not model.hp.family.streams:
        raise VoxgateError("A 2507 model has no timestamps. Use --format text or json, or a Realtime model.")
    for recording in found:
        if recording.problem:
            log.error("Error: %s: %s", recording.path, recording.problem)
    started, status, heard = time.monotonic(), 0 if len(readable) == len(found) else 2, []
    lines = [_LiveLine(f"{one_line(file)}: " if len(files) > 1 and form == "text" else "") for file in files]

    def singly(file: str, line: _LiveLine) -> "Transcript | VoxgateError":
        on_text = line.add if request.stream and form == "text" and not output_dir else None
        try:
            with open_audio(file, **reading) as opened:
                return runtime.transcribe(model, opened, request, on_text=on_text, dump=dump, dump_inner=inner)
        except Exception as error:
            if len(files) == 1:
                raise
            return error if isinstance(error, VoxgateError) else VoxgateError(f"{file}: {could_not_run(error)}")

    batched = len(files) > 1 and not request.stream
    results = runtime.transcribe_many(model, files, request, **reading) if batched else map(singly, files, lines)
    for file, line, output, result in zip_longest(files, lines, outputs, results):
        if isinstance(result, VoxgateError):
            _show("\n" * line.started)
            log.error("Error: %s", result)
            status = 2
            continue
        if output:
            try:
                save(render(result, file, form), output, Path(file))
                say(output)
            except (VoxgateError, OSError) as error:
                if getattr(error, "errno", None) in NO_ROOM:
                    raise  # the next transcripts would be lost too
                log.error("Error: %s", could_not_run(error))
                status = 2
        else:
            _show("\n" if line.started else line.label + render(result, file, form) + "\n")
        for warning in result.warnings:
            log.warning("%s: %s", file, warning)
        heard.append((result.seconds, len(result.tokens)))
    if heard:
        _log_speed(heard, time.monotonic() - started)
    return status


def _log_speed(heard: list[tuple[float, int]], elapsed: float) -> None:
    seconds, tokens = map(sum, zip(*heard, strict=True))
    log.info(
        "%.1f s of audio and %d tokens in %.1f s, %.2f times real time", seconds, tokens, elapsed, seconds / elapsed
    )
