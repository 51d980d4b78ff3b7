"""How an engine runs in a process of its own, so that its memory and its crashes are not the judge's.

The parent writes one line of JSON for each job. The worker answers with lines of JSON: any progress, and then the job's
error, which is empty if it succeeded. Whatever else the worker prints is kept only to explain a failure.
"""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from voxgate.errors import VoxgateError, could_not_run
from voxgate.support.children import Child
from voxgate.support.terminal import log

Orders = dict[str, Any]


class WorkerFailed(VoxgateError):
    def __init__(self, message: str, printed: list[str], crashed: bool) -> None:
        super().__init__(message)
        self.printed, self.crashed = printed, crashed

    @property
    def in_full(self) -> str:
        """With what it printed first, which is usually the cause, and last."""
        lines = dict.fromkeys([str(self), *self.printed[:2], *self.printed[-1:]])
        return " ".join(line.strip().rstrip(".") + "." for line in lines)


class Worker(Child):
    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        command, pipes = [sys.executable, "-P", "-m", module], dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        super().__init__(command, env={**os.environ, **(environment or {})}, text=True, **pipes)

    def _error(self, orders: Orders) -> str | None:
        """None if the worker died."""
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(orders), file=self.process.stdin, flush=True)
        for reply in map(json.loads, self.process.stdout):
            if "error" in reply:
                return reply["error"]
            log.info("%s", reply["progress"])
        return None

    def run(self, orders: Orders) -> None:
        """After a failure, the worker is gone."""
        try:
            error = self._error(orders)
        except BaseException:  # it may be amid the job
            self.stop()
            raise
        if error == "":
            return
        status = self.finish()
        if status < 0:
            crash = f"It was killed by signal {-status} ({signal.strsignal(-status)})."
            crash += " The system may have run out of memory." * (status == -signal.SIGKILL)
        else:
            crash = f"It stopped with exit status {status}."
        raise WorkerFailed(error or crash, self.output(), crashed=not error)

    def finish(self) -> int:
        """Let it end by itself, and return its exit status."""
        try:
            self.process.communicate()
        finally:
            self.stop()
        return self.process.returncode


def run_once(module: str, orders: Orders, environment: Mapping[str, str]) -> None:
    worker = Worker(module, environment)
    worker.run(orders)
    worker.finish()


def serve(run: Callable[[Orders], None]) -> None:
    """The worker's side."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a native library may print anything

    class Progress(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print(json.dumps({"progress": record.getMessage()}), file=replies, flush=True)

    log.addHandler(Progress())
    log.setLevel(logging.INFO)
    gc.freeze()
    for orders in map(json.loads, sys.stdin):
        try:
            run(orders)
            error = ""
        except Exception as failure:
            error = could_not_run(failure)
        gc.collect()  # to unmap its weights before the reference reads its own
        print(json.dumps({"error": error}), file=replies, flush=True)
