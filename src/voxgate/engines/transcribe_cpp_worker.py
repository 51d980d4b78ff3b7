"""Runs transcribe.cpp once, in a process of its own, since it reads its dump folder only at start-up."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import transcribe_cpp as engine

from voxgate.engines.worker import serve
from voxgate.errors import VoxgateError


def _streamed(session: Any, samples: Any, feed: int, delay: int) -> str:
    stream = session.stream(family=engine.VoxtralRealtimeStreamOptions(num_delay_tokens=delay))
    for start in range(0, len(samples), feed):
        stream.feed(samples[start : start + feed])
    stream.finalize()
    return stream.text().full


def _offline(session: Any, samples: Any, orders: dict[str, Any], folder: Path) -> str:
    """The engine has no token cap, and gives no text if it is cancelled. So it runs to an EOS or to its budget."""
    try:
        return session.run(samples, **orders["run"]).text
    except engine.OutputTruncated as stop:
        (folder / "text.json").write_text(json.dumps({"stop_reason": "budget"}))
        return stop.partial_result.text if stop.partial_result else ""


def _run(orders: dict[str, Any]) -> None:
    folder, samples = Path(orders["folder"]), np.fromfile(orders["samples"], np.float32)
    session = engine.Model(orders["gguf"], backend="cpu").session(n_threads=orders["threads"], n_ctx=orders["context"])
    if orders["feed"]:
        text = _streamed(session, samples, orders["feed"], orders["delay"])
    else:
        text = _offline(session, samples, orders, folder)
    (folder / "text.txt").write_bytes(text.encode())


def run(orders: dict[str, Any]) -> None:
    try:
        _run(orders)
    except engine.TranscribeError as error:
        raise VoxgateError(str(error)) from None


if __name__ == "__main__":
    serve(run)
