"""Real quantisers as ports. Each replaces the linear layers of transformers' own model with its own kernels.

It needs onnx, onnx-ir, onnxruntime and torchao: python -m benchmarks.ports.quantisers
"""

import sys
from itertools import product

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.common import benchmark
from tests import foreign, rounding_ports
from tests.helpers import VERDICT_ONLY, checked, hf_model, model

BLOCK = 32


def _graph(weight):
    rows = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy"]
    node = helper.make_node("MatMul", ["x", "w"], ["y"], name="product")
    graph = helper.make_graph([node], "layer", rows[:1], rows[1:], [numpy_helper.from_array(weight.T.copy(), "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _session(graph):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.contiguous().numpy()})[0])


def dynamic_int8(weight, work):
    onnx.save(_graph(weight), work / "float.onnx")
    quantize_dynamic(work / "float.onnx", work / "int8.onnx", weight_type=QuantType.QInt8, reduce_range=True)
    graph = onnx.load(work / "int8.onnx")
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    return _session(graph), ((stored["w_quantized"].astype(np.float32) - stored["w_zero_point"]) * stored["w_scale"]).T


def n_bits(accuracy_level):
    def quantised(weight, work):
        def session(level):
            quantiser = MatMulNBitsQuantizer(_graph(weight), block_size=BLOCK, is_symmetric=True, accuracy_level=level)
            quantiser.process()
            return _session(quantiser.model.model)

        return session(accuracy_level), session(1)(torch.eye(weight.shape[1])).numpy().T

    return quantised


def torchao_8da4w(weight, work):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    layer = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False))
    layer[0].weight.data = torch.tensor(weight)
    quantize_(layer, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(BLOCK)))
    return layer, layer[0].weight.dequantize().numpy()


PORTS = {
    "onnxruntime-int8": (dynamic_int8, "inputs=int8:tensor"),
    "onnxruntime-4-bits": (n_bits(1), "f32"),
    "onnxruntime-4-bits-int8": (n_bits(4), f"inputs=int8:{BLOCK}"),
    "torchao-8da4w": (torchao_8da4w, "inputs=int8:row"),
}


def port(name, quantise, work):
    """With the weights that it multiplies by."""
    hf = hf_model(model(name))
    weights = {key: tensor.numpy() for key, tensor in hf.state_dict().items()}
    for key, layer in hf.named_modules():
        if isinstance(layer, torch.nn.Linear):
            multiply, weights[f"{key}.weight"] = quantise(layer.weight.detach().numpy(), work)
            layer.forward = lambda x, multiply=multiply, bias=layer.bias: multiply(x) + (0 if bias is None else bias)
    return hf, foreign.safetensors(work / "weights.safetensors", weights)


if __name__ == "__main__":
    are_right = []
    with benchmark(__doc__, *PORTS) as (work, parts, _), torch.no_grad():
        for part, name in product(parts, ("speaking-2507", "speaking-2602", "wide-2602")):
            quantise, arithmetic = PORTS[part]
            hf, weights = port(name, quantise, work)
            options = {"weights": weights, "request": rounding_ports.request_for(name)}
            right = rounding_ports.dump(hf, name, work / f"{part}-{name}")
            declared = checked(name, candidate=right, arithmetic=arithmetic, **options)
            advised = [fault.value for fault in checked(name, candidate=right, screen=False, **options).faults]
            hf.model.language_model.layers[1].mlp.register_forward_hook(lambda _, __, rows: 0.5 * rows)
            wrong = rounding_ports.dump(hf, name, work / f"{part}-{name}-wrong")
            planted = checked(name, candidate=wrong, arithmetic=arithmetic, **options, **VERDICT_ONLY).first_failure
            print(f"{part} on {name}: {declared.verdict} as {arithmetic}; advised {advised}; a fault is at {planted}")
            is_advised = advised == [arithmetic] * (arithmetic != "f32")
            are_right.append(declared.passed and is_advised and planted == "dec.block.1.out")
    sys.exit(not all(are_right))
