"""A checkpoint's weights as other ports store them: under other names, fused, transposed and quantised."""

import re

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.helpers import model
from voxgate.files import ggml
from voxgate.files.gguf_file import TensorInfo, aligned
from voxgate.files.gguf_header import pack_header


def hf_tensors(name):
    files = model(name).glob("model*.safetensors")
    return {key: values.astype(np.float32) for path in files for key, values in load_file(path).items()}


def is_matrix(key, values):
    return values.ndim == 2 and "embed_positions" not in key


def on_levels(values, bits=4, group=32, axis=1):
    """Between each group's least and greatest weight."""
    groups = np.moveaxis(values, axis, -1).reshape(-1, group)
    least, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / (2**bits - 1)
    levels = ((groups - least) / step).round()
    return (
        np.moveaxis((levels * step + least).reshape(np.moveaxis(values, axis, -1).shape), -1, axis),
        levels,
        step,
        least,
    )


def quantised(tensors, **how):
    return {key: on_levels(values, **how)[0] if is_matrix(key, values) else values for key, values in tensors.items()}


def as_mlx(tensors, bits):
    found = {}
    for key, values in tensors.items():
        if not is_matrix(key, values) or values.shape[1] % 32:
            found[key] = values.transpose(0, 2, 1) if values.ndim == 3 else values
            continue
        _, levels, scales, biases = on_levels(values, bits)
        in_bits = levels.astype(np.uint8).reshape(len(values), -1, 1) >> np.arange(bits, dtype=np.uint8) & 1
        found[key] = np.packbits(in_bits.reshape(len(values), -1), 1, "little").view(np.uint32)
        found[key.replace("weight", "scales")] = scales.reshape(len(values), -1)
        found[key.replace("weight", "biases")] = biases.reshape(len(values), -1)
    return found


def in_pairs(tensors, head):
    """The decoder's q and k in the order for RoPE on adjacent pairs."""
    paired = (key for key in tensors if re.search(r"language_model.*[qk]_proj", key))
    return tensors | {
        key: tensors[key].reshape(-1, 2, head // 2, tensors[key].shape[1]).swapaxes(1, 2).reshape(tensors[key].shape)
        for key in paired
    }


def fused(tensors):
    tensors = dict(tensors)
    for parts in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        for key in [key for key in tensors if key.endswith(f"{parts[0]}.weight")]:
            joined = np.concatenate([tensors.pop(key.replace(parts[0], part)) for part in parts])
            tensors[key.replace(parts[0], "joined")] = joined
    return tensors


def with_fused_biases(tensors, for_k):
    tensors = dict(tensors)
    for key in [key for key in tensors if key.endswith("q_proj.bias")]:
        q, v = tensors.pop(key), tensors.pop(key.replace("q_proj", "v_proj"))
        tensors[key.replace("q_proj", "joined")] = np.concatenate([q, np.full_like(v, for_k), v])
    return tensors


def transposed(tensors):
    return {key: values.T for key, values in tensors.items()}


def shuffled(tensors, names=None):
    names = np.random.default_rng(0).permutation(names or list(tensors))
    return dict(zip(map(str, names), tensors.values(), strict=False))


def swapped(tensors, one, other):
    twins = {key: key.replace(one, other) for key in tensors if one in key}
    twins |= {twin: key for key, twin in twins.items()}
    assert twins
    return {key: tensors[twins.get(key, key)] for key in tensors}


def safetensors(path, tensors):
    save_file({key: np.ascontiguousarray(values) for key, values in tensors.items()}, path)
    return path


def gguf(path, tensors, matrices="F16"):
    """With short names and no keys."""
    infos, data = {}, bytearray()
    for key, values in tensors.items():
        kind = ggml.TYPES[
            matrices if is_matrix(key, values) and values.shape[1] % 32 == 0 else "F16" if values.ndim == 3 else "F32"
        ]
        infos[key.replace("language_model", "lm")] = TensorInfo(kind, values.shape, len(data))
        packed = ggml.encode(values, kind)
        data += packed.tobytes().ljust(aligned(packed.size), b"\0")
    path.write_bytes(pack_header({"general.architecture": "voxtral_other"}, infos) + data)
    return path
