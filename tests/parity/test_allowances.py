"""`--allow` accepts what it names, shows what it accepted, and nothing else."""

import pytest

from tests.helpers import SHORT, EditedGguf, checked, dumped, faults_of, gguf, keep_gates, model, rewritten
from tests.planted import planted_dump
from voxgate.parity.allowances import Allowances
from voxgate.parity.reference.prompts import Prompter
from voxgate.parity.report import summary
from voxgate.parity.result import Fault
from voxgate.request import Request

END_OF_INSTRUCTION, TRANSCRIBE = 4, 34


def test_a_value_is_shown_and_can_be_required(cli, tmp_path):
    (file := EditedGguf(gguf("2507")).as_another_tools()).set("decoder.rms_norm_eps", 0.1)
    planted_dump("2507", tmp_path / "dump", file=file.write(tmp_path / "eps.gguf"))
    arguments = "check", model("2507"), "--candidate", "dump", "--audio", SHORT, "--gate", "dec.block.0", "--allow"
    results = [cli(*arguments, entry) for entry in ("dec-norm-eps", "dec-norm-eps=0.1", "dec-norm-eps=1e-6")]
    assert [result.status for result in results] == [0, 0, 1]
    assert all("dec-norm-eps (0.1)." in result.out for result in results)
    cli(*arguments, "dec-norm-eps=").refused("has no value")


@pytest.mark.parametrize(
    ("details", "right", "wrong"),
    [
        ({"value": 1.01e-6, "right_value": 1e-5}, "1e-6", "1.2e-6"),
        ({"value": 1.01, "right_value": 1}, "1.01", "1.02"),
        ({"value": 0.0, "right_value": 1e-5}, "0", "1e-9"),
        ({"value": 751}, "751", "752"),
        ({"value": "de"}, "de", "d*"),
        ({"weights": ("enc.blocks.3.attn.q.bias",)}, "enc.blocks.*.attn.q.bias", "enc.blocks.*.attn.v.bias"),
    ],
)
def test_a_value_covers_only_itself(details, right, wrong):
    fault = Fault("gate", "It is off.", ("id",), **details)
    entries = "id", f"id={right}", f"i*={right}", f"id={wrong}", f"other={right}", "id=inf"
    assert [Allowances([entry]).cover(fault) for entry in entries] == [True] * 3 + [False] * 3


PROMPTS = {  # what follows the audio, in place of [/INST] lang:en [TRANSCRIBE]
    (END_OF_INSTRUCTION, "lang:en"): ["prompt-wrong-template"],
    ("lang:en", END_OF_INSTRUCTION, TRANSCRIBE): ["prompt-wrong-template"],
    (END_OF_INSTRUCTION, "lang:de", TRANSCRIBE): ["prompt-wrong-language"],
    (END_OF_INSTRUCTION, "lang:de"): ["prompt-wrong-template", "prompt-wrong-language"],
    (END_OF_INSTRUCTION, TRANSCRIBE): ["prompt-language-missing"],
    ("Translate.", END_OF_INSTRUCTION): ["prompt-wrong-template", "prompt-wrong-instruction"],
}


@pytest.mark.parametrize("ending", PROMPTS, ids=str)
def test_each_mistake_in_a_prompt_has_its_own_id(ending, tmp_path):
    def judged(*allow):
        return checked("2507", candidate=tmp_path, request=request, gate=["prompt.ids"], allow=allow)

    request, encode = Request(language="en", max_tokens=1), Prompter(model("2507") / "tekken.json").tokenizer.encode
    ids = [id for part in ending for id in (encode(part, False, False) if isinstance(part, str) else [part])]
    keep_gates(dumped("2507", tmp_path, request=request), "prompt.ids")
    rewritten("prompt.ids", lambda prompt: [*prompt[: 3 + 375], *ids])(tmp_path)
    assert [cause for _, cause in faults_of(judged())] == PROMPTS[ending]
    assert judged("prompt-wrong-template").passed == (PROMPTS[ending] == ["prompt-wrong-template"])
    if "lang:de" in ending:
        assert not judged("prompt-wrong-template", "prompt-wrong-language=fr").passed
        allowed = judged("prompt-wrong-template", "prompt-wrong-language=de")
        assert allowed.passed and "prompt-wrong-language ('de')" in " ".join(summary.remarks(allowed))
