"""Runs voxgate's runtime for a check. It holds no model between jobs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxgate.engines.worker import serve
from voxgate.request import Request
from voxgate.runtime import load
from voxgate.runtime.decoding import alone
from voxgate.runtime.tap import tapped
from voxgate.runtime.transcribe import drafts_for, run_audio_side, transcribing
from voxgate.support.process import tune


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


def _run_given(given: Any) -> None:
    run(Orders(**given | {"request": Request(**given["request"])}))


if __name__ == "__main__":
    tune()
    serve(_run_given)
