"""Plant every fault, judge the dump alone, and print the table that the docs carry: `make sensitivity`."""

import os
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soxr

from tests import helpers
from tests.planted import PLANTS, TOKENS_KEPT, Plant, after, before
from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.engines.engine import Job
from voxgate.engines.transcribe_cpp import TranscribeCpp
from voxgate.parity.catalogue.registry import FAULTS
from voxgate.parity.result import Report, Screened
from voxgate.runtime.layers import Attention, Linear


def _in_blocks_of_int8(x):
    blocks = x.unflatten(-1, (-1, 32))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / steps).round() * steps.half()).flatten(-2)


def round_like_ggml(model):
    by_type = {"F32": lambda x: x, "F16": lambda x: x.half().float(), "Q8_0": _in_blocks_of_int8}
    for module in model.modules():
        if isinstance(module, Linear):
            before(module, by_type.get(module.matrix.type.name, lambda x: x.bfloat16().float()))
        if isinstance(module, Attention):
            for projection in (module.k, module.v):
                after(projection, lambda rows: rows.half().float())


def _audio(plant, folder):
    """The file for the check, and the samples that the port hears."""
    if plant.clip == "48 kHz":
        speech = soxr.resample(load_audio(helpers.SHORT), 16000, 48000)
        speech += 0.02 * np.sin(2 * np.pi * 10000 / 48000 * np.arange(len(speech)))
        return helpers.wav(folder / "48k.wav", speech, 48000), speech[::3].copy()
    path = {"short": helpers.SHORT, "long": helpers.LONG}.get(plant.clip) or helpers.excerpt(16)
    return path, load_audio(path)


@dataclass
class Outcome:
    plant: Plant
    report: Report
    by_engine: bool
    other_ways: tuple[Report, ...] = ()  # from a warm cache, and without shortcuts

    @property
    def depends_on_the_way(self):
        def findings(report):
            return report.verdict, [
                (fault.gate, fault.suspects, fault.value, fault.first_row) for fault in report.faults
            ]

        return any(findings(report) != findings(self.report) for report in self.other_ways)

    @property
    def ids(self):
        return {self.plant.name.split()[0], *self.plant.also} & FAULTS.keys()

    @property
    def located(self):
        return self.report.first_failure == self.plant.gate

    @property
    def suspects(self):
        return [set(fault.suspects) for fault in self.report.faults if fault.suspects]

    @property
    def named(self):
        """Each of the plant's faults has its name."""
        return bool(self.ids) and self.ids <= set().union(*self.suspects) and not self.misnamed

    @property
    def misnamed(self):
        return any(not self.ids & suspects for suspects in self.suspects)

    @property
    def surplus(self):
        """Whether more faults are listed than were planted."""
        return len(self.report.faults) > 1 + len(self.plant.also)

    @property
    def undecidable(self):
        return self.report.passed and any(self.report.screened.get(id) is Screened.CANNOT_TELL for id in self.ids)

    def __str__(self):
        if self.depends_on_the_way:
            return "DEPENDS ON THE WAY"
        if self.report.passed:
            return "undecidable" if self.undecidable else "MISSED"
        if self.misnamed:
            return f"MISNAMED {self.suspects}"
        where = "" if self.located else f" at {self.report.first_failure}"
        return (
            ("named" if self.named else "located") + where + " and others" * self.surplus + " (engine)" * self.by_engine
        )


def run(plant, arithmetic, kind="auto", every_way=False):
    with tempfile.TemporaryDirectory() as scratch:
        folder, gguf, request = Path(scratch), helpers.gguf(plant.model, kind), plant.request
        audio, samples = _audio(plant, folder)
        (dump := folder / "dump").mkdir()
        if plant.edit:
            plant.edit(edited := helpers.EditedGguf(gguf))
            gguf = edited.write(folder / "edited.gguf")
        model = runtime.load(gguf)
        if by_engine := bool(arithmetic == "ggml" and plant.edit and plant.engine_obeys):
            TranscribeCpp().run(Job(model.hp, samples, request, gguf), dump)
        else:
            with pytest.MonkeyPatch.context() as patcher:
                if plant.patch:
                    plant.patch(model, patcher)
                if arithmetic == "ggml":
                    round_like_ggml(model)
                capped = replace(request, max_tokens=None if model.hp.family.streams else TOKENS_KEPT)
                runtime.transcribe(model, samples, capped, dump=dump, draft=None)
        file = None if kind == "auto" else helpers.gguf(plant.model, kind)
        options = {"candidate": dump, "request": request, "arithmetic": arithmetic, "gguf": file}
        check = partial(helpers.checked, helpers.model(plant.model), audio, **options)
        if not every_way:
            return Outcome(plant, check(), by_engine)
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setenv("VOXGATE_CACHE", str(folder / "cache"))
            return Outcome(plant, check(), by_engine, (check(), check(shortcuts=False)))


def main(words):
    judge = partial(run, every_way="--every-way" in words)
    words = [word for word in words if word != "--every-way"]
    print("| Planted fault | First gate | float32 | ggml rounding |\n|---|---|---|---|")
    rows = []
    for plant in (plant for plant in PLANTS if not words or any(word in plant.label for word in words)):
        rows.append((judge(plant, "f32"), judge(plant, "ggml")))
        print(f"| {plant.label} | `{plant.gate}` | {rows[-1][0]} | {rows[-1][1]} |", flush=True)
    exact, rounded = zip(*rows, strict=True)
    nameable = sum(bool(outcome.ids) for outcome in exact)
    for title, outcomes in (("\nfloat32", exact), ("ggml rounding", rounded)):
        caught = sum(not outcome.report.passed for outcome in outcomes)
        located, named, misnamed, surplus, undecidable = (
            sum(getattr(outcome, count) for outcome in outcomes)
            for count in ("located", "named", "misnamed", "surplus", "undecidable")
        )
        print(
            f"{title}: {caught} of {len(rows)} caught, {located} at the right first gate; {named} of {nameable} "
            f"nameable ones named, {misnamed} misnamed, {surplus} with other faults listed, {undecidable} undecidable"
        )
    return (
        all(outcome.located for outcome in exact)
        and sum(outcome.named for outcome in exact) >= 0.95 * nameable
        and sum(not outcome.report.passed for outcome in rounded) >= 0.9 * len(rows)
        and all(outcome.undecidable for outcome in rounded if outcome.report.passed)
        and not any(outcome.misnamed or outcome.depends_on_the_way for outcome in (*exact, *rounded))
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["VOXGATE_CACHE"]:
        sys.exit(not main(sys.argv[1:]))
