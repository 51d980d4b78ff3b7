"""verify and inspect."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import EditedGguf, copy_model, editing_tensors, gguf, llama_pair, model
from voxgate import api
from voxgate.convert.presets import PRESETS
from voxgate.files.gguf_file import GgufFile, stored_keys
from voxgate.files.layouts.pairing import twin_path

TENSOR = "dec.blocks.1.ffn.up.weight"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind.lower() for kind in PRESETS])
def test_a_right_file_passes_and_one_damaged_block_fails(kind, tmp_path):
    source, right = model("wide-2602"), gguf("wide-2602", kind)
    assert api.verify(right).passed and api.verify(right, source).passed
    foreign = EditedGguf(right).as_another_tools().write(tmp_path / "foreign.gguf")
    assert api.verify(foreign, source).passed
    for path, proof in ((right, None), (foreign, source)):
        data, file = bytearray(path.read_bytes()), GgufFile(path)
        at = file.data_start + file.tensors[TENSOR].offset + file.tensors[TENSOR].nbytes // 768 * 5 + 24
        data[at : at + 8] = bytes(byte ^ 0x3C for byte in data[at : at + 8])
        (tmp_path / "damaged.gguf").write_bytes(data)
        (finding,) = api.verify(tmp_path / "damaged.gguf", proof).findings
        assert (finding.gate, TENSOR in finding.message) == ("dec.block.1.out", True)


def swap_tokens(file):
    tokens = file.keys["tokenizer.ggml.tokens"]
    tokens[2000], tokens[2001] = tokens[2001], tokens[2000]


EDITS = {
    "rms_norm_eps is 1e-06, but the checkpoint has 1e-05": lambda file: file.set("decoder.rms_norm_eps", 1e-6),
    "rope_theta has GGUF type 4, not 6": lambda file: file.set("decoder.rope_theta", 100_000_000),
    "eos_token_id is 7": lambda file: file.set("eos_token_id", 7),
    "tokenizer.ggml.tokens: entry 2000": swap_tokens,
    "tokenizer.ggml.merges has": lambda file: file.keys["tokenizer.ggml.merges"].pop(),
    "stt.frontend.hop_length is missing": lambda file: file.keys.pop("stt.frontend.hop_length"),
    "frontend.window differs": lambda file: file.change(lambda _: np.hanning(400), "frontend.window"),
    f"{TENSOR} is missing": lambda file: file.tensors.pop(TENSOR),
    f"{TENSOR} has shape [192, 224]": lambda file: file.change(np.transpose, TENSOR),
    f"{TENSOR} holds NaN": lambda file: file.change(lambda rows: rows * np.nan, TENSOR),
    "extra is not in the catalog": lambda file: file.tensors.update(extra=np.ones(4, np.float32)),
}


@pytest.mark.parametrize("message", EDITS)
def test_another_tools_wrong_file_fails_by_name(message, cli, tmp_path):
    EDITS[message](file := EditedGguf(gguf("2507")).as_another_tools())
    result = cli("verify", file.write(tmp_path / "wrong.gguf"), "--source", model("2507"))
    assert result.status == 1 and message in result.out and "has 1 fault" in result.out


def test_a_fixtures_position_table_may_be_from_another_processor(tmp_path):
    for change, passes in (
        (lambda table: np.nextafter(table, np.float32(0)), True),
        (lambda table: table * (1 + 3e-7), False),
    ):
        file = EditedGguf(gguf("2507")).as_another_tools()
        file.change(change, "enc.pos_emb.weight")
        assert api.verify(file.write(tmp_path / "m.gguf"), model("2507")).passed is passes


def test_verify_says_what_it_proved(cli, tmp_path):
    assert "match the catalog and their digests" in cli("verify", gguf("2507")).out
    foreign = EditedGguf(gguf("2507")).as_another_tools().write(tmp_path / "foreign.gguf")
    assert "only --source can prove" in cli("verify", foreign).out
    assert cli("verify", gguf("2507"), "--source", model("2602")).status == 1


def test_inspect(cli, tmp_path):
    file = EditedGguf(gguf("2602", "q8_0"))
    file.set("general.name", "\x1b]0;title\x07")
    path = file.write(tmp_path / "m.gguf")
    found = json.loads(cli("inspect", path, "--json").out)
    assert found["keys"]["stt.voxtral_realtime.decoder.rms_norm_eps"] == 1e-5
    assert found["keys"]["voxgate.format_version"] == 1
    assert {"name": TENSOR, "type": "Q8_0", "shape": [224, 192]} in found["tensors"]
    shown = cli("inspect", path).out
    assert "\\x1b]0;title\\x07" in shown and "voxtral_realtime" in shown


def test_a_file_of_the_other_family_gets_one_finding():
    (finding,) = api.verify(gguf("2507"), model("2602")).findings
    assert "other family" in finding.message


def test_a_flipped_bit_in_a_key_fails_without_the_source(cli, tmp_path):
    right = gguf("2602").read_bytes()
    key = b"decoder.rope_theta" + struct.pack("<I", 6)
    for at in (right.index(key) + len(key) + 1, right.index(b"[STREAMING_WORD]") + 3):
        Path("m.gguf").write_bytes(right[:at] + bytes([right[at] ^ 1]) + right[at + 1 :])
        result = cli("verify", "m.gguf")
        assert result.status == 1 and "keys of m.gguf do not match their digest" in result.out


def test_both_of_llama_cpps_files_have_their_keys_covered(tmp_path):
    text = EditedGguf(llama_pair("llama-2507")).write(tmp_path / "m.gguf")
    mmproj = EditedGguf(twin_path(llama_pair("llama-2507")))
    assert api.verify(text, mmproj=mmproj.write(twin_path(text))).passed
    mmproj.set("layer_norm_epsilon", 2**-16)
    (finding,) = api.verify(text, mmproj=mmproj.write(twin_path(text))).findings
    assert "keys of mmproj-m.gguf" in finding.message


def test_a_renamed_file_and_one_without_that_digest_pass_and_can_be_converted_again(cli):
    file = EditedGguf(gguf("2602"))
    assert list(stored_keys(file.file.header())) == list(file.keys)
    del file.keys["voxgate.keys_digest"]
    assert cli("verify", file.write(Path("m.gguf"))).status == cli("convert", model("2602"), "-o", "m.gguf").status == 0
    file = EditedGguf(Path("m.gguf"))
    file.set("general.name", "My model")
    assert "voxgate.keys_digest" in file.keys and cli("verify", file.write(Path("renamed.gguf"))).status == 0


@pytest.mark.parametrize("kind", ["bf16", "q8_0"])
def test_a_matrix_of_zeros_gets_a_warning(kind, cli, tmp_path):
    with editing_tensors(copy_model("2602", tmp_path / "m") / "model.safetensors") as tensors:
        tensors["language_model.model.layers.1.mlp.up_proj.weight"][:] = 0
        tensors["language_model.model.layers.2.mlp.up_proj.weight"][:-1] = 0
    assert "layers.1.mlp.up_proj.weight is zero" in cli("convert", "m", "--type", kind, "-o", "m.gguf").err
    result = cli("verify", "m.gguf")
    assert result.status == 0 and f"Every weight in {TENSOR} is zero" in result.err
    assert "zero" not in cli("verify", gguf("2602")).err


def test_a_file_that_cannot_be_read_does_not_stop_the_rest(cli):
    Path("cut.gguf").write_bytes(gguf("2602").read_bytes()[:5000])
    os.mkfifo("pipe.gguf")
    result = cli("verify", "cut.gguf", "pipe.gguf", "gone.gguf", "n" * 300, gguf("2602"))
    assert (result.status, result.err.count("Error: "), result.out.count("PASS")) == (2, 4, 1)


@pytest.mark.parametrize("kind", ["q4_k_m", "q4_0", "q6_k"])
def test_another_tools_file_of_the_base_model_is_not_the_fine_tunes(kind, tmp_path):
    """The update has rank 4, and is a third of the error that four bits leave."""
    tuned, random = copy_model("wide-2602", tmp_path / "tuned"), np.random.default_rng(0)
    with editing_tensors(tuned / "model.safetensors") as tensors:
        weight = tensors["language_model.model.layers.1.self_attn.q_proj.weight"]
        update = random.standard_normal((len(weight), 4)) @ random.standard_normal((4, weight.shape[1]))
        weight[:] = weight.astype(float) + 0.025 * weight.astype(float).std() / update.std() * update
    foreign = EditedGguf(gguf("wide-2602", kind)).as_another_tools().write(tmp_path / "foreign.gguf")
    assert api.verify(foreign, model("wide-2602")).passed
    assert [finding.weight for finding in api.verify(foreign, tuned).findings] == ["dec.blocks.1.attn.q.weight"]
