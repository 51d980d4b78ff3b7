"""llama.cpp's pair of files: writing, finding, proving and running them. None of this needs llama.cpp."""

import json
import shutil
import struct
from pathlib import Path

import gguf as gguf_package
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import (
    SHORT,
    EditedGguf,
    assert_passes,
    checked,
    copy_model,
    editing_json,
    editing_tensors,
    gguf,
    llama_pair,
    model,
    tensor_bytes,
)
from voxgate import api
from voxgate.errors import VoxgateError
from voxgate.files.gguf_file import GgufFile
from voxgate.files.layouts.pairing import twin_path
from voxgate.fixtures.probes import clip_text
from voxgate.model.rope_rows import halves_from_pairs, pairs_from_halves

LLAMA = api.Build(layout="llama.cpp")


def copy_pair(text, folder, name="model.gguf", mmproj="mmproj-model.gguf"):
    shutil.copy(twin_path(text), folder / mmproj)
    return Path(shutil.copy(text, folder / name))


@given(st.integers(1, 4), st.integers(1, 5), st.data())
def test_any_rows_can_be_read_in_the_other_rope_order(half, heads, data):
    head, table = 2 * half, np.arange(2 * half * heads * 3).reshape(-1, 3)
    paired = pairs_from_halves(lambda start, stop: table[start:stop], head)
    start = data.draw(st.integers(0, len(table) - 1))
    stop = data.draw(st.integers(start + 1, len(table)))
    origins = [row - row % head + row % head // 2 + row % 2 * half for row in range(start, stop)]
    assert np.array_equal(paired(start, stop), table[origins])
    assert np.array_equal(halves_from_pairs(paired, head)(start, stop), table[start:stop])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "unpooled"), [("llama-2507", "q4_k_m", False), ("2507", "auto", True), ("2602", "q5_0", False)]
)
def test_the_runtime_is_at_the_float32_floor_on_a_pair(name, kind, unpooled):
    report = checked(name, gguf=llama_pair(name, kind, unpooled))
    assert_passes(report)
    assert max(gate.limit or 0 for gate in report.gates) == 2e-5
    assert api.verify(llama_pair(name, kind, unpooled)).digests_checked


def test_the_gguf_package_reads_what_llama_cpp_needs():
    text, mmproj = (gguf_package.GGUFReader(path) for path in (llama_pair("2602"), twin_path(llama_pair("2602"))))
    assert text.fields["general.architecture"].contents() == "mistral3"
    assert text.fields["mistral3.realtime_delay_tokens"].contents() == 6
    assert mmproj.fields["clip.projector_type"].contents() == "voxtral_rt"
    stored = {tensor.name: tensor for tensor in mmproj.tensors}
    assert (stored["a.conv1d.1.weight"].tensor_type.name, stored["a.conv1d.2.bias"].data.shape) == ("F16", (64, 1))
    in_halves = GgufFile(gguf("2602")).values("enc.blocks.1.attn.q.bias")
    assert np.array_equal(stored["a.blk.1.attn_q.bias"].data[:4], in_halves[[0, 24, 1, 25]])


def test_mistrals_own_layout_gives_the_same_pair(tmp_path):
    text = api.convert(copy_model("2602", tmp_path / "native", native=True), tmp_path, LLAMA)
    assert tensor_bytes(text) == tensor_bytes(llama_pair("2602"))
    assert tensor_bytes(twin_path(text)) == tensor_bytes(twin_path(llama_pair("2602")))


def test_convert_prints_both_paths_and_where_llama_cpp_departs(cli):
    result = cli("convert", "llama-2507", "--layout", "llama.cpp", "--type-for", "a.blk.0.*=q8_0")
    assert result.out.split() == ["llama-2507-llama.cpp-BF16.gguf", "mmproj-llama-2507-llama.cpp-BF16.gguf"]
    assert "187 tokens a chunk in place of 375" in result.err
    found = json.loads(cli("inspect", result.out.split()[0], "--json").out)
    types = {tensor["name"]: tensor["type"] for tensor in found["mmproj"]["tensors"]}
    assert (types["a.blk.0.attn_q.weight"], types["a.blk.1.attn_q.weight"]) == ("Q8_0", "BF16")
    assert cli("verify", *sorted(Path().glob("*.gguf")), "--source", "llama-2507").out.count("PASS") == 1
    planned = cli("convert", "llama-2507", "--layout", "llama.cpp", "--type-for", "a.blk.0.*=q8_0", "--dry-run").out
    assert all(f"{Path(path).stat().st_size} bytes" in planned for path in result.out.split())


def test_what_llama_cpp_cannot_run_is_refused(cli, tmp_path):
    cli("convert", model("2507"), "--layout", "llama.cpp").refused("aborts", "width 96", "--unpooled")
    cli("convert", model("2602"), "--unpooled").refused("Drop --unpooled")
    cli("convert", model("2507"), "--unpooled", "--layout", "transcribe.cpp").refused("--unpooled")
    with editing_json(copy_model("2602", tmp_path / "m") / "config.json") as config:
        config["audio_config"]["rope_parameters"]["rope_theta"] = 1e4
    cli("convert", "m", "--layout", "llama.cpp").refused("no key for the encoder's RoPE theta")
    assert "encoder's RoPE theta" in cli("verify", llama_pair("2602"), "--source", "m").out
    assert not list(tmp_path.glob("*.gguf"))


def test_a_failure_leaves_neither_file_and_keeps_an_earlier_pair(tmp_path, monkeypatch):
    source, output = copy_model("2602", tmp_path / "m"), tmp_path / "out" / "model.gguf"
    api.convert(source, output, LLAMA)
    before = {path: path.read_bytes() for path in output.parent.iterdir()}
    rename = Path.replace

    def fail_at_the_text_model(path, target):
        if path.name == ".model.gguf.partial":
            assert not output.exists(), "an old text model would be seen beside a new mmproj"
            raise OSError(28, "No space left on device")
        return rename(path, target)

    with monkeypatch.context() as patcher, pytest.raises(VoxgateError, match="No space"):
        patcher.setattr(Path, "replace", fail_at_the_text_model)
        api.convert(source, output, api.Build("q8_0", layout="llama.cpp"), force=True)
    with editing_tensors(source / "model.safetensors") as tensors:
        next(values for name, values in tensors.items() if name.endswith("model.norm.weight"))[0] = np.nan
    with pytest.raises(VoxgateError, match="NaN"):
        api.convert(source, output.with_name("other.gguf"), LLAMA)
    assert {path: path.read_bytes() for path in output.parent.iterdir()} == before


def test_the_mmproj_is_found_only_if_one_fits(cli, tmp_path):
    right = llama_pair("speaking-2507", "q8_0", unpooled=True)
    text = Path(shutil.copy(llama_pair("speaking-2507", unpooled=True), tmp_path))
    shutil.copy(twin_path(right), "Audio Side.gguf")
    shutil.copy(twin_path(llama_pair("speaking-2602")), "mmproj-other-family.gguf")
    Path("mmproj-half-a-download.gguf").write_bytes(twin_path(right).read_bytes()[:999])
    with editing_tensors(
        copy_model("speaking-2507", tmp_path / "m", native=True) / "consolidated.safetensors"
    ) as tuned:
        next(values for name, values in tuned.items() if "audio_language_projection" in name)[:] *= 2
    api.convert("m", text.parent / "tuned" / text.name, api.Build(unpooled=True, name="speaking-2507"))
    shutil.copy("tuned/mmproj-model.gguf", ".")  # under the very name that its own would have
    assert (
        "of mmproj-model.gguf differs"
        in cli("verify", text, "--mmproj", "mmproj-model.gguf", "--source", "speaking-2507").out
    )
    assert cli("transcribe", text, SHORT).out.strip() == clip_text("short")
    shutil.copy("Audio Side.gguf", "second.gguf")
    cli("transcribe", text, SHORT).refused("Audio Side.gguf, second.gguf", "--mmproj")
    assert cli("inspect", text).status == cli("verify", text, "--mmproj", "second.gguf").status == 0
    cli("verify", text, "--mmproj", "mmproj-other-family.gguf").refused("not a Voxtral mmproj of the family")
    cli("verify", "second.gguf").refused("Name its text model")
    cli("verify", gguf("2507"), "--mmproj", "second.gguf").refused("Drop --mmproj")


def test_unpermuted_rows_fail_by_name(cli, tmp_path):
    text, wrong = copy_pair(llama_pair("2602"), tmp_path), EditedGguf(llama_pair("2602")).as_another_tools()
    in_halves = EditedGguf(gguf("2602")).tensors
    wrong.tensors |= {
        f"blk.{n}.attn_{x}.weight": in_halves[f"dec.blocks.{n}.attn.{x}.weight"] for n in range(3) for x in "qk"
    }
    result = cli("verify", wrong.write(text), "--source", model("2602"))
    assert result.status == 1 and "has 6 faults" in result.out
    assert all(f"tensor blk.2.attn_{x}.weight has its rows unpermuted" in result.out for x in "qk")
    (fault,) = checked("2602", gguf=text).faults
    assert (fault.gate, fault.blame, fault.cause) == ("dec.block.0.out", "file", "dec-rope-adjacent")


@pytest.mark.parametrize(
    ("message", "edit"),
    [
        ("sliding_window is missing, so it is 8192", lambda keys: keys.pop("mistral3.attention.sliding_window")),
        ("rope.scaling.type is 'yarn'", lambda keys: keys.update({"mistral3.rope.scaling.type": "yarn"})),
        ("dimension_count is 12", lambda keys: keys.update({"mistral3.rope.dimension_count": 12})),
    ],
)
def test_a_key_that_would_change_the_model_fails(message, edit, cli, tmp_path):
    text, wrong = copy_pair(llama_pair("2602"), tmp_path), EditedGguf(llama_pair("2602"))
    edit(wrong.keys)
    result = cli("verify", wrong.write(text), "--source", model("2602"))
    assert result.status == 1 and message in result.out


def test_an_engine_takes_only_its_own_layout(cli):
    result = cli("check", model("2602"), "--gguf", llama_pair("2602"), "--engine", "transcribe-cpp")
    result.refused("--layout transcribe.cpp")


@pytest.mark.parametrize("order", list(gguf_package.GGUFEndian))
def test_inspect_takes_any_valid_gguf(order, cli, tmp_path):
    writer = gguf_package.GGUFWriter(path := tmp_path / "odd.gguf", "mamba", endianess=order)
    writer.add_array("nested", [[1, 2], ["three"]])
    writer.add_float32("unbounded", float("inf"))
    writer.add_uint16("split.count", 2)
    for name, values in {
        "counts": np.arange(6).reshape(2, 3),
        "none": np.ones((0, 4)),
        "new": np.ones(8, "i1"),
    }.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    entry = struct.Struct(("<" if order is gguf_package.GGUFEndian.LITTLE else ">") + "3sIQI")
    path.write_bytes(path.read_bytes().replace(entry.pack(b"new", 1, 8, 24), entry.pack(b"new", 1, 8, 99)))
    found = json.loads(cli("inspect", path, "--json").out)
    assert (found["keys"]["nested"], found["keys"]["unbounded"]) == ([[1, 2], ["three"]], "inf")
    assert found["bytes_by_type"] == {"I64": 48, "type 99": 32, "F64": 0}
    assert cli("inspect", path).status == 0
    cli("verify", path).refused("split" if order is gguf_package.GGUFEndian.LITTLE else "big-endian")
