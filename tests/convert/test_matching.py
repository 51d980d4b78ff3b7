"""`verify --source` on weights in layouts that voxgate does not know."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from tests import foreign
from tests.foreign import hf_tensors, on_levels
from tests.helpers import FAMILIES, editing_tensors, model
from voxgate import api
from voxgate.convert.matching.roundings import is_a_rounding
from voxgate.errors import VoxgateError

BLOCK = "language_model.model.layers"
RANDOM = np.random.default_rng(0)
SOURCE = RANDOM.standard_normal((256, 512)).astype(ml_dtypes.bfloat16).astype(np.float32)


def findings(name, path):
    return [finding.message for finding in api.verify(path, model(name)).findings]


def with_value(values, place, value):
    values = values.copy()
    values[place] = value
    return values


# fmt: off
RIGHT = {
    "as they are": lambda t: t,
    "in f16": lambda t: {key: values.astype(np.float16) for key, values in t.items()},
    "fused, paired and transposed": lambda t: foreign.transposed(foreign.fused(foreign.in_pairs(t, 24))),
    "with the names shuffled too": lambda t: foreign.shuffled(foreign.transposed(foreign.fused(foreign.quantised(t)))),
    "with fused biases": lambda t: foreign.with_fused_biases(t, 0),
    "with a spare vector": lambda t: t | {f"spare.{size}": np.zeros(size, np.float32) for size in (96, 400)},
    "with numbers for names": lambda t: foreign.shuffled(t, [f"t{n}" for n in range(len(t))]),
    **{f"by MLX in {bits} bits": lambda t, bits=bits: foreign.as_mlx(t, bits) for bits in (2, 3, 4, 5, 6, 8)},
}
WRONG = {
    "k and v swapped in a block": (lambda t: foreign.swapped(t, f"{BLOCK}.1.self_attn.k", f"{BLOCK}.1.self_attn.v"),
                                   "dec.blocks.1.attn.k"),
    "two blocks' q swapped": (lambda t: foreign.swapped(t, f"{BLOCK}.0.self_attn.q", f"{BLOCK}.2.self_attn.q"),
                              "dec.blocks.0.attn.q"),
    "two whole blocks swapped": (lambda t: foreign.swapped(t, f"{BLOCK}.0.", f"{BLOCK}.1."), "dec.blocks.0."),
    "gate and up swapped everywhere": (lambda t: foreign.swapped(t, "gate_proj", "up_proj"), "ffn.gate"),
    "up and down swapped everywhere": (lambda t: foreign.swapped(t, "up_proj.weight", "down_proj.weight"), "ffn.up"),
    "the convolutions' biases swapped": (lambda t: foreign.swapped(t, "conv1.bias", "conv2.bias"), "enc.conv.0.bias"),
    "the projector's layers swapped": (lambda t: foreign.swapped(t, "linear_1", "linear_2"), "proj.linear_1"),
    "a weight and a bias swapped": (
        lambda t: foreign.swapped(t, "self_attn.v_proj.bias", "self_attn_layer_norm.weight"), "blocks.0.attn.v.bias"),
    "a bias for k in a fused one": (lambda t: foreign.with_fused_biases(t, 5), "values that the checkpoint lacks"),
    "a missing norm": (lambda t: {k: v for k, v in t.items() if f"{BLOCK}.2.input" not in k},
                       "dec.blocks.2.norm_attn.weight is missing"),
    "another model's matrix": (lambda t: t | {(key := f"{BLOCK}.1.mlp.up_proj.weight"): t[key][::-1]},
                               "no tensor holds dec.blocks.1.ffn.up"),
    "one square matrix transposed": (lambda t: t | {(key := "audio_tower.layers.1.self_attn.v_proj.weight"): t[key].T},
                                     "enc.blocks.1.attn.v"),
    "one k in the other RoPE order": (
        lambda t: t | {(key := f"{BLOCK}.0.self_attn.k_proj.weight"): foreign.in_pairs(t, 24)[key]}, "RoPE order"),
    "a NaN": (lambda t: t | {(key := f"{BLOCK}.0.mlp.up_proj.weight"): with_value(t[key], (-1, -1), np.nan)},
              "differs from the checkpoint's dec.blocks.0.ffn.up"),
    "a head that is not the embedding": (
        lambda t: t | {"language_model.lm_head.weight": t["language_model.model.embed_tokens.weight"][::-1]},
        "dec.output.weight"),
}
NO_ROUNDINGS = {
    "a gain": SOURCE * 1.002,
    "a shift": SOURCE + 0.002,
    "noise": SOURCE + 1e-4 * RANDOM.standard_normal(SOURCE.shape),
    "clipped outliers": SOURCE.clip(-4, 4),
    "8 bits with a gain": on_levels(SOURCE, 8)[0] * 1.005,
    "4 bits with a gain": on_levels(SOURCE)[0] * 1.04,
    "4 bits of a fine-tune": on_levels(SOURCE + 0.02 * RANDOM.standard_normal(SOURCE.shape))[0],
    "4 bits with a row lost": with_value(on_levels(SOURCE)[0], 77, 0),
    "4 bits with a column lost": with_value(on_levels(SOURCE)[0], (slice(None), 77), 0),
    "4 bits with one wild weight": with_value(on_levels(SOURCE)[0], (77, 77), 9),
}
# fmt: on


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("layout", RIGHT)
def test_right_weights_are_matched(name, layout, tmp_path):
    assert findings(name, foreign.safetensors(tmp_path / "w.safetensors", RIGHT[layout](hf_tensors(name)))) == []


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("fault", WRONG)
def test_wrong_weights_are_named(name, fault, tmp_path):
    change, said = WRONG[fault]
    path = foreign.safetensors(tmp_path / "w.safetensors", change(foreign.quantised(hf_tensors(name))))
    assert any(said in message for message in findings(name, path)), findings(name, path)


@pytest.mark.parametrize(
    "how", [{"bits": 2}, {"bits": 8, "group": SOURCE.size}, {"group": 256, "axis": 0}, {"group": 16}]
)
@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16])
def test_any_grid_is_a_rounding(how, stored):
    assert is_a_rounding(on_levels(SOURCE, **how)[0].astype(stored).astype(np.float32), SOURCE)


@pytest.mark.parametrize("change", NO_ROUNDINGS)
def test_other_changes_are_none(change):
    assert not is_a_rounding(NO_ROUNDINGS[change].astype(np.float32), SOURCE)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_the_command_proves_a_gguf_in_any_layout(kind, cli, tmp_path):
    tensors = foreign.in_pairs(hf_tensors("2602"), 24) | {"rope_table": np.ones(7, np.float32)}
    path = foreign.gguf(tmp_path / "other.gguf", tensors, kind)
    done = cli("verify", path, "--source", model("2602"))
    assert done.status == 0
    assert "keys and its vocabulary were not checked" in done.out and "left alone: rope_table" in done.out
    assert cli("verify", path, "--source", model("2507")).status == 1
    cli("verify", path).refused("verify --source")
    cli("check", model("2602"), "--gguf", path).refused("--weights")


def test_a_truncated_file_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(VoxgateError, match="no safetensors or GGUF file"):
        findings("2602", tmp_path)
    path = foreign.safetensors(tmp_path / "w.safetensors", hf_tensors("2602"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(VoxgateError, match="truncated"):
        findings("2602", tmp_path)


def test_a_type_that_cannot_be_read_is_refused_and_not_called_missing(tmp_path):
    tensors = hf_tensors("2602") | {f"{BLOCK}.0.mlp.up_proj.weight": np.ones((144, 192), np.int8)}
    with pytest.raises(VoxgateError, match="cannot dequantise"):
        findings("2602", foreign.safetensors(tmp_path / "w.safetensors", tensors))


@pytest.mark.parametrize("name", FAMILIES)
def test_both_copies_in_a_checkpoints_folder_are_proved(name, tmp_path):
    folder = shutil.copytree(model(name), tmp_path / "copy")
    assert findings(name, folder) == []
    with editing_tensors(folder / "consolidated.safetensors") as tensors:
        tensors["norm.weight"][3] += 1
    assert len(findings(name, folder)) == 1
