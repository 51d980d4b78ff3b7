"""Runs transcribe.cpp once, in a process of its own, since it reads its dump folder only at start-up."""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import transcribe_cpp as engine

_DUMPED_STEPS = 8


def _time_of(path: Path) -> float:
    while not path.exists():
        time.sleep(0.005)
    return time.monotonic()


def _cancel_after(tokens: int, session: Any, folder: Path) -> None:
    """The engine has no token cap. Its two logit dumps show its pace, and it is given twice the time it needs."""
    first = _time_of(folder / "dec.logits_raw.json")
    step = (_time_of(folder / f"dec.logits_raw.gen{_DUMPED_STEPS}.json") - first) / _DUMPED_STEPS
    time.sleep(2 * step * max(0, tokens - _DUMPED_STEPS) + 0.1)
    session.cancel()


def _streamed(session: Any, samples: Any, feed: int, delay: int) -> str:
    stream = session.stream(family=engine.VoxtralRealtimeStreamOptions(num_delay_tokens=delay))
    for start in range(0, len(samples), feed):
        stream.feed(samples[start : start + feed])
    stream.finalize()
    return stream.text().full


def _offline(session: Any, samples: Any, orders: dict[str, Any], folder: Path) -> str:
    if orders["tokens"]:
        threading.Thread(target=_cancel_after, args=(orders["tokens"], session, folder), daemon=True).start()
    try:
        return session.run(samples, **orders["run"]).text
    except (engine.Aborted, engine.OutputTruncated) as stop:
        (folder / "text.json").write_text(json.dumps({"stop_reason": "budget"}))
        return stop.partial_result.text if stop.partial_result else ""


def main(orders: dict[str, Any]) -> None:
    folder, samples = Path(os.environ["TRANSCRIBE_DUMP_DIR"]), np.fromfile(orders["samples"], np.float32)
    session = engine.Model(orders["gguf"], backend="cpu").session(n_threads=orders["threads"])
    if orders["feed"]:
        text = _streamed(session, samples, orders["feed"], orders["delay"])
    else:
        text = _offline(session, samples, orders, folder)
    (folder / "text.txt").write_bytes(text.encode())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
