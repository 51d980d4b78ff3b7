"""Write a run's gates to a dump folder, through forward hooks."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from voxgate.files.dumps import RUNTIME, DumpWriter
from voxgate.model import gates
from voxgate.runtime.model import Model
from voxgate.runtime.text.transcript import Transcript


class Tap:
    def __init__(self, model: Model, writer: DumpWriter, stream: bool, steps: Collection[int]) -> None:
        self.model, self.writer, self.stream, self.steps = model, writer, stream, steps
        self.step = 0
        self._thread = threading.get_ident()  # the hooks also see other threads' runs on this model

    def hooks(self) -> Iterator[tuple[str, Callable[..., None]]]:
        for gate in gates.Graph(self.model.hp):
            if gate.is_activation:
                yield gate.name.removesuffix(".out").removesuffix(".in"), partial(self._activation, gate.name)
        yield gates.LOGITS, self._logits

    def _activation(self, gate: str, module: object, inputs: object, output: Tensor) -> None:
        if threading.get_ident() != self._thread:
            return
        if self.model.hp.family.streams or not self.step:  # of 2507, only the prompt
            self.writer.append(gate, output.cpu().numpy())

    def _logits(self, module: object, inputs: object, output: Tensor) -> None:
        if threading.get_ident() != self._thread:
            return
        if self.step in self.steps:
            for streamed in {False, self.stream}:
                self.writer.append(gates.logits_gate(self.step, streamed), output[0].cpu().numpy())
        self.step += 1

    def record(self, transcript: Transcript) -> None:
        self.writer.append(gates.PROMPT, np.array(transcript.prompt))
        self.writer.append(gates.TOKENS, np.array(transcript.tokens), stop_reason=transcript.stop_reason)
        self.writer.write_text(transcript.text)


@contextmanager
def tapped(model: Model, folder: Path, stream: bool, steps: Collection[int]) -> Iterator[Tap]:
    with DumpWriter(folder, RUNTIME) as writer, ExitStack() as hooks:
        tap = Tap(model, writer, stream, steps)
        for name, hook in tap.hooks():
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        yield tap
