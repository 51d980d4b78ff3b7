"""What a conversion writes, from every layout, and how it reaches the disk."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gguf as gguf_package
import numpy as np
import pytest
import torch
import transformers

from tests.helpers import (
    FAMILIES,
    assert_passes,
    checked,
    copy_model,
    editing_json,
    editing_tensors,
    gguf,
    hf_model,
    model,
    tensor_bytes,
)
from voxgate import api
from voxgate.convert.presets import PRESETS
from voxgate.files.gguf_file import GgufFile, Strings

both = pytest.mark.parametrize("family", FAMILIES)


@both
def test_the_gguf_package_reads_the_same_file(family):
    ours, theirs = GgufFile(gguf(family, "q5_1")), gguf_package.GGUFReader(gguf(family, "q5_1"))
    for key, value in ours.keys.items():
        assert theirs.fields[key].contents() == (list(value) if isinstance(value, Strings | np.ndarray) else value)
    assert [tensor.name for tensor in theirs.tensors] == list(ours.tensors)
    for tensor in theirs.tensors:
        assert np.array_equal(gguf_package.dequantize(tensor.data, tensor.tensor_type), ours.values(tensor.name))


def test_baked_tables_equal_those_of_transformers():
    file, realtime = GgufFile(gguf("2602")), hf_model(model("2602"))
    filters = transformers.WhisperFeatureExtractor(128).mel_filters.T
    np.testing.assert_allclose(file.values("frontend.mel_filterbank"), filters, rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(file.values("frontend.window"), torch.hann_window(400), atol=3e-7)
    np.testing.assert_allclose(
        file.values("dec.time_embed.inv_freq"), realtime.model.time_embedding.inv_freq, rtol=2e-6
    )


def test_merges_list_every_split_by_rank():
    keys = GgufFile(gguf("2507")).keys
    tokens, merges = list(keys["tokenizer.ggml.tokens"]), list(keys["tokenizer.ggml.merges"])
    assert (tokens[24], tokens[1000], tokens[1032], tokens[1278]) == ("[AUDIO]", "Ā", "Ġ", "Ġthe")
    assert [merge for merge in merges if merge.replace(" ", "") == "Ġthe"] == ["Ġ the", "Ġt he", "Ġth e"]
    assert keys["tokenizer.ggml.token_type"][[999, 1000]].tolist() == [3, 1]


def resaved(family, folder, dtype="bfloat16", **options):
    hf_model(model(family), dtype).save_pretrained(folder, **options)
    transformers.AutoProcessor.from_pretrained(model(family)).save_pretrained(folder)
    return folder


def doubled_model_prefix(family, folder):
    for shard in copy_model(family, folder).glob("*.safetensors"):
        with editing_tensors(shard) as tensors:
            for name in [name for name in tensors if name.startswith("language_model.model.")]:
                tensors[name.replace("language_model.", "language_model.model.", 1)] = tensors.pop(name)
    return folder


def without_index(family, folder):
    (resaved(family, folder, max_shard_size="1MB") / "model.safetensors.index.json").unlink()
    return folder


def saved_on_windows(family, folder):
    for path in copy_model(family, folder).glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    return folder


def native_without_prefix(family, folder):
    with editing_tensors(copy_model(family, folder, native=True) / "consolidated.safetensors") as tensors:
        tensors["tok_embeddings.weight"] = tensors.pop(next(name for name in tensors if "tok_embeddings" in name))
    return folder


def trainers_checkpoint(family, folder):
    """Compiled and data-parallel, with the tokenizer and the frontend's settings one level up."""
    inner = copy_model(family, folder / "checkpoint-15")
    for path in [inner / "tekken.json", *inner.glob("*processor_config.json")]:
        path.rename(folder / path.name)
    for shard in inner.glob("*.safetensors"):
        with editing_tensors(shard) as tensors:
            for name in list(tensors):
                tensors["module._orig_mod." + name.replace(".mlp.", "._orig_mod.mlp.")] = tensors.pop(name)
    return inner


@both
def test_a_trainers_checkpoint(family, tmp_path):
    source = trainers_checkpoint(family, tmp_path / "run")
    assert tensor_bytes(api.convert(source, tmp_path)) == tensor_bytes(gguf(family))
    assert_passes(checked(source, screen=False))


def test_generation_settings_that_are_ignored_get_a_warning(cli, tmp_path):
    source = copy_model("2602", tmp_path / "m")
    assert "generation_config" not in cli("convert", source, "--dry-run").err
    with editing_json(source / "generation_config.json") as settings:
        settings |= {"repetition_penalty": 1.2, "num_beams": 1, "do_sample": True, "suppress_tokens": []}
    assert "sets do_sample, repetition_penalty, which voxgate ignores" in cli("convert", source, "--dry-run").err


LAYOUTS = {
    "resaved": resaved,
    "sharded": lambda family, folder: resaved(family, folder, max_shard_size="1MB"),
    "version 5 names": lambda family, folder: resaved(family, folder, save_original_format=False),
    "doubled prefix": doubled_model_prefix,
    "no index": without_index,
    "saved on Windows": saved_on_windows,
    "native": lambda family, folder: copy_model(family, folder, native=True),
    "native, bare embedding": native_without_prefix,
}


@pytest.mark.slow
@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_published_layouts_file(family, layout, tmp_path):
    source = LAYOUTS[layout](family, tmp_path / "small")
    output = api.convert(source, tmp_path)
    if layout.startswith("native") and family == "2507":  # its params.json states a shorter context
        found, wanted = tensor_bytes(output), tensor_bytes(gguf(family))
        tables = [np.frombuffer(tensors.pop("enc.pos_emb.weight")[1], np.float32) for tensors in (found, wanted)]
        assert found == wanted
        np.testing.assert_allclose(*tables, atol=1e-6)
    else:
        assert output.read_bytes() == gguf(family).read_bytes()
    assert_passes(checked(source, screen=False))


@pytest.mark.parametrize(("dtype", "kind"), [("float16", "F16"), ("float32", "F32")])
def test_a_fine_tune_keeps_its_precision_and_its_own_name(dtype, kind, tmp_path):
    tuned = hf_model(model("2507"), dtype)
    tuned.lm_head.weight.data *= 1.001  # no longer fits bfloat16
    tuned.save_pretrained(tmp_path / "Svensk Röst")
    output = api.convert(tmp_path / "Svensk Röst", tmp_path, api.Build(base=str(model("2507"))))
    file = GgufFile(output)
    assert output.name == f"Svensk Röst-{kind}.gguf"
    assert np.array_equal(file.values("dec.output.weight"), tuned.lm_head.weight.data.float())
    assert (file.keys["general.name"], file.keys["voxgate.source"]) == ("Svensk Röst", "Svensk Röst")
    assert not {"general.author", "general.license", "general.repo_url"} & file.keys.keys()
    assert str(tmp_path).encode() not in output.read_bytes()
    assert_passes(checked(tmp_path / "Svensk Röst", build=api.Build(base=str(model("2507"))), screen=False))


def test_a_tied_2507_model_gets_its_embedding_as_its_head(tmp_path):
    source = copy_model("2507", tmp_path / "tied")
    with editing_tensors(source / "model-00002-of-00002.safetensors") as tensors:
        del tensors["language_model.lm_head.weight"]
    with editing_json(source / "config.json") as config:
        config["tie_word_embeddings"] = True
    tensors = tensor_bytes(api.convert(source, tmp_path))
    assert tensors["dec.output.weight"] == tensors["dec.token_embd.weight"]
    assert_passes(checked(source, screen=False))


def test_both_layouts_side_by_side_use_one_and_say_which(cli):
    result = cli("convert", model("2602"))
    assert (result.status, result.out) == (0, "small-BF16.gguf\n")
    assert "Using the Hugging Face weights" in result.err


@pytest.mark.parametrize("kind", PRESETS)
def test_dry_run_gives_the_exact_size_and_the_bytes_repeat(kind, cli):
    planned = cli("convert", model("wide-2602"), "--type", kind, "--dry-run")
    assert not list(Path().iterdir())
    written = Path(cli("convert", model("wide-2602"), "--type", kind).out.strip())
    assert f"{written}: 71 tensors, {written.stat().st_size} bytes" in planned.out
    assert written.read_bytes() == gguf("wide-2602", kind.lower()).read_bytes()


def test_rows_that_do_not_fit_fall_back_and_overrides_win():
    def types(name, *build):
        return {key: info.type.name for key, info in api.plan(model(name), api.Build(*build)).tensors.items()}

    narrow = types("2507", "q4_k_m")
    assert (narrow["dec.blocks.0.attn.q.weight"], narrow["dec.blocks.0.attn.o.weight"]) == ("Q8_0", "F16")
    wide = types("wide-2507", "q4_k_m", ["enc.*=q8_0", "enc.blocks.1.*=f16"])
    wanted = {
        "enc.blocks.0.ffn.fc1.weight": "Q8_0",
        "enc.blocks.1.ffn.fc1.weight": "F16",
        "enc.blocks.1.ffn.fc1.bias": "F32",
    }
    assert wide.items() >= (wanted | {"dec.output.weight": "Q4_K", "dec.token_embd.weight": "Q6_K"}).items()


def test_an_existing_file_is_replaced_only_by_its_like_or_by_force(cli, tmp_path):
    source = copy_model("2602", tmp_path / "small")
    assert cli("convert", source, "-o", "m.gguf").status == cli("convert", source, "-o", "m.gguf").status == 0
    earlier = Path("m.gguf").read_bytes()
    cli("convert", source, "-o", "m.gguf", "--type", "q8_0").refused("m.gguf exists", "--force")
    with editing_tensors(source / "model.safetensors") as tensors:
        tensors["language_model.model.norm.weight"][0] = 2
    cli("convert", source, "-o", "m.gguf").refused("m.gguf exists", "--force")
    assert Path("m.gguf").read_bytes() == earlier
    assert cli("convert", source, "-o", "m.gguf", "--force").status == 0
    assert Path("m.gguf").read_bytes() != earlier
    Path("notes.txt").write_text("mine")
    cli("convert", source, "-o", "notes.txt", "--force").refused("not a GGUF file")
    cli("convert", source, "-o", source / "model.safetensors", "--force").refused("is an input")
    assert sorted(os.listdir()) == ["m.gguf", "notes.txt", "small"]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file(failure, cli, monkeypatch):
    def fail(_):
        raise failure

    Path("m.gguf").write_text("GGUF, earlier")
    monkeypatch.setattr(os, "fsync", fail)
    result = cli("convert", model("2602"), "-o", "m.gguf", "--force")
    if isinstance(failure, OSError):
        result.refused("m.gguf", "No space left")
    else:
        assert result.status == 130
    assert (os.listdir(), Path("m.gguf").read_text()) == (["m.gguf"], "GGUF, earlier")


def test_free_space_is_checked_first(cli, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cli("convert", model("2602")).refused("free space")
    assert not os.listdir()


@pytest.mark.slow
def test_a_killed_conversion_never_harms_the_final_name(tmp_path):
    output, partial = tmp_path / "m.gguf", tmp_path / ".m.gguf.partial"
    earlier, finished = gguf("2507").read_bytes(), gguf("wide-2507", "q4_k_m").read_bytes()
    command = [
        sys.executable,
        "-m",
        "voxgate",
        "convert",
        model("wide-2507"),
        "--type",
        "q4_k_m",
        "-o",
        output,
        "--force",
    ]
    moments, interrupted = random.Random(0), 0
    for _ in range(6):
        output.write_bytes(earlier)
        partial.unlink(missing_ok=True)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
            while not partial.exists() and child.poll() is None:
                time.sleep(0.001)
            time.sleep(moments.uniform(0, 0.6) ** 2)
            child.kill()
        assert output.read_bytes() in (earlier, finished)
        interrupted += partial.exists()
    assert interrupted
    partial.write_text("left behind")
    subprocess.run(command, check=True, capture_output=True)
    assert (os.listdir(tmp_path), output.read_bytes()) == (["m.gguf"], finished)


def test_converting_and_inspecting_import_no_torch(tmp_path):
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "voxgate", *map(str, arguments)]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in log.splitlines()}

    for arguments in (["convert", model("2507"), "-o", tmp_path / "m.gguf"], ["inspect", tmp_path / "m.gguf"]):
        modules = imported(*arguments)
        assert "voxgate.cli.main" in modules and "voxgate.files.gguf_file" in modules
        assert not {"torch", "transformers"} & modules
