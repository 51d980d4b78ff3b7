"""Dump a planted port, check the dump, and score the report."""

import tempfile
import time
from pathlib import Path

from tests import helpers, hf_port
from tests.generated import drawing
from tests.generated.port import Port
from tests.generated.rounding import round_like_ggml
from tests.generated.scoring import Score
from tests.generated.taps import tap
from voxgate.model.gates import MEL, PROJECTED

AUDIO_SIDE = ["enc.*", PROJECTED]


def _on_audio_side(plant):
    return plant.gate.startswith(("enc.", "proj."))


def dump(plant, folder, arithmetic="f32", inner=(), adjacent_pairs=False):
    """`inner` names the places whose inner gates are wanted, as `taps.tap` takes them."""
    port = Port(plant.source)
    # Hooks run in this order, so a tap sees the plant's work, but not how the next layer rounds it.
    plant.edit(port)
    inner_gates = tap(port, inner, adjacent_pairs)
    if arithmetic == "ggml":
        round_like_ggml(port)
    if plant.source.hp.family.streams and not _on_audio_side(plant):
        port.feed_own_tokens()
        inner_gates.clear()  # only the last pass counts
    gates = port.run(until=PROJECTED if _on_audio_side(plant) else None)
    gates[MEL] = gates[MEL].T
    return hf_port.save({gate: rows.contiguous() for gate, rows in (gates | inner_gates).items()}, folder)


def judge(plant, arithmetic="f32", inner=(), adjacent_pairs=False):
    source = plant.source
    model, audio = source.folder, source.audio
    selected = AUDIO_SIDE if _on_audio_side(plant) else []
    with tempfile.TemporaryDirectory() as scratch:
        folder = dump(plant, Path(scratch), arithmetic, inner, adjacent_pairs)
        started = time.perf_counter()
        options = {"request": source.request, "arithmetic": arithmetic, "gate": selected}
        report = helpers.checked(model, audio, candidate=folder, **options)
        seconds = time.perf_counter() - started
    gate = plant.inner_gate if inner and plant.inner_gate else plant.gate
    return Score(plant, report, gate, arithmetic, seconds)


def trial(seed, model, arithmetic="f32"):
    return judge(drawing.plant(seed, model), arithmetic)
