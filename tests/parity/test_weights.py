"""`--weights`: a port is judged on its own rounding of the weights, once that is shown to be one."""

import pytest
import torch

from tests import foreign, hf_port, rounding_ports
from tests.helpers import VERDICT_ONLY, assert_passes, checked, hf_model, model
from voxgate.parity.reference.weights import short_name

NAME = "speaking-2602"
EMBEDDING, HEAD = "language_model.model.embed_tokens.weight", "language_model.lm_head.weight"
UP = "language_model.model.layers.1.mlp.up_proj.weight"


def port_with(tensors, folder):
    hf, by_name = hf_model(model(NAME)), {short_name(key): values for key, values in tensors.items()}
    hf.lm_head.weight = torch.nn.Parameter(hf.lm_head.weight.clone())
    for key, weight in hf.named_parameters():
        weight.data = torch.tensor(by_name[short_name(key)])
    return rounding_ports.dump(hf, NAME, folder)


@pytest.fixture(scope="module")
def tensors():
    """In 4 bits, but for the lookup."""
    exact = foreign.hf_tensors(NAME)
    return foreign.quantised(exact | {HEAD: exact[EMBEDDING]}) | {EMBEDDING: exact[EMBEDDING]}


@pytest.fixture(scope="module")
def dump(tensors, tmp_path_factory):
    return port_with(tensors, tmp_path_factory.mktemp("dump"))


def test_a_quantised_port_passes_only_with_its_weights(tensors, dump, tmp_path):
    assert not checked(NAME, candidate=dump, **VERDICT_ONLY).passed
    foreign.safetensors(tmp_path / "w.safetensors", foreign.shuffled(foreign.transposed(foreign.fused(tensors))))
    report = checked(NAME, candidate=dump, weights=tmp_path)
    assert_passes(report)
    assert 0.05 < report.conversion_error < 0.15


def test_a_wrong_tensor_is_the_files_fault_and_is_not_adopted(tensors, tmp_path):
    wrong = tensors | {UP: 1.2 * tensors[UP]}
    weights = foreign.safetensors(tmp_path / "w.safetensors", wrong)
    report = checked(NAME, candidate=port_with(wrong, tmp_path / "dump"), weights=weights, **VERDICT_ONLY)
    assert [(fault.gate, fault.blame, fault.weight) for fault in report.faults] == [
        ("dec.block.1.out", "file", "dec.blocks.1.ffn.up.weight")
    ]
    assert "off by" in report.faults[0].message


def test_a_missing_tensor_fails_though_every_gate_holds(tensors, dump, tmp_path):
    weights = foreign.safetensors(
        tmp_path / "w.safetensors", {k: v for k, v in tensors.items() if "conv1.bias" not in k}
    )
    report = checked(NAME, candidate=dump, weights=weights, **VERDICT_ONLY)
    assert [(fault.blame, fault.weight) for fault in report.faults] == [("file", "enc.conv.0.bias")]


def test_options_that_conflict_with_it(cli, tmp_path):
    cli("check", model(NAME), "--weights", tmp_path).refused("--run or --candidate")
    cli("check", model(NAME), "--weights", tmp_path, "--run", "port {gguf} {audio} {dump}").refused("cannot go with")


def test_a_lookup_that_is_dequantised_in_bf16_passes_as_bf16(tmp_path):
    exact, ids = foreign.hf_tensors(NAME), range(1000, 1099)
    values, levels, scales, biases = foreign.on_levels(exact[EMBEDDING], group=64)
    levels, scales, biases = (torch.tensor(part).bfloat16() for part in (levels, scales, biases))
    stored = (levels.float() * scales.float() + biases.float()).view(values.shape).numpy()
    weights = foreign.safetensors(tmp_path / "w.safetensors", exact | {EMBEDDING: stored})
    prompt = [1] + [32] * 38
    rows = (levels * scales + biases).view(values.shape)[[*prompt, *ids[39:]]].float()
    dump = hf_port.save({"dec.token_emb": rows, "tokens": list(ids[39:])}, tmp_path / "dump")
    report = checked(NAME, candidate=dump, weights=weights, arithmetic="bf16", gate=["dec.token_emb"], **VERDICT_ONLY)
    (gate,) = (gate for gate in report.gates if gate.name == "dec.token_emb")
    assert gate.status == "pass" and gate.share_of_limits < 0.5


def test_a_wrong_tied_head_is_searched_like_any_other_weight(tmp_path):
    hf = hf_model(model(NAME))
    hf.lm_head.register_forward_hook(lambda _, __, logits: logits / 0.7)
    (fault,) = checked(NAME, candidate=rounding_ports.dump(hf, NAME, tmp_path), screen=False).faults
    assert (fault.gate, fault.cause, fault.weight) == ("dec.logits_raw", "weight-scaled", "dec.token_embd.weight")
