"""`voxgate reference`: the reference's gates as a dump folder, for a porter's own tools."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile

from voxgate import api
from voxgate.audio import load_audio
from voxgate.engines.engine import DECODED_TOKENS
from voxgate.errors import VoxgateError
from voxgate.files.dumps import REFERENCE, Dump, DumpWriter
from voxgate.model import gates
from voxgate.model.hparams import SAMPLE_RATE
from voxgate.parity.measure.search import greedy
from voxgate.parity.probes import MAX_SECONDS
from voxgate.parity.reference import ALL_LOGITS, SAMPLES, Reference
from voxgate.parity.replay import Trace
from voxgate.request import Request
from voxgate.support.devices import prepare_device
from voxgate.support.outputs import Output, claim, replacing


def _is_earlier_copy(wav: Path) -> bool:
    earlier = Dump(wav.parent)
    with suppress(VoxgateError, OSError):
        return earlier.writers() == {REFERENCE} and np.array_equal(load_audio(wav, MAX_SECONDS), earlier.read(SAMPLES))
    return False


def export_reference(
    source: str | Path,
    audio: str | Path,
    folder: Path,
    request: Request | None = None,
    build: api.Build | None = None,
    inner: Collection[str] = (),
) -> None:
    """Write every gate of the reference's own greedy run, and the samples that it heard."""
    request = request or Request()
    samples, checkpoint = load_audio(audio, MAX_SECONDS), api.open_checkpoint(source, build)
    request.validate(hp := checkpoint.hp)
    graph = gates.Graph(hp, inner=gates.inner_gates(hp, inner))
    prepare_device(request.device)
    wav = folder / "samples.wav"
    claim([Output(wav, "a copy of the samples", _is_earlier_copy)], [Path(audio)])
    wav.unlink(missing_ok=True)  # before the gate that shows it to be ours
    with DumpWriter(folder, REFERENCE) as writer:
        case = Reference(checkpoint.files, hp, request.device).case(samples, request)
        trace = Trace(replace(case, inner=[gate for gate in graph if gate.part]))
        count = case.rules.expected_tokens(case.prompt, case.audio_tokens) or request.max_tokens or DECODED_TOKENS
        tokens = greedy(case, trace[gates.PROJECTED], count)
        steps = [step for step in gates.DEFAULT_STEPS if step < len(tokens)]
        trace.decode(tokens, steps)
        for gate in graph:
            if gate.is_activation:
                prompt_only = gate.axis is gates.Axis.POSITION and not case.rules.token_for_each_audio_row
                writer.append(gate.name, trace[gate.name][: len(case.prompt) if prompt_only else None].cpu().numpy())
        for step, logits in zip(steps, trace[ALL_LOGITS].cpu().numpy(), strict=True):
            for streamed in {False, request.stream}:
                writer.append(gates.logits_gate(step, streamed), logits)
        writer.append(gates.PROMPT, np.array(case.prompt))
        writer.append(gates.TOKENS, np.array(tokens))
        writer.append(SAMPLES, samples)
        writer.write_text(case.reference.prompter.text(tokens).strip())
    with replacing(wav) as partial:
        soundfile.write(partial, samples, SAMPLE_RATE, "FLOAT", format="WAV")
