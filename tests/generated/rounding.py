"""Make a port round as ggml does."""

from torch import nn

from tests.generated.block import Mixer


def _input_to_bf16(_, inputs):
    return inputs[0].bfloat16().float()


def _input_to_f16(_, inputs):
    return inputs[0].half().float()


def _keys_and_values_to_f16(_, operands):
    queries, keys, values, mask = operands
    return queries, keys.half().float(), values.half().float(), mask


def round_like_ggml(port):
    # ggml rounds a layer's input to the type of its weights, so not at all in a float32 model.
    rounds_inputs = not port.source.float32
    for module in port.hf.modules():
        if isinstance(module, Mixer):
            module.register_forward_pre_hook(_keys_and_values_to_f16)
        elif rounds_inputs and isinstance(module, nn.Linear):
            module.register_forward_pre_hook(_input_to_bf16)
        elif rounds_inputs and isinstance(module, nn.Conv1d):
            module.register_forward_pre_hook(_input_to_f16)
