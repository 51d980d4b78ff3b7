"""A wrong tap on a right port is the dump's fault, and a wrong port is never blamed on its tap."""

import numpy as np
import pytest

from tests import hf_port, rounding_ports
from tests.helpers import SHORT, checked, hf_model, model
from voxgate.audio import load_audio
from voxgate.model.gates import logits_gate

NAME = "speaking-2507"
REQUEST = rounding_ports.request_for(NAME)


def gates_of(hf):
    return hf_port.generated_gates(hf, model(NAME), load_audio(SHORT), max_new_tokens=REQUEST.max_tokens)


def blames(gates, folder, **options):
    report = checked(NAME, candidate=hf_port.save(gates, folder), request=REQUEST, screen=False, **options)
    assert not report.passed
    return [(fault.gate, fault.cause, fault.blame) for fault in report.faults], report.faults[0].message


@pytest.fixture(scope="module")
def right():
    return gates_of(hf_model(model(NAME)))


@pytest.mark.parametrize(("dtype", "arithmetic"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_half_of_what_a_block_returns(dtype, arithmetic, tmp_path):
    hf, branches = hf_model(model(NAME), dtype), {0: [], 1: []}
    for n, block in enumerate(hf.model.language_model.layers):
        block.mlp.register_forward_hook(lambda _, __, rows, n=n: branches[n].append(rows[0].float()))
    gates = gates_of(hf) | {f"dec.block.{n}.out": np.concatenate(rows) for n, rows in branches.items()}
    found, message = blames(gates, tmp_path, arithmetic=arithmetic)
    assert found == [("dec.block.0.out", "tap-wrong-tensor", "dump")]
    assert "the FFN's output without the residual" in message


@pytest.mark.parametrize(
    ("gate", "taken", "said"),
    [
        ("dec.out_before_head", "dec.block.1.out", "the input of its stage"),
        ("enc.block.1.out", "enc.out", "probably holds enc.out"),
    ],
)
def test_the_other_side_of_a_norm(gate, taken, said, right, tmp_path):
    found, message = blames(right | {gate: right[taken]}, tmp_path)
    assert found == [(gate, "tap-wrong-tensor", "dump")]
    assert said in message


def test_logits_that_are_one_step_late(right, tmp_path):
    late = {logits_gate(step + 1): right[logits_gate(step)] for step in range(REQUEST.max_tokens - 1)}
    found, _ = blames(right | late | {logits_gate(0): right[logits_gate(3)]}, tmp_path)
    assert found == [("dec.logits_raw", "tap-wrong-step", "dump")]


def test_a_port_that_chooses_from_the_wrong_row_is_to_blame(tmp_path):
    hf = hf_model(model(NAME))
    hf.model.language_model.register_forward_hook(
        lambda _, __, output: setattr(output, "last_hidden_state", output.last_hidden_state.roll(1, 1))
    )
    found, _ = blames(gates_of(hf), tmp_path)
    assert {blame for *_, blame in found} == {"port"}


def test_a_real_fault_is_found_beside_a_wrong_tap(tmp_path):
    hf = hf_model(model(NAME))
    hf.model.audio_tower.layers[1].fc2.weight.data.zero_()
    gates = gates_of(hf)
    found, _ = blames(gates | {"dec.block.0.out": gates["dec.audio_injected"]}, tmp_path)
    assert [(gate, blame) for gate, _, blame in found] == [("enc.block.1.out", "port"), ("dec.block.0.out", "dump")]


def test_faults_in_neighbouring_blocks_are_the_ports(tmp_path):
    hf = hf_model(model(NAME))
    for block in hf.model.language_model.layers:
        block.mlp.down_proj.weight.data *= 1.001
    found, _ = blames(gates_of(hf), tmp_path)
    assert {blame for *_, blame in found} == {"port"}


def test_an_unreadable_gate_before_a_right_one_is_the_dumps(right, tmp_path):
    found, _ = blames(right | {"enc.block.0.out": right["enc.block.0.out"].T}, tmp_path)
    assert found == [("enc.block.0.out", None, "dump")]
