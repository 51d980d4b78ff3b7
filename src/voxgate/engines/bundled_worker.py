"""Runs voxgate's runtime for a check: a line of JSON in for each job, and lines of JSON out."""

import gc
import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxgate.errors import could_not_run
from voxgate.request import Request
from voxgate.runtime import load
from voxgate.runtime.decoding import alone
from voxgate.runtime.tap import tapped
from voxgate.runtime.transcribe import drafts_for, run_audio_side, transcribing
from voxgate.support.process import tune
from voxgate.support.terminal import log


@dataclass(frozen=True)
class Orders:
    gguf: str
    mmproj: str | None
    samples: str
    folder: str
    request: Request
    steps: list[int]
    gates: list[str]  # to dump
    decodes: bool = True
    encoder_blocks: int | None = None  # to run, if not all
    decoder_blocks: int | None = None


def _reply(**fields: str) -> None:
    print(json.dumps(fields), flush=True)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _reply(progress=record.getMessage())


def run(orders: Orders) -> None:
    request, samples = orders.request, np.fromfile(orders.samples, np.float32)
    model = load(orders.gguf, request.device, orders.mmproj)
    with tapped(model, Path(orders.folder), request.stream, orders.steps, set(orders.gates)) as tap:
        model.enc.block = model.enc.block[: orders.encoder_blocks]
        model.dec.block = model.dec.block[: orders.decoder_blocks]
        if orders.decodes:
            tap.record(alone(model, transcribing(model, samples, request, drafts_for(model))))
        else:
            run_audio_side(model, samples, request)


def main() -> None:
    log.addHandler(_Progress())
    log.setLevel(logging.INFO)
    tune()
    gc.freeze()
    for given in map(json.loads, sys.stdin):
        try:
            run(Orders(**given | {"request": Request(**given["request"])}))
            error = ""
        except Exception as failure:
            error = could_not_run(failure)
        gc.collect()  # unmap its weights before the reference reads its own
        _reply(error=error)


if __name__ == "__main__":
    main()
