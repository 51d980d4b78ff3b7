"""compare: its figures, its views, and its runs."""

import hashlib
import json
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from tests.comparison.clips import excerpts
from tests.helpers import LONG, SHORT, EditedGguf, awkward_folder, checked, gguf, hf_inputs, hf_model, model, wav
from voxgate import api, runtime
from voxgate.audio import load_audio
from voxgate.comparison import rates, views
from voxgate.comparison.compare import compare
from voxgate.comparison.normalising import AGAINST_SOURCE, against_references, characters
from voxgate.comparison.options import CompareOptions
from voxgate.fixtures.probes import clip_text
from voxgate.model.catalog import catalog
from voxgate.parity.reference.prompts import Prompter
from voxgate.parity.reference.weights import short_name
from voxgate.parity.report import summary
from voxgate.request import Request
from voxgate.runtime import forcing
from voxgate.support import cache

VIEW = 3719  # " view", which the fine-tune puts in the place of the third token, " g"


def hf_logits(hf, folder, samples, tokens):
    """At each step of these tokens."""
    inputs = hf_inputs(folder, samples)
    prompt = inputs["input_ids"].shape[1]
    fed = [*tokens, 32] if "num_delay_tokens" in inputs else tokens  # Realtime needs an id for each position
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([fed[:-1]], dtype=torch.long)], 1)
    with torch.no_grad():
        return hf(**inputs).logits[0, prompt - 1 :][: len(tokens)]


@pytest.fixture(scope="module")
def light_lora():
    """Its new token wins by 0.1 in logits, which is less than Q4_0's error there."""

    def train(folder):
        base, samples = model("speaking-2507"), load_audio(SHORT)
        hf, seen = hf_model(base), []
        hook = hf.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1]))
        logits = hf_logits(hf, base, samples, [1069, 2886, VIEW])[-1]
        hook.remove()
        tuned = peft.get_peft_model(hf, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["lm_head"]))
        head = tuned.base_model.model.lm_head
        head.lora_A.default.weight.data[0] = seen[0] / seen[0].square().sum()
        head.lora_B.default.weight.data[VIEW] = logits.max() - logits[VIEW] + 0.1
        tuned.save_pretrained(folder / "my-lora", save_embedding_layers=False)

    return cache.entry("tests", "light-lora", train) / "my-lora"


@pytest.mark.slow
def test_a_fine_tune_that_q4_0_undoes(light_lora, cli):
    reports = "--json", "r.json", "--markdown", "r.md", "--html", "r.html"
    result = cli("compare", light_lora, "--type", "f32", "--type", "q4_0", "--audio", SHORT, "--max-wer", 0, *reports)
    found = json.loads(Path("r.json").read_text())
    right, undone = found["files"]
    assert (result.status, found["recommended"]) == (1, "my-lora-F32.gguf")
    assert (right["passed"], right["wer"], right["changed_clips"], right["top1"]) == (True, 0, [], 1)
    assert (undone["passed"], undone["changed_clips"]) == (False, ["short.wav"])
    (old, new), *_ = (run for run in undone["worst_clips"][0]["runs"] if run[0] != run[1])
    assert (old[:4], new[:4]) == ("view", "gate") and f"turns {old!r} to {new!r}" in result.out
    assert f"<del>{old}</del> <ins>{new}</ins>" in Path("r.html").read_text(encoding="utf-8")
    assert "too little audio to tell" in result.out and "voxgate's normaliser" in result.out
    shipped = api.convert(light_lora, ".", api.Build("q4_0"))
    assert (
        f"{shipped.stat().st_size} | `{hashlib.sha256(shipped.read_bytes()).hexdigest()}`" in Path("r.md").read_text()
    )
    assert cli("compare", light_lora, shipped, "--audio", SHORT, *reports).status == 0
    assert json.loads(Path("r.json").read_text())["recommended"] is None
    of_the_base = gguf("speaking-2507", "q8_0")
    result = cli("compare", light_lora, of_the_base, "--audio", SHORT, "--max-wer", 1, *reports)
    assert result.status == 1 and "is not a conversion of my-lora" in result.out
    assert json.loads(Path("r.json").read_text())["recommended"] is None
    Path("r.md").write_text(Path("r.md").read_text().replace("**", "My own words: **", 1))
    cli("compare", light_lora, shipped, "--audio", SHORT, *reports).refused("r.md exists and is not an unedited")


def test_check_says_that_the_types_change_a_token(light_lora):
    report = checked(light_lora, build=api.Build("q4_0"), gate=["dec.logits_raw", "tokens"], screen=False)
    assert report.passed
    assert "token 2 is ' g' where the checkpoint gives ' view'" in " ".join(summary.explanation(report))
    headings, rows = summary.table(report)
    (cells,) = (dict(zip(headings, cells, strict=True)) for gate, cells in rows if gate.name.endswith("gen2"))
    assert (cells["port top-1"], cells["file top-1"]) == ("same", "differs")


def edits(wanted, found):
    row = list(range(len(found) + 1))
    for n, one in enumerate(wanted, 1):
        above, row = row, [n]
        for m, other in enumerate(found, 1):
            row.append(min(above[m] + 1, row[-1] + 1, above[m - 1] + (one != other)))
    return row[-1]


def greedy(hf, folder, samples, most):
    inputs = hf_inputs(folder, samples)
    cap = {"max_new_tokens": most} if most else {"eos_token_id": None}
    return hf.generate(**inputs, do_sample=False, **cap)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize(("name", "most"), [("2507", 10), ("2602", None)])
def test_the_figures_equal_those_from_plain_transformers(name, most, tmp_path):
    folder, file, clips = model(name), gguf(name, "q4_0"), excerpts(tmp_path / "clips", 2)
    source, rounded, stored = hf_model(folder), hf_model(folder), EditedGguf(file).tensors
    by_hf_name = {
        short_name(entry.hf): stored[entry.name] for entry in catalog(api.open_checkpoint(folder).hp) if entry.hf
    }
    for key, weight in rounded.named_parameters():
        weight.data = torch.from_numpy(by_hf_name[short_name(key)])
    spell, texts, divergences, same = Prompter(folder / "tekken.json").text, [], [], []
    for path in sorted(clips.iterdir()):
        samples = load_audio(path)
        tokens, own = (greedy(hf, folder, samples, most) for hf in (source, rounded))
        texts.append([spell(ids) for ids in (tokens, own)])
        p, q = (hf_logits(hf, folder, samples, tokens).double().log_softmax(1) for hf in (source, rounded))
        divergences += (p.exp() * (p - q)).sum(1).tolist()
        same += (p.argmax(1) == q.argmax(1)).tolist()
        path.with_suffix(".txt").write_text(f"Not {spell(tokens)}", encoding="utf-8")
    truths = [path.read_text(encoding="utf-8") for path in sorted(clips.glob("*.txt"))]

    def rate(pairs, split, normaliser=AGAINST_SOURCE):
        pairs = [normaliser.apply(*pair) for pair in pairs]
        return sum(edits(split(a), split(b)) for a, b in pairs) / sum(len(split(a)) for a, _ in pairs)

    (found,) = compare(CompareOptions(folder, [clips], [file], request=Request(max_tokens=most))).files
    assert found.wer > 0 and (found.wer, found.cer, found.top1) == (
        rate(texts, str.split),
        rate(texts, characters),
        np.mean(same),
    )
    referenced = [(truth, own) for truth, (_, own) in zip(truths, texts, strict=True)]
    assert found.reference_wer == rate(referenced, str.split, against_references(Request()))
    assert (found.kl_mean, found.kl_p99) == pytest.approx(
        (np.mean(divergences), np.quantile(divergences, 0.99)), rel=1e-3
    )


@pytest.mark.parametrize(
    "request_", [Request(), Request(stream=True, stream_chunk_ms=400)], ids=["offline", "streamed"]
)
def test_forced_rows_are_the_same_however_the_run_went(request_):
    source, file, samples = runtime.load(gguf("2602")), runtime.load(gguf("2602", "q4_0")), load_audio(SHORT)
    wanted, rows = forcing.transcribe_with_rows(source, samples, request_)
    torch.testing.assert_close(forcing.forced_rows(source, samples, request_, wanted.tokens), rows, atol=1e-4, rtol=0)
    own, beside = forcing.transcribe_beside(file, samples, request_, wanted.tokens)
    assert wanted.tokens != own.tokens == runtime.transcribe(file, samples, request_, draft=None).tokens
    torch.testing.assert_close(beside, forcing.forced_rows(file, samples, request_, wanted.tokens), atol=1e-4, rtol=0)


def test_a_file_that_agrees_takes_one_pass():
    loaded, samples, passes = runtime.load(gguf("speaking-2602")), load_audio(LONG), []
    tokens = runtime.transcribe(loaded, samples).tokens
    loaded.dec.register_forward_pre_hook(lambda _, steps: passes.append(steps[0][0].predicts))
    forcing.transcribe_beside(loaded, samples, Request(), tokens)
    assert sum(passes) == 1


def test_empty_and_looping_clips_are_named(tmp_path):
    def always(token):
        file = EditedGguf(gguf("speaking-2507"))
        file.change(lambda head: head * 0, "dec.output.weight")  # so the first id wins, unless another is raised
        file.tensors["dec.output_norm.weight"] = np.abs(file.tensors["dec.output_norm.weight"]) * 0 + 1
        file.tensors["dec.token_embd.weight"] += 50
        file.tensors["dec.output.weight"][token] = 1
        return file.write(tmp_path / f"always-{token}.gguf")

    found = compare(CompareOptions(model("speaking-2507"), [SHORT], [always(2), always(VIEW)], max_kl=0.5))
    assert {(file.name, *file.empty_clips, "|", *file.looping_clips) for file in found.files} == {
        ("always-2.gguf", "short.wav", "|"),
        (f"always-{VIEW}.gguf", "|", "short.wav"),
    }
    assert not found.passed and not found.recommended
    assert not rates.loops("no no no no no no no no no no", "no no no no no no no no")


def test_the_interval_covers_the_true_rate():
    random = np.random.default_rng(0)
    draws = (random.binomial(20, random.beta(1, 9, 60)) for _ in range(60))  # clips differ, around a rate of 0.1
    covered = [low < 0.1 < high for errors in draws for low, high in [rates.interval(errors, [20] * 60)]]
    assert 0.85 <= np.mean(covered) < 1 and rates.interval([1], [20]) is None


def test_names_and_transcripts_stay_text(tmp_path):
    attack, clips = "<img src=x onerror=a()>[b](c)|*", tmp_path / "clips"
    clips.mkdir()
    shutil.copy(SHORT, clips / f"{attack}\x1b[2J.wav")
    (clips / "damaged.wav").write_bytes(b"RIFF")
    file = shutil.copy(gguf("2507", "q4_0"), tmp_path / f"{attack}.gguf")
    found = compare(CompareOptions(model("2507"), [clips], [file], request=Request(max_tokens=24)))
    assert found.clips == len(found.unheard) == len(found.files[0].changed_clips) == 1
    found.files[0].worst_clips[0].runs.insert(0, (attack, f"</ins>{attack}"))
    page, card = (views.FORMATS[form].render(found) for form in ("html", "markdown"))
    assert "<img" not in page and "&lt;/ins&gt;&lt;img" in page and "\x1b" not in page + card
    assert not re.search(r"(?<!\\)(<img|\[b\])", card) and r"\<img" in card


def test_the_transcripts_can_come_from_an_engine(cli):
    wav("quiet.wav", load_audio(SHORT))
    Path("quiet.txt").write_text(clip_text("short"), encoding="utf-8")
    arguments = "compare", "speaking-2507", "--type", "q8_0", "--audio", "quiet.wav", "--json", "r.json"
    assert "transcripts are from transcribe-cpp" in cli(*arguments, "--engine", "transcribe-cpp").out
    (found,) = json.loads(Path("r.json").read_text())["files"]
    assert (found["wer"], found["reference_wer"]) == (0, 0) and 0 < found["kl_mean"] < 1e-3


def test_what_cannot_be_compared_is_refused(cli):
    Path("empty").mkdir()
    Path("card.md").write_text("# My model")
    start = "compare", model("2507")
    cli(*start, "--audio", SHORT).refused("nothing to compare")
    cli(*start, gguf("2602"), "--audio", SHORT).refused("another family")
    cli(*start, gguf("2507"), "--audio", "empty").refused("empty holds no recordings")
    cli(*start, gguf("2507"), "--audio", "absent.wav").refused("absent.wav", "No such file")
    cli(*start, gguf("2507"), "--audio", SHORT, "--max-wer", 5).refused("fraction")
    cli(*start, gguf("2507"), "--audio", SHORT, "--markdown", "card.md").refused("card.md exists")
    cli(*start, gguf("2507"), "--audio", SHORT, "--scheduler", "nonsense://").refused("No Dask scheduler")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    models = model("speaking-2507"), gguf("speaking-2507", "q8_0"), gguf("speaking-2507", "q4_0")
    monkeypatch.setenv("VOXGATE_CACHE", str(tmp_path / "cache"))
    return models


def report_of(cli, *arguments):
    result = cli("compare", *arguments, "--json", "r.json")
    return result.status, json.loads(Path("r.json").read_text())


@pytest.mark.parametrize("moment", ["voxgate.runtime.load", "voxgate.comparison.models.identities"])
def test_a_file_that_is_replaced_midway_leaves_nothing_wrong_in_the_cache(moment, own_cache, cli, monkeypatch):
    source, first, second = own_cache
    shutil.copy(first, "m.gguf")
    original = pkgutil.resolve_name(moment)

    def replacing_first(*arguments):
        if "m.gguf" in str(arguments):
            Path(shutil.copy(second, "new")).replace("m.gguf")
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(moment, replacing_first)
        cli("compare", source, "m.gguf", "--audio", SHORT).refused("m.gguf changed while")
    _, found = report_of(cli, source, first, second, "--audio", SHORT)
    finer, coarser = found["files"]
    assert finer["sha256"] == hashlib.sha256(first.read_bytes()).hexdigest() and finer["kl_mean"] < coarser["kl_mean"]


def test_a_damaged_file_fails_and_an_unfinished_run_leaves_no_result(cli, monkeypatch):
    right = model("speaking-2507"), gguf("speaking-2507"), "--audio", SHORT, "--markdown", "r.md", "--html", "r.html"
    Path("damaged.gguf").write_bytes(gguf("speaking-2507").read_bytes()[:-64] + bytes(64))
    status, found = report_of(cli, right[0], "damaged.gguf", *right[2:])
    assert (status, found["passed"], found["files"][0]["passed"], found["recommended"]) == (1, False, False, None)
    assert report_of(cli, *right)[1]["passed"]
    status, found = report_of(cli, "no such model", *right[1:])
    assert (status, found["passed"], found["recommended"]) == (2, False, None) and "no such model" in found["error"]
    assert "Recommended" not in Path("r.md").read_text() + Path("r.html").read_text()
    assert report_of(cli, *right)[1]["passed"]
    monkeypatch.setattr("voxgate.comparison.compare.compare", lambda _: sys.exit(143))
    assert not report_of(cli, *right)[1]["passed"]


def test_a_manifest_cuts_its_segments(cli):
    speech, pause = load_audio(SHORT), np.zeros(32000, np.float32)
    wav("talk.wav", np.concatenate([pause, speech, pause, speech, pause]))
    wav("whole.wav", speech)
    length = len(speech) / 16000
    spans = [("talk.wav", 2), ("talk.wav", 4 + length), ("talk.wav", 99)]
    lines = [{"audio_filepath": name, "offset": offset, "duration": length} for name, offset in spans]
    lines.append({"audio_filepath": "whole.wav", "duration": int(length)})
    Path("m.json").write_text("\n".join(json.dumps(line | {"text": clip_text("short")}) for line in lines))
    audio = "--audio", "talk.wav", "whole.wav", "--references", "m.json"
    _, found = report_of(cli, model("speaking-2602"), gguf("speaking-2602"), *audio)
    assert (found["clips"], found["segments"], found["reference_wer"]) == (3, 2, 0)
    assert found["seconds"] == pytest.approx(3 * length)
    assert found["unheard"] == ["talk.wav at 99 s: its offset is past the end of the recording, at 13.89 s"]


def test_voxgates_own_transcripts_are_no_references_until_someone_corrects_them(cli):
    arguments = model("speaking-2507"), gguf("speaking-2507"), "--audio", excerpts(Path("clips"), 2)
    assert cli("transcribe", gguf("speaking-2507"), "clips", "--output-dir", "clips").status == 0
    _, found = report_of(cli, *arguments)
    assert (found["reference_wer"], found["generated_references"]) == (None, ["0.txt", "1.txt"])
    Path("clips/1.txt").write_text("What was really said")
    _, found = report_of(cli, *arguments)
    assert (found["reference_files"], found["clips_without_reference"]) == (["1.txt"], ["0.wav"])


def test_every_recording_that_is_lost_or_damaged_is_in_the_report(cli, tmp_path):
    clips = awkward_folder(tmp_path)
    for n in range(5):
        (clips / f"empty{n}.wav").touch()
    (clips / "cut.wav").write_bytes(SHORT.read_bytes()[:50_000])
    for _ in ("cold", "warm"):
        status, found = report_of(cli, model("speaking-2602"), gguf("speaking-2602"), "--audio", clips)
        assert (status, found["clips"]) == (2, 4)
        lost = [reason.partition(":")[0] for reason in found["unheard"]]
        assert lost == ["dangling.wav", *(f"empty{n}.wav" for n in range(5)), "pipe.wav"]
        assert "cut short" in found["warnings"]["cut.wav"][0] and any("cut.wav: The audio" in n for n in found["notes"])


def test_a_card_states_the_request_and_holds_no_path_and_no_transcript(cli, tmp_path):
    for folder in (tmp_path / "x", tmp_path / "y"):
        (excerpts(folder, 1) / "broken.wav").write_text("?")
        shutil.copy(gguf("2507", "q4_0"), folder / "m.gguf")
    Path("x/metadata.csv").write_text(f"file,text\n0.wav,secret\n{tmp_path}/gone/7.wav,secret")
    files, audio = (tmp_path / "x/m.gguf", tmp_path / "y/m.gguf"), ("--audio", tmp_path / "x", tmp_path / "y")
    _, found = report_of(cli, model("2507"), *files, *audio, "--max-tokens", 24, "--markdown", "r.md")
    card = Path("r.md").read_text().replace("\\", "")
    assert "x/m.gguf" in card and "y/0.wav" in card and "with --max-tokens 24" in card and tmp_path.name not in card
    said = [words for run in found["files"][0]["worst_clips"][0]["runs"] if run[0] != run[1] for words in run if words]
    assert said and not any(repr(words[:40]) in card for words in said) and "secret" not in card
    out = cli("compare", model("2507"), gguf("2507"), "--audio", SHORT, "--max-tokens", 1).out
    assert "changes no word as far as --max-tokens let it be compared" in out
