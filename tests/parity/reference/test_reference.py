"""The reference, taken apart into stages, is still the HF model."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.helpers import (
    FAMILIES,
    LONG,
    checked,
    copy_model,
    editing_json,
    editing_tensors,
    hf_inputs,
    hf_model,
    model,
    relative,
)
from voxgate import api
from voxgate.audio import load_audio
from voxgate.files.dumps import Dump
from voxgate.parity.export import export_reference
from voxgate.parity.reference import masks
from voxgate.parity.reference.config import load_config
from voxgate.parity.reference.weights import pairs_to_halves
from voxgate.request import Request


@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_equals_one_plain_hf_run(family, tmp_path):
    export_reference(model(family), LONG, tmp_path, Request(max_tokens=12))
    dump, hf, inputs = Dump(tmp_path), hf_model(model(family)), hf_inputs(model(family), load_audio(LONG))
    capped = {"max_new_tokens": 12} if family == "2507" else {"eos_token_id": None}
    ids, prompt = hf.generate(**inputs, **capped), inputs["input_ids"].shape[1]
    assert ids[0].tolist() == [*dump.read("prompt.ids"), *dump.read("tokens")]
    seen, parts = {}, hf.model
    modules = {"enc.block.1.out": parts.audio_tower.layers[1], "proj.out": parts.multi_modal_projector}
    modules |= {"dec.block.2.out": parts.language_model.layers[2], "dec.out_before_head": parts.language_model.norm}
    for gate, module in modules.items():
        module.register_forward_hook(lambda _, __, out, gate=gate: seen.update({gate: out.flatten(0, -2).clone()}))
    with torch.no_grad():
        logits = hf(**inputs | {"input_ids": ids}, use_cache=False).logits[0]
    for gate, rows in seen.items():
        assert relative(dump.read(gate), rows[: prompt if family == "2507" and gate.startswith("dec") else None]) < 1e-6
    assert relative(dump.read("dec.logits_raw.gen8"), logits[prompt + 7]) < 2e-6
    assert np.array_equal(dump.read("samples"), load_audio(LONG))
    assert np.array_equal(load_audio(tmp_path / "samples.wav"), load_audio(LONG))


def test_hf_rope_on_reordered_rows_equals_adjacent_pair_rope_on_raw_rows():
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    torch.manual_seed(0)
    x, raw, angles = torch.randn(9, 20), torch.randn(2, 3 * 8, 20), torch.arange(9.0)[:, None] * torch.rand(4)

    def heads(weight):
        return (x @ weight.T).view(9, 3, 8).transpose(0, 1)

    turn = torch.polar(torch.ones_like(angles), angles)
    q, k = (torch.view_as_real(torch.view_as_complex(heads(w).reshape(3, 9, 4, 2)) * turn).flatten(2) for w in raw)
    cos, sin = (table.repeat(1, 2)[None] for table in (angles.cos(), angles.sin()))
    hf_q, hf_k = apply_rotary_pos_emb(*(heads(pairs_to_halves(w, 8))[None] for w in raw), cos, sin)
    torch.testing.assert_close((hf_q @ hf_k.mT)[0], q @ k.mT, atol=1e-4, rtol=1e-5)


def test_the_reference_catches_a_converter_that_forgets_to_reorder(tmp_path, monkeypatch):
    source = copy_model("2507", tmp_path / "native", native=True)
    monkeypatch.setattr("voxgate.convert.checkpoint.naming._halves_from_pairs", lambda tensor, head: tensor)
    monkeypatch.setenv("VOXGATE_CACHE", str(tmp_path / "cache"))
    assert checked(source).first_failure == "dec.block.0.out"


def test_the_cache_follows_content(tmp_path):
    source = copy_model("2602", tmp_path / "own")
    with editing_tensors(source / "model.safetensors") as tensors:
        tensors["audio_tower.norm.weight"] *= 2  # so that no other test has filled the cache

    def reused(**options):
        report = checked(source, screen=False, **options)
        assert report.passed
        return report.clips[0].reference_reused

    assert [reused(), reused(), reused(request=Request(delay_ms=160))] == [False, True, False]
    with editing_tensors(source / "model.safetensors") as tensors:
        tensors["language_model.model.norm.weight"] *= 2
    assert [reused(), reused(), reused(build=api.Build("q8_0"))] == [False, True, False]


def test_no_code_that_a_checkpoint_names_is_run(tmp_path):
    source, ran = copy_model("2507", tmp_path / "own"), tmp_path / "ran"
    (source / "custom.py").write_text(f"open({json.dumps(str(ran))}, 'w')")
    with editing_json(source / "config.json") as config:
        for part in (config, config["text_config"], config["audio_config"]):
            part["auto_map"] = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
            part["_attn_implementation"] = part["attn_implementation"] = "not a local kernel"
    assert checked(source, screen=False).passed and not ran.exists()
    config, _ = load_config(api.open_checkpoint(source).files)
    for part in (config, config.text_config, config.audio_config):
        assert part._attn_implementation == masks.IMPLEMENTATION and not hasattr(part, "auto_map")

    # The bait is live: a loader that trusts the checkpoint does run it.
    script = f"import transformers as t; t.AutoConfig.from_pretrained({str(source)!r}, trust_remote_code=True)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"HF_HOME": str(tmp_path)}, capture_output=True)
    assert ran.exists()
