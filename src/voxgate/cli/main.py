"""The `voxgate` command. Exit 0: done. 1: a check failed. 2: could not run."""

import io
import logging
import os
import signal
import sys
from typing import NoReturn

import click

from voxgate import __version__
from voxgate.cli import compare, files, parity, transcribe
from voxgate.errors import could_not_run
from voxgate.support.process import require_supported_system, tune
from voxgate.support.terminal import log, one_line, write


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def voxgate() -> None:
    """Convert Voxtral to GGUF, run it, and check any port against Hugging Face.

    A SOURCE is a folder, a hub repo id, a fixture such as sharp-2507, or one of voxtral-mini-3b-2507,
    voxtral-small-24b-2507 and voxtral-mini-4b-realtime-2602.
    """


for command in (
    files.convert,
    compare.compare,
    transcribe.transcribe,
    parity.check,
    parity.reference,
    parity.kit,
    files.verify,
    files.inspect,
    files.fixture,
):
    voxgate.add_command(command)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write(one_line(record.getMessage()) + "\n", sys.stderr)


def _message(error: Exception) -> str:
    if isinstance(error, click.UsageError):
        return error.format_message() + (f" See `{error.ctx.command_path} --help`." if error.ctx else "")
    return could_not_run(error)


def _exit_on_signals() -> None:
    """So that partial files are cleared. A signal that is ignored, as under nohup, stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def main(arguments: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # a legacy code page cannot hold every transcript
    log.handlers[:] = [_Stderr()]
    log.setLevel(logging.INFO)
    log.propagate = False
    tune()
    try:
        require_supported_system()
        _exit_on_signals()
        status = voxgate.main(arguments, "voxgate", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.Abort:
        log.error("Interrupted.")
        status = 130
    except Exception as error:
        if os.environ.get("VOXGATE_DEBUG"):
            raise
        log.error("Error: %s", _message(error))
        status = 2
    sys.exit(status or 0)
