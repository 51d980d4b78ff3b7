"""Any place can be rounded to any format: declared, found, and never as cover for a fault."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import VERDICT_ONLY, assert_passes, checked, dumped, faults_of, hf_model, model
from tests.rounding_ports import FORMATS, PLACES, dump, request_for, rounded_dump, rounder, rounding
from voxgate.api import Build
from voxgate.errors import VoxgateError
from voxgate.model.arithmetic import BF16, F32, FP8, PRESETS, Arithmetic

SETTINGS = [f"{place}={format}" for place, format in product(PLACES, FORMATS)]
QUICK = ("conv=tf32", "inputs=int8:tensor")
SAME = {"conv=f16": "conv=tf32", "inputs=tf32": "inputs=f16", "results=tf32": "f16"}
SAME["kv=tf32"] = "dec.kv=f16"  # in that model's encoder, it stays under the float32 floor


def judged(name, folder, **options):
    return checked(name, candidate=folder, request=request_for(name), **options)


def without_an_ffn(hf):
    torch.nn.init.zeros_(hf.model.language_model.layers[1].mlp.down_proj.weight)


def test_later_settings_refine_earlier_ones():
    arithmetic = Arithmetic.parse("BF16, enc=f32, kv=int8:32, dec.kv=fp8")
    assert (arithmetic.enc.results, arithmetic.enc.kv.block) == (F32, 32)
    assert (arithmetic.dec.results, arithmetic.dec.kv) == (BF16, FP8)
    assert str(arithmetic) == "enc=f32,dec=bf16,enc.kv=int8:32,dec.kv=fp8"


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(list(PRESETS)), min_size=2, max_size=2),
    st.lists(st.tuples(st.sampled_from(["", "enc."]), st.sampled_from([*SETTINGS, "kv=f32", "inputs=f32"]))),
)
def test_an_arithmetic_is_printed_as_an_option_that_gives_it(presets, refinements):
    arithmetic = Arithmetic.parse(",".join([f"enc={presets[0]},dec={presets[1]}", *map("".join, refinements)]))
    assert Arithmetic.parse(str(arithmetic)) == arithmetic


@pytest.mark.parametrize(
    "text", ["kv=fp4", "cache=f16", "dec.conv=f16", "kv=int8:0", "kv=ggml", "=f16", "kv=fp8,enc=bf16"]
)
def test_a_bad_setting_is_refused(text):
    with pytest.raises(VoxgateError, match="--arithmetic takes"):
        Arithmetic.parse(text)


@pytest.mark.parametrize("setting", [pytest.param(s, marks=[pytest.mark.slow] * (s not in QUICK)) for s in SETTINGS])
def test_a_rounding_passes_if_declared_is_advised_if_not_and_hides_no_fault(setting, tmp_path):
    number, (place, format) = SETTINGS.index(setting), setting.split("=")
    name, zero_point = ("speaking-2507", "speaking-2602")[number % 2], number // 2 % 2
    right = rounded_dump(name, tmp_path / "right", place, format, zero_point)
    assert_passes(judged(name, right, arithmetic=setting))

    (fault,) = judged(name, right, screen=False).faults
    assert fault.cause == "rounding-coarser"
    assert Arithmetic.parse(fault.value) == Arithmetic.parse(SAME.get(setting, setting))
    assert fault.remedy.endswith(f"pass --arithmetic {fault.value}.")

    wrong = rounded_dump(name, tmp_path / "wrong", place, format, zero_point, without_an_ffn)
    assert judged(name, wrong, arithmetic=setting, **VERDICT_ONLY).first_failure == "dec.block.1.out"


@pytest.mark.slow
@pytest.mark.parametrize("second", ["kv=fp8", "conv=bf16"])
def test_two_places_are_found_together(second, tmp_path):
    hf, (place, format) = hf_model(model("speaking-2507")), second.split("=")
    with rounding(hf, "inputs", rounder("int8:row")), rounding(hf, place, rounder(format)):
        report = judged("speaking-2507", dump(hf, "speaking-2507", tmp_path), screen=False)
    assert faults_of(report) == [("enc.block.0.out", "rounding-coarser")]
    advised = Arithmetic.parse(report.faults[0].value)
    assert advised.enc.inputs.name == "int8:row"
    assert_passes(judged("speaking-2507", tmp_path, arithmetic=str(advised), screen=False))


@pytest.mark.slow
def test_a_scale_for_a_tensor_is_found_where_a_search_samples_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("voxgate.parity.explain.search._LARGE_WIDTH", 0)
    dump = rounded_dump("speaking-2507", tmp_path, "inputs", "int8:tensor")
    assert [fault.value for fault in judged("speaking-2507", dump, screen=False).faults] == ["inputs=int8:tensor"]


def test_a_port_that_is_much_finer_than_it_declared_is_noted(tmp_path):
    report = checked("2602", candidate=dumped("2602", tmp_path), arithmetic="dec=bf16", **VERDICT_ONLY)
    assert_passes(report)
    (note,) = (note for note in report.notes if "finer" in note)
    assert note.startswith("The decoder")


@pytest.mark.parametrize(("kind", "is_noted"), [("f32", True), ("q8_0", False)])
def test_ggml_with_float_weights_is_noted(kind, is_noted):
    report = checked("2602", build=Build(kind), arithmetic="ggml", gate=["enc.mel.in"], **VERDICT_ONLY)
    assert any("almost nothing" in note for note in report.notes) == is_noted
