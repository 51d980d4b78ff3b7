"""The real models' settings and tensor lists, through sparse files of their full size."""

import json
import math

import pytest
import torch

from tests.helpers import DATA
from voxgate import api, runtime
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.plan import Plan
from voxgate.files.gguf_header import value_type
from voxgate.files.layouts.layout import Holder
from voxgate.fixtures.configs import write_configs
from voxgate.fixtures.shapes import SHAPES
from voxgate.model.catalog import catalog
from voxgate.parity.reference.model import Reference
from voxgate.support import hub

MINI, SMALL, REALTIME = "Voxtral-Mini-3B-2507", "Voxtral-Small-24B-2507", "Voxtral-Mini-4B-Realtime-2602"


def facts(name):
    return json.loads((DATA / f"{name}.json").read_text())


def expanded(name):
    for hf, dtype, shape, native, permuted, count in facts(name)["tensors"]:
        for n in range(count):
            hf_name, native_name = (text.replace(".N.", f".{n}.") for text in (hf, native))
            yield hf_name, dtype, tuple(map(int, shape.split("x"))), native_name, bool(permuted)


def hollow_checkpoint(name, folder, native=False):
    folder.mkdir()
    write_configs(SHAPES[f"full-{name[-4:]}"], folder)
    for file, content in facts(name)["files"].items():
        (folder / file).write_text(json.dumps(content))
    header, end = {}, 0
    for hf, dtype, shape, native_name, _ in expanded(name):
        size = math.prod(shape) * (4 if dtype == "F32" else 2)
        if (stored := native_name if native else hf) != "-":
            header[stored] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    with (folder / ("consolidated.safetensors" if native else "model.safetensors")).open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return Checkpoint.open(hub.Source(folder, name, f"mistralai/{name}", hub.PUBLISHED[f"mistralai/{name}"]))


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
def test_the_24b_loads_in_the_runtime_and_in_the_reference(native, tmp_path):
    checkpoint = hollow_checkpoint(SMALL, tmp_path / SMALL, native)
    plan = Plan.make(checkpoint)
    with (tmp_path / "24b.gguf").open("wb") as file:
        file.write(plan.files[Holder.MAIN].header)
        file.truncate(plan.size)
    assert plan.size > 48e9
    last = runtime.load(tmp_path / "24b.gguf").dec.token_emb(torch.tensor([131071]))
    weight = Reference(checkpoint.files, checkpoint.hp).loader.load("layers.39.self_attn.k_proj.weight")
    assert (last.shape, weight.shape) == ((1, 5120), (1024, 5120))


@pytest.mark.parametrize("name", [MINI, SMALL, REALTIME])
def test_the_plan_takes_every_published_tensor(name, tmp_path):
    plan = Plan.make(hollow_checkpoint(name, tmp_path / name))
    entries = {entry.name: entry for entry in catalog(plan.checkpoint.hp)}
    planned = {
        (tensor.name, tensor.dtype, plan.tensors[key].shape, entries[key].native or "-", bool(entries[key].rope_head))
        for key, tensor in plan.checkpoint.tensors.items()
        if tensor.name
    }
    assert planned == set(expanded(name))
    assert plan.file_name == f"{name}-BF16.gguf"


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINI, REALTIME])
def test_keys_and_types_are_those_of_the_engines_own_files(name, tmp_path):
    checkpoint = hollow_checkpoint(name, tmp_path / name)
    plan = Plan.make(checkpoint)
    for key, kind, listed in facts(name)["gguf_keys"]:
        value = plan.files[Holder.MAIN].keys[key]
        assert value_type(value).name == kind.partition("/")[0], key
        if key == "general.size_label":
            assert value == {MINI: "4.7B", REALTIME: "4.4B"}[name]
        elif kind == "FLOAT32":
            assert value == pytest.approx(float(listed)), key
        else:
            assert (f"({len(value)} entries)" if listed.endswith("entries)") else str(value)) == listed, key
    assert list(plan.files[Holder.MAIN].keys)[-3:] == [
        f"tokenizer.ggml.{array}" for array in ("tokens", "token_type", "merges")
    ]
    assert len(plan.tensors) == {MINI: 764, REALTIME: 714}[name]
    plans = [plan, Plan.make(checkpoint, "q4_k_m")] if name == MINI else [plan]
    for tensor, shape, *types in facts(name)["gguf_tensors"]:
        infos = [each.tensors[tensor.replace(".N.", ".7.")] for each in plans]
        assert ["x".join(map(str, infos[0].shape)), *(info.type.name for info in infos)] == [shape, *types], tensor


@pytest.mark.slow
def test_file_sizes_are_those_of_the_engines_own_files(tmp_path):
    checkpoint = hollow_checkpoint(MINI, tmp_path / MINI)
    sizes = {"bf16": 9.37, "q8_0": 5.00, "q6_k": 3.87, "q5_k_m": 3.46, "q4_k_m": 2.98}
    assert {kind: round(Plan.make(checkpoint, kind).size / 1e9, 2) for kind in sizes} == sizes


@pytest.mark.parametrize("name", [MINI, REALTIME])
def test_full_size_stand_ins_have_the_published_settings(name, tmp_path):
    write_configs(SHAPES[f"full-{name[-4:]}"], tmp_path)
    for file, content in facts(name)["files"].items():
        assert json.loads((tmp_path / file).read_text()) == content


def test_offsets_past_4_gib_are_read_from_the_right_place(tmp_path):
    from voxgate.files.gguf_file import GgufFile

    checkpoint = hollow_checkpoint(MINI, tmp_path / MINI)
    with (tmp_path / MINI / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\x80\x3f")
    assert checkpoint.tensors["proj.linear_2.weight"].rows(3071, 3072)[0, -2:].tolist() == [0, 1]
    plan = Plan.make(checkpoint)
    with (tmp_path / "hollow.gguf").open("wb") as file:
        file.write(plan.files[Holder.MAIN].header)
        file.seek(plan.size - 2)
        file.write(b"\x00\x40")
    assert GgufFile(tmp_path / "hollow.gguf").values("dec.output.weight", 131071)[0, -2:].tolist() == [0, 2]
    assert api.inspect(tmp_path / "hollow.gguf")["keys"]["tokenizer.ggml.merges"] == "(269443 entries)"
