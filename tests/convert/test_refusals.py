"""A checkpoint that cannot be converted gets one message that names the cause, and nothing is written."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from tests.helpers import copy_model, editing_json, editing_tensors, gguf, model
from voxgate import api, runtime
from voxgate.cli.command import Command
from voxgate.cli.main import voxgate
from voxgate.errors import VoxgateError

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX, HEAD, NORM = "model.safetensors.index.json", "language_model.lm_head.weight", "language_model.model.norm.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 4977461704\n"


def tensors(change, file=SECOND):
    def damage(folder):
        with editing_tensors(folder / file) as stored:
            change(stored)

    return damage


def setting(file, path, value):
    def damage(folder):
        with editing_json(folder / file) as content:
            *sections, key = path.split(".")
            for section in sections:
                content = content[section]
            content.pop(key) if value is ... else content.update({key: value})

    return damage


def replaced(file, change):
    return lambda folder: (folder / file).write_bytes(change((folder / file).read_bytes()))


def removed(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


def only_pickles(folder):
    removed(FIRST, SECOND, INDEX)(folder)
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x04")


def distinct_realtime_head(folder):
    tensors(lambda t: t.update({HEAD: -t["language_model.model.embed_tokens.weight"]}), "model.safetensors")(folder)


def untied_realtime(folder):
    distinct_realtime_head(folder)
    setting("config.json", "text_config.tie_word_embeddings", False)(folder)


# fmt: off
CASES_2507 = {
    "missing tensor": (tensors(lambda t: t.pop(NORM)), "missing", NORM),
    "missing head": (tensors(lambda t: t.pop(HEAD)), "not tied", "lm_head.weight is missing"),
    "misshapen tensor": (tensors(lambda t: t.update({NORM: t[NORM][:-1]})), NORM, "[191]", "[192]"),
    "unknown tensor": (tensors(lambda t: t.update({"extra.weight": t[NORM].copy()})), "unknown tensor extra.weight"),
    "duplicate": (tensors(lambda t: t.update({NORM: np.ones(192, np.float32)}), FIRST), NORM, "duplicated", FIRST),
    "NaN": (tensors(lambda t: t[HEAD].__setitem__((4000, 3), np.nan)), HEAD, "NaN"),
    "infinity": (tensors(lambda t: t[NORM].__setitem__(3, -np.inf)), NORM, "infinity"),
    "conv overflows F16": (tensors(lambda t: t["audio_tower.conv1.weight"].fill(1e6), FIRST), "conv1", "overflows F16"),
    "truncated shard": (replaced(SECOND, lambda data: data[:-9]), SECOND, "truncated", "Fetch it again"),
    "empty shard": (replaced(SECOND, lambda data: b""), SECOND, "Fetch it again"),
    "LFS pointer": (replaced(FIRST, lambda _: POINTER.encode()), FIRST, "git lfs pull"),
    "LFS pointer for the tokenizer": (replaced("tekken.json", lambda _: POINTER.encode()), "tekken.json", "LFS"),
    "absent shard": (removed(SECOND), SECOND, "absent", "Fetch it again"),
    "absent shard, no index": (removed(FIRST, INDEX), FIRST, "Fetch it again"),
    "shard outside": (setting(INDEX, "weight_map.x", f"../{FIRST}"), f"../{FIRST}", "inside that folder"),
    "huge header": (replaced(FIRST, lambda data: (1 << 40).to_bytes(8, "little") + data[8:]), "limit of 16 MB"),
    "no tokenizer": (removed("tekken.json"), "tekken.json", "--base"),
    "no frontend": (removed("preprocessor_config.json"), "preprocessor_config.json", "--base"),
    "no config": (removed("config.json"), "config.json"),
    "broken JSON": (replaced("config.json", lambda data: data[:-9]), "config.json", "not valid JSON"),
    "RoPE scaling": (setting("config.json", "text_config.rope_scaling", {"rope_type": "yarn"}), "rope_scaling", "yarn"),
    "activation": (setting("config.json", "text_config.hidden_act", "relu"), "text_config.hidden_act", "relu"),
    "tanh projector": (setting("config.json", "projector_hidden_act", "gelu_new"), "projector_hidden_act"),
    "window": (setting("config.json", "text_config.sliding_window", 4096), "sliding_window"),
    "no size": (setting("config.json", "text_config.head_dim", ...), "text_config.head_dim is missing"),
    "dither": (setting("preprocessor_config.json", "dither", 0.1), "dither"),
    "pre-tokenizer": (setting("tekken.json", "config.pattern", r"\w+"), "config.pattern"),
    "tokenizer size": (setting("tekken.json", "config.default_vocab_size", 4000), "tekken.json has 4000", "4096"),
    "head size": (tensors(lambda t: t.update({HEAD: t[HEAD][:4000]})), "disagree", "4000 rows", "4096"),
    "tied flag, own head": (setting("config.json", "text_config.tie_word_embeddings", True), "is tied", HEAD),
    "FP8": (setting("config.json", "quantization_config", {"quant_method": "fp8"}), "fp8", "BF16"),
    "bitsandbytes": (setting("config.json", "quantization_config", {"quant_method": "bitsandbytes"}), "bitsandbytes"),
    "MLX": (setting("config.json", "quantization", {"bits": 4}), "MLX", "Bring"),
    "integer weights": (tensors(lambda t: t.update({HEAD: t[HEAD].astype(np.int8)})), HEAD, "I8"),
    "Whisper": (setting("config.json", "model_type", "whisper"), "'whisper'", "Bring a Voxtral"),
    "Llama": (setting("config.json", "model_type", "llama"), "'llama'", "Bring a Voxtral"),
    "pickles": (only_pickles, "pickle", "pytorch_model.bin", "safetensors"),
}
CASES_2602 = {
    "left pad": (setting("tekken.json", "audio.streaming_n_left_pad_tokens", 16), "streaming_n_left_pad_tokens", "32"),
    "delay": (setting("tekken.json", "audio.transcription_delay_ms", 1600), "transcription_delay_ms"),
    "no maximum": (setting("processor_config.json", "feature_extractor.global_log_mel_max", None), "log_mel_max"),
    "nested scaling": (setting("config.json", "audio_config.rope_parameters.rope_type", "linear"), "rope_type"),
    "two thetas": (setting("config.json", "text_config.rope_theta", 1e4), "10000", "rope_parameters has 1e+06"),
    "distinct head": (distinct_realtime_head, "is tied", HEAD),
    "untied": (untied_realtime, HEAD, "one tensor for both"),
}
# fmt: on


@pytest.mark.parametrize("case", [*CASES_2507, *CASES_2602])
def test_refused(case, cli, tmp_path):
    damage, *phrases = (CASES_2507 | CASES_2602)[case]
    damage(folder := copy_model("2507" if case in CASES_2507 else "2602", tmp_path / "model"))
    cli("convert", folder).refused(*phrases)
    assert list(Path().iterdir()) == [Path("model")]


def test_a_delay_that_only_the_config_states_is_not_dropped_in_silence(cli, tmp_path):
    setting("config.json", "default_num_delay_tokens", 12)(folder := copy_model("2602", tmp_path / "model"))
    assert "default_num_delay_tokens is 12, but the delay is 6" in cli("convert", folder).err


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_value_that_overflows_the_type_is_refused(kind, cli, tmp_path):
    tensors(lambda t: t[HEAD].__setitem__((0, 0), 1e8))(folder := copy_model("2507", tmp_path / "model"))
    cli("convert", folder, "--type", kind).refused(HEAD, f"overflows {kind.upper()}")


def test_bad_options_are_refused(cli):
    cli("convert", model("2507"), "--type", "q3_k").refused("q3_k", "q4_k_m")
    cli("convert", model("2507"), "--type-for", "encoder.*=q8_0").refused("matches no weight matrix")
    cli("convert", model("2507"), "--type-for", "*.gate.*=q8_0").refused("ffn.gate", "ffn.up", "one type")
    cli("convert", "voxtral-tiny").refused("voxtral-tiny", "voxtral-mini-3b-2507")
    cli("convert", gguf("2507")).refused("is a file")
    cli("convert").refused("SOURCE", "--help")


def refused_or_accepted(work):
    """Any other exception fails the test, and so does an allocation that a damaged size asked for."""
    tracemalloc.start()
    try:
        work()
    except VoxgateError as error:
        assert 0 < len(str(error)) < 2000
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 100 << 20


JUNK = st.sampled_from(
    [None, True, -1, 0, 3, 2**24, 2**70, 1e999, 0.5, "", "x", [], [0], [2**40, 2**40], {}, {"a": 1}, ...]
)
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)


def with_junk(content, data):
    parent = content
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(min(len(parent), 40))))
        if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 5))):
            break
        parent = parent[key]
    junk = data.draw(JUNK)
    parent.pop(key) if junk is ... else parent.__setitem__(key, junk)
    return json.dumps(content).encode()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "file"),
    [
        ("2507", "config.json"),
        ("2602", "config.json"),
        ("2602", "params.json"),
        ("2602", "tekken.json"),
        ("2507", INDEX),
    ],
)
@in_one_folder
@given(data=st.data())
def test_damaged_settings(family, file, tmp_path, data):
    if not (folder := tmp_path / "model").exists():
        copy_model(family, folder, native=file == "params.json")
    (folder / file).write_bytes(with_junk(json.loads((model(family) / file).read_bytes()), data))
    refused_or_accepted(lambda: api.plan(folder).size)


@pytest.mark.slow
@in_one_folder
@given(data=st.data())
def test_damaged_safetensors_header(tmp_path, data):
    if not (folder := tmp_path / "model").exists():
        copy_model("2602", folder)
    whole = (model("2602") / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    if data.draw(st.booleans()):
        header = with_junk(json.loads(whole[8:end]), data)
        whole = len(header).to_bytes(8, "little") + header + whole[end:]
    else:
        at = data.draw(st.integers(0, end))
        whole = whole[:at] + data.draw(st.binary(min_size=1, max_size=8)) + whole[at + 1 :]
    (folder / "model.safetensors").write_bytes(whole)
    refused_or_accepted(lambda: api.convert(folder, tmp_path / "out.gguf", force=True))


@pytest.mark.slow
@settings(in_one_folder, max_examples=120)
@given(data=st.data())
def test_damaged_gguf(tmp_path, data):
    whole = bytearray(gguf("2602").read_bytes())
    regions = [(0, 24), (24, 900), (whole.index(b"stt.voxtral"), whole.index(b"<unk>"))]
    regions.append((whole.index(b"frontend.mel_filterbank"), whole.index(b"dec.output_norm")))
    at = data.draw(st.integers(*data.draw(st.sampled_from(regions))))
    junk = data.draw(
        st.sampled_from([b"\xff" * 8, b"\0" * 4, b"\x09", b"\x08", b"\x7f"]) | st.binary(min_size=1, max_size=4)
    )
    whole[at : at + len(junk)] = junk
    (path := tmp_path / "damaged.gguf").write_bytes(whole[: data.draw(st.sampled_from([None, None, None, at]))])
    for work in (api.inspect, api.verify, runtime.load):
        refused_or_accepted(lambda: work(path))  # noqa: B023


def test_fp8_in_mistrals_layout_is_called_fp8(cli, tmp_path):
    with editing_json(copy_model("2602", tmp_path / "m", native=True) / "params.json") as params:
        params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    cli("convert", "m").refused("already quantised (fp8_e4m3)")


def test_plain_mlx_weights_are_not_blamed_on_their_config(cli, tmp_path):
    folder = copy_model("2602", tmp_path / "m", native=True)
    (folder / "params.json").rename(folder / "config.json")
    (folder / "consolidated.safetensors").unlink()
    save_file({"encoder.conv1.weight": np.ones((4, 3, 2), np.float32)}, folder / "model.safetensors", {"format": "mlx"})
    cli("convert", "m").refused("converted for MLX", "Bring the BF16")


@pytest.mark.parametrize(
    "arguments",
    [
        ["transcribe", "m.gguf", "a.wav", "--format", "srt", "--format=vtt"],
        ["convert", "tiny-2507", "--layout", "llama.cpp", "--force", "--layout", "transcribe.cpp"],
        ["convert", "tiny-2507", "-o", "a.gguf", "--output", "b.gguf"],
        ["check", "tiny-2507", "--type", "q8_0", "--type", "q4_0"],
        ["compare", "tiny-2507", "--references", "a.csv", "--references", "b.csv"],
    ],
)
def test_no_option_drops_a_value(arguments, cli):
    cli(*arguments).refused("takes one value", arguments[-1].rpartition("=")[2])


def test_an_option_may_repeat_itself_but_not_contradict_itself(cli):
    assert all(isinstance(command, Command) for command in voxgate.commands.values())
    assert cli("fixture", "clips", "d", "--seed", 1, "--seed", 1).status == 0
    cli("check", "tiny-2507", "--screen", "--no-screen").refused("contradict")
    command = [sys.executable, "-m", "pytest", "--vox-layout", "llama.cpp", "--vox-layout", "transcribe.cpp"]
    assert "--vox-layout takes one value" in subprocess.run(command, capture_output=True, text=True).stderr
