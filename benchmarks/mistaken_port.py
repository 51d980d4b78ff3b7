"""Dump the runtime with one mistake: python -m benchmarks.mistaken_port GGUF AUDIO DUMP MISTAKE"""

import sys
from pathlib import Path

from voxgate import runtime
from voxgate.audio import load_audio
from voxgate.request import Request


def number(model):
    for block in model.enc.block:
        block.norm_attn.eps = block.norm_ffn.eps = 3e-3


def weight(model):
    model.dec.block[12].attn.v.register_forward_hook(lambda *call: call[-1] * 0.8)


def uncovered(model):
    model.enc.block[20].ffn.activation.register_forward_hook(lambda *call: call[-1].clamp(max=1.5))


if __name__ == "__main__":
    gguf, audio, dump, mistake = sys.argv[1:]
    model = runtime.load(gguf)
    if mistake != "none":
        {"number": number, "weight": weight, "uncovered": uncovered}[mistake](model)
    runtime.transcribe(model, load_audio(audio), Request(max_tokens=9), dump=Path(dump))
