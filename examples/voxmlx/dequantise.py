"""Copies a checkpoint with the weights that voxmlx has in 4 bits. Usage: MODEL COPY"""

import shutil
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import voxmlx
from voxmlx.convert import _quantize_model
from voxmlx.weights import _remap_name

source, copy = map(Path, sys.argv[1:])
model, _, _ = voxmlx.load_model(source)
_quantize_model(model, bits=4)
modules = {f"{path}.weight": module for path, module in model.named_modules()}

weights = mx.load(str(source / "consolidated.safetensors"))
for name in weights:
    module = modules.get(_remap_name(name))
    if isinstance(module, nn.QuantizedLinear):
        scales = module.scales.astype(mx.float32)
        biases = module.biases.astype(mx.float32)
        weights[name] = mx.dequantize(module.weight, scales, biases, module.group_size, module.bits)
    elif isinstance(module, nn.QuantizedEmbedding):
        every_id = mx.arange(module.num_embeddings)
        weights[name] = module(every_id)  # MLX dequantises a lookup in bf16

# Keep one layout of the weights: Mistral's, which voxmlx reads.
other_layout = shutil.ignore_patterns("*.safetensors*", "config.json")
shutil.copytree(source, copy, ignore=other_layout)
mx.save_safetensors(str(copy / "consolidated.safetensors"), weights)
