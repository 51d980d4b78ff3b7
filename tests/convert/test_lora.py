"""Adapters written by peft."""

from copy import deepcopy

import numpy as np
import peft
import pytest
import torch

from tests.helpers import assert_passes, checked, editing_json, editing_tensors, hf_model, model, tensor_bytes
from voxgate import api
from voxgate.convert.checkpoint import lora
from voxgate.files.gguf_file import GgufFile

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ADAPTERS = {
    "plain": ("2507", {"target_modules": [*ATTENTION, "lm_head"]}),
    "rsLoRA, own ranks": ("2602", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"k_proj": 3}}),
    "DoRA": ("2602", {"use_dora": True}),
    "tied embedding": ("2602", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole projector": ("2507", {"modules_to_save": ["multi_modal_projector"]}),
}


def adapter(name, folder, **changes):
    family, options = ADAPTERS[name]
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ATTENTION} | deepcopy(options) | changes)
    tuned = peft.get_peft_model(hf_model(model(family)), config)
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.02 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return family, tuned


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_merge_equals_pefts_and_passes_the_unmerged_reference(name, tmp_path):
    family, tuned = adapter(name, tmp_path / "adapter")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    ours = GgufFile(api.convert(tmp_path / "adapter", tmp_path, api.Build("f32")))
    theirs = GgufFile(api.convert(tmp_path / "merged", tmp_path, api.Build(base=str(model(family)))))
    base = GgufFile(api.convert(model(family), tmp_path, api.Build("f32")))
    for tensor in theirs.tensors:
        np.testing.assert_allclose(ours.values(tensor), theirs.values(tensor), atol=2e-7, err_msg=tensor)
    assert not np.allclose(
        ours.values("enc.blocks.0.attn.q.weight"), base.values("enc.blocks.0.attn.q.weight"), atol=1e-3
    )
    assert (ours.keys["general.name"], ours.keys["voxgate.base_source"]) == ("adapter", "small")
    for kind in ("auto", "q4_0"):
        assert_passes(checked(tmp_path / "adapter", build=api.Build(kind), screen=False))


def test_names_from_transformers_4_and_a_native_base_give_the_same_tensors(tmp_path):
    from tests.helpers import copy_model

    adapter("DoRA", folder := tmp_path / "adapter")
    wanted = tensor_bytes(api.convert(folder, tmp_path / "new.gguf"))
    with editing_tensors(folder / "adapter_model.safetensors") as tensors:
        for name in list(tensors):
            old = name.replace(".model.model.", ".model.").replace("language_model.", "language_model.model.")
            tensors[old] = tensors.pop(name)
    native = copy_model("2602", tmp_path / "native", native=True)
    assert tensor_bytes(api.convert(native, tmp_path / "old.gguf", api.Build(lora=str(folder)))) == wanted


@pytest.mark.slow
def test_the_reference_catches_a_converter_that_merges_wrongly(tmp_path, monkeypatch):
    adapter("plain", tmp_path / "adapter")
    right = lora._setting_for
    monkeypatch.setattr(lora, "_setting_for", lambda *args: right(*args) * (1.1 if args[2] == "lora_alpha" else 1))
    monkeypatch.setenv("VOXGATE_CACHE", str(tmp_path / "cache"))
    report = checked(tmp_path / "adapter", build=api.Build("q8_0"))
    assert (report.findings, report.first_failure) == ((), "enc.block.0.out")


def test_a_file_without_the_adapter_fails_even_at_four_bits(tmp_path):
    family, _ = adapter("plain", tmp_path / "adapter")
    with editing_json(tmp_path / "adapter" / "adapter_config.json") as config:
        config["lora_alpha"] = 1  # a change far below one step of the grid
    unmerged = api.convert(model(family), tmp_path, api.Build("q4_0"))
    findings = api.verify(unmerged, tmp_path / "adapter").findings
    assert findings[0].message == "tensor enc.blocks.0.attn.q.weight differs from the checkpoint"


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_adapter_that_parts_the_head_from_the_embedding_is_refused(cli, tmp_path):
    _, tuned = adapter("tied embedding", tmp_path / "adapter", ensure_weight_tying=False)
    assert not torch.equal(tuned.get_input_embeddings().weight, tuned.get_output_embeddings().weight)
    for command in ("convert", "check"):
        cli(command, tmp_path / "adapter").refused("head differs from the token embedding", "ensure_weight_tying")


def test_an_adapter_is_applied_whole_or_refused(cli, tmp_path):
    adapter("plain", folder := tmp_path / "adapter")
    cli("convert", folder, "--base", model("wide-2507")).refused("adapter_model.safetensors", "[4096, 192]")
    cli("convert", folder, "--base", model("2602")).refused("adapter")
    cli("convert", model("2507"), "--lora", model("2602")).refused("adapter_config.json")
    for key, value in {"init_lora_weights": "pissa", "peft_type": "IA3", "base_model_name_or_path": "gone"}.items():
        with editing_json(folder / "adapter_config.json") as config:
            config[key], kept = value, config[key]
        cli("convert", folder).refused("--base" if value == "gone" else key)
        with editing_json(folder / "adapter_config.json") as config:
            config[key] = kept
    with editing_tensors(folder / "adapter_model.safetensors") as tensors:
        del tensors[next(name for name in tensors if "lora_B" in name)]
    cli("convert", folder).refused("lora_B")
    with editing_tensors(folder / "adapter_model.safetensors") as tensors:
        tensors["base_model.model.model.language_model.embed_tokens.lora_embedding_A"] = np.ones((4, 4096), np.float32)
    cli("convert", folder).refused("cannot apply", "lora_embedding_A")
