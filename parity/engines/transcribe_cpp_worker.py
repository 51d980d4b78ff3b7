"""Runs transcribe.cpp once, in a process of its own, since it reads its dump folder only at start-up."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import transcribe_cpp as engine


def _cancel_once_dumped(session: Any, last: Path) -> None:
    """The engine has no token cap, and dumps nothing after step 8."""
    while not last.exists():
        time.sleep(0.005)
    session.cancel()


def main(job: dict[str, Any]) -> None:
    samples: Any = np.fromfile(job["samples"], np.float32)
    session = engine.Model(job["gguf"], backend="cpu").session(n_threads=job["threads"])
    if feed := job["feed"]:
        stream = session.stream(family=engine.VoxtralRealtimeStreamOptions(num_delay_tokens=job["delay"]))
        for start in range(0, len(samples), feed):
            stream.feed(samples[start : start + feed])
        stream.finalize()
        return
    if not job["delay"]:
        last = Path(os.environ["TRANSCRIBE_DUMP_DIR"], "dec.logits_raw.gen8.json")
        threading.Thread(target=_cancel_once_dumped, args=(session, last), daemon=True).start()
    with suppress(engine.Aborted, engine.OutputTruncated):
        session.run(samples, **job["run"])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
