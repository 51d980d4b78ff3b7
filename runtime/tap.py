"""Write a run's gates to a dump folder, through forward hooks."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from voxgate.files.dumps import RUNTIME, DumpWriter
from voxgate.model import gates
from voxgate.model.gates import Part
from voxgate.runtime.layers import SwiGlu
from voxgate.runtime.model import Model, Step
from voxgate.runtime.text.transcript import Transcript

_INPUTS = (Part.MIXED, Part.FFN_IN, Part.FFN_HIDDEN)  # of their modules; the other gates are outputs


class Tap:
    """A decoder pass's rows are held until it is known how many of its drafts were right."""

    def __init__(self, model: Model, writer: DumpWriter, stream: bool, steps: Collection[int]) -> None:
        self.model, self.writer, self.stream, self.steps = model, writer, stream, steps
        self._generated = 0
        self._held: dict[str, np.ndarray] = {}
        self._step: Step | None = None
        self._first_position = 0

    def on_call(self, gate: gates.Gate, module: object, inputs: tuple[Tensor], output: Tensor) -> None:
        rows = inputs[0] if gate.part in _INPUTS else output
        if gate.part in (Part.Q_ROT, Part.K_ROT):
            rows = rows.transpose(0, 1).flatten(1)
        if gate.side is gates.Side.ENCODER:
            self.writer.append(gate.name, rows.cpu().numpy())
        else:
            self._held[gate.name] = rows.cpu().numpy()

    def on_pass(self, module: object, inputs: tuple[Sequence[Step]]) -> None:
        self._write_held()
        (self._step,) = inputs[0]
        self._first_position = self._step.past.position

    def _write_held(self) -> None:
        if not self._step:
            return
        held, self._held = self._held, {}
        kept, known = self._step.past.position - self._first_position, len(self._step.ids)
        logits = held.pop(gates.LOGITS, np.empty(0))[: kept - known + 1]
        if self.model.hp.family.streams or not self._generated:  # of 2507, only the prompt
            for name, rows in held.items():
                self.writer.append(name, rows[: kept if self.model.hp.family.streams else known])
        for row in logits:
            for streamed in {False, self.stream} if self._generated in self.steps else ():
                self.writer.append(gates.logits_gate(self._generated, streamed), row)
            self._generated += 1

    def record(self, transcript: Transcript) -> None:
        self._write_held()
        self.writer.append(gates.PROMPT, np.array(transcript.prompt))
        self.writer.append(gates.TOKENS, np.array(transcript.tokens), stop_reason=transcript.stop_reason)
        self.writer.write_text(transcript.text)


def _in_this_thread(hook: Callable[..., None]) -> Callable[..., None]:
    """Other threads may run the same model."""
    thread = threading.get_ident()
    return lambda *arguments: hook(*arguments) if threading.get_ident() == thread else None


def _module(model: Model, gate: gates.Gate) -> nn.Module:
    if gate.part in (Part.CONV_0, Part.CONV_1):
        return model.enc.embedder.activations[int(gate.part is Part.CONV_1)]
    module = model.get_submodule((gate.host or gate.name).removesuffix(".out").removesuffix(".in"))
    if not gate.part:
        return module
    last_layer = "ffn.down" if isinstance(module.ffn, SwiGlu) else "ffn.second"
    others = {Part.ATTN_IN: "norm_attn", Part.MIXED: "attn.out", Part.FFN_IN: "ffn", Part.FFN_OUT: "ffn"}
    return module.get_submodule((others | {Part.FFN_HIDDEN: last_layer}).get(gate.part, gate.part))


@contextmanager
def tapped(model: Model, folder: Path, stream: bool, steps: Collection[int], names: Collection[str]) -> Iterator[Tap]:
    """`names` are the activations to write."""
    with DumpWriter(folder, RUNTIME) as writer, ExitStack() as hooks:
        tap = Tap(model, writer, stream, steps)
        hooks.enter_context(model.dec.register_forward_pre_hook(_in_this_thread(tap.on_pass)))
        for gate in gates.Graph(model.hp, inner=names):
            if gate.name == gates.LOGITS or (gate.is_activation and gate.name in names):
                hook = _in_this_thread(partial(tap.on_call, gate))
                hooks.enter_context(_module(model, gate).register_forward_hook(hook))
        yield tap
