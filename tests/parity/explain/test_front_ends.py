"""Several faults of a front end at once are each named, and so are lengths that go past the audio."""

import numpy as np
import pytest
import torch

from tests import hf_port
from tests.front_ends import FrontEnd, drawn, judged, score
from tests.helpers import (
    SHORT,
    VERDICT_ONLY,
    as_a_ports,
    assert_passes,
    checked,
    dumped,
    faults_of,
    hf_inputs,
    hf_model,
    keep_gates,
    model,
    rewritten,
)
from voxgate.audio import load_audio


@pytest.mark.parametrize("realtime", [False, True])
def test_the_plain_front_end_is_right(realtime, tmp_path):
    assert_passes(judged(FrontEnd(realtime), tmp_path))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(24)])
def test_drawn_faults_are_all_named(seed, tmp_path):
    assert score(drawn(seed), judged(drawn(seed), tmp_path, seed)) == (True, [])


def test_a_shift_has_its_row_and_its_size(tmp_path):
    (fault,) = judged(FrontEnd(True, {"samples-shifted": (40, 16000, True)}), tmp_path, seconds=4).faults
    assert (fault.cause, fault.first_row, fault.value) == ("samples-shifted", 256 + 100, 40)


@pytest.mark.slow
@pytest.mark.parametrize("realtime", [False, True])
def test_windows_that_are_taken_apart(realtime, tmp_path):
    report = judged(FrontEnd(realtime, {"windows-apart": None}), tmp_path, seconds=33)
    assert faults_of(report) == [("enc.mel.in", "windows-apart")]


@torch.no_grad()
def test_a_mel_that_is_padded_to_30_s_hides_no_fault_and_invents_none(tmp_path):
    front_end, hf = FrontEnd(True, {"padding-right-to-30-s": None}), hf_model(model("2602"))
    mel, tower = front_end.mel(load_audio(SHORT)), hf.model.audio_tower
    for block in tower.layers:
        block.self_attn.config.sliding_window = 10**6
    tower.norm.variance_epsilon, gates = 0.1, {"enc.mel.in": mel.T}
    for gate, module in hf_port.modules_by_gate(hf).items():
        module.register_forward_hook(lambda _, __, rows, gate=gate: gates.update({gate: rows}))
    tower(mel.T[None])
    options = {"candidate": hf_port.save(gates, tmp_path), "gate": ["enc.*"], "screen": False}
    report = checked("2602", **options)
    assert faults_of(report) == [("enc.mel.in", "padding-right-to-30-s"), ("enc.out", "enc-norm-eps")]
    assert any("enc-window-ignored" in note for note in report.notes)
    assert ("enc.block.0.out", "enc-window-ignored") in faults_of(checked("2602", allow=["padding-*"], **options))


@pytest.mark.parametrize("heard", [98, 99])
@torch.no_grad()
def test_a_step_past_the_audio(heard, tmp_path):
    """Whether the port's encoder leaves out the last position, as it may, or its decoder runs one too many."""
    hf, inputs = hf_model(model("2602")), hf_inputs(model("2602"), load_audio(SHORT))
    frames = hf.model.audio_tower(inputs["input_features"]).last_hidden_state
    audio = hf.model.multi_modal_projector(frames.reshape(1, 99, -1))[0, :heard]
    ids, text = inputs["input_ids"][0].tolist(), hf.model.language_model
    condition = hf.model.time_embedding(torch.tensor([6.0]))[None]
    while len(ids) <= heard + 1:
        fused = text.embed_tokens(torch.tensor(ids)) + torch.cat([audio, 0 * audio])[: len(ids)]
        hidden = text(inputs_embeds=fused[None], t_cond=condition).last_hidden_state[0]
        ids.append(int(hf.lm_head(hidden[-1]).argmax()))
    gates = {"proj.out": audio, "dec.audio_injected": fused, "dec.out_before_head": hidden}
    hf_port.save(gates | {"dec.logits_raw": hf.lm_head(hidden[38]), "tokens": np.array(ids[39:])}, tmp_path)
    report = checked("2602", candidate=tmp_path, screen=False)
    assert faults_of(report) == [("dec.audio_injected", "step-past-the-audio")]
    assert report.faults[0].first_row == heard
    assert_passes(checked("2602", candidate=tmp_path, allow_gate=["dec.audio_injected"], screen=False))


def test_embeddings_alone_do_not_excuse_tokens_past_the_audio(tmp_path):
    dump = as_a_ports(dumped("speaking-2602", tmp_path))
    rewritten("tokens", lambda ids: np.append(ids, [ids.flat[-1]] * 4))(dump)
    rewritten("dec.token_emb", lambda rows: np.concatenate([rows, rows[[-1] * 4]]))(dump)
    keep_gates(dump, "dec.token_emb", "dec.logits_raw", "tokens")
    assert not checked("speaking-2602", candidate=dump, **VERDICT_ONLY).passed


@pytest.mark.parametrize("value", [0.0, -1.5])
def test_an_empty_mel_is_not_taken_for_a_shift(value, tmp_path):
    dump = hf_port.save({"enc.mel.in": np.full((128, 3000), value)}, tmp_path)
    causes = {fault.cause for fault in checked("2507", candidate=dump, gate=["enc.mel.in"]).faults}
    assert causes and not causes & {"samples-shifted", "padding-left-miscounted"}
