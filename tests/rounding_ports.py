"""Edits that make transformers round one place to one format. They share no code with the judge's imitations."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from tests import hf_port
from tests.helpers import SHORT, hf_model, model
from voxgate.audio import load_audio
from voxgate.request import Request

PLACES = ("inputs", "conv", "kv", "results")
FORMATS = ("tf32", "f16", "bf16", "fp8", "int8:tensor", "int8:row", "int8:16")
TOKENS = 6


def _to_tf32(x):
    mantissa, exponent = x.frexp()
    return torch.ldexp((mantissa * 2048).round() / 2048, exponent)


def _to_fp8(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def _to_int8(groups, zero_point):
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    scale = ((high - low) / 255 if zero_point else torch.maximum(high, -low) / 127).clamp(min=1e-12)
    offset = (-128 - low / scale).round() if zero_point else 0 * scale
    return torch.fake_quantize_per_channel_affine(groups, scale, offset.int(), 0, -128, 127)


def rounder(format, zero_point=False):
    if not format.startswith("int8"):
        floats = {"f16": lambda x: x.half().float(), "bf16": lambda x: x.bfloat16().float()}
        return (floats | {"tf32": _to_tf32, "fp8": _to_fp8})[format]

    def to_int8(x):
        size = {"tensor": x.numel(), "row": x.shape[-1]}.get(format[5:]) or int(format[5:])
        return _to_int8(x.reshape(-1, size if x.numel() % size == 0 else x.shape[-1]), zero_point).view(x.shape)

    return to_int8


@contextmanager
def rounding(hf, place, rounded):
    def attend(q, k, v, attention=F.scaled_dot_product_attention, **options):
        return attention(q, rounded(k), rounded(v), **options)

    def convolve(x, kernel, *rest, convolution=F.conv1d):
        return convolution(rounded(x.mT.contiguous()).mT, rounded(kernel.flatten(1)).view(kernel.shape), *rest)

    for name, module in hf.named_modules():
        is_layer = isinstance(module, nn.Linear | nn.Conv1d) or name.endswith(("norm", "act_fn"))
        if place == "inputs" and isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        if place == "results" and (is_layer or module in hf_port.modules_by_gate(hf).values()):
            module.register_forward_hook(lambda _, __, output: rounded(output.contiguous()))
    calls = {"kv": {"scaled_dot_product_attention": attend}, "conv": {"conv1d": convolve}}
    with mock.patch.multiple(F, **calls.get(place, {"relu": F.relu})):
        yield


def request_for(name):
    return Request(max_tokens=TOKENS if name.endswith("2507") else None)


def dump(hf, name, folder):
    cap = {"max_new_tokens": TOKENS} if name.endswith("2507") else {}
    return hf_port.save(hf_port.generated_gates(hf, model(name), load_audio(SHORT), **cap), folder)


def rounded_dump(name, folder, place, format, zero_point=False, edit=None):
    hf = hf_model(model(name))
    if edit:
        edit(hf)
    with rounding(hf, place, rounder(format, zero_point)):
        return dump(hf, name, folder)
