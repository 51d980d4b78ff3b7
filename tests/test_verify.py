"""verify and inspect."""

import json

import numpy as np
import pytest

from tests.helpers import EditedGguf, gguf, model
from voxgate import api
from voxgate.convert.presets import PRESETS
from voxgate.files.gguf_file import GgufFile

TENSOR = "dec.blocks.1.ffn.up.weight"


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
