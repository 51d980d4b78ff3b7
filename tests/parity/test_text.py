"""What a port's text may do with control ids and with an unfinished character."""

from types import SimpleNamespace

import pytest

from tests.helpers import accepted_by, as_a_ports, checked, dumped, faults_of, keep_gates, model
from voxgate.files.dumps import Dump
from voxgate.model.vocabulary import CONTROL_TOKENS, EOS
from voxgate.parity.measure.port_text import PortText
from voxgate.parity.reference.prompts import Prompter
from voxgate.request import Request


def with_text(name, folder, request, with_ids, spell):
    """The check of the runtime's dump, with `spell(prompter, tokens)` as its text."""
    tokens = Dump(as_a_ports(dumped(name, folder, request=request))).read("tokens").astype(int).tolist()
    keep_gates(folder, "proj.out", "dec.logits_raw", *["tokens"] * with_ids)
    (folder / "text.txt").write_bytes(spell(Prompter(model(name) / "tekken.json"), tokens).encode())
    return checked(name, candidate=folder, request=request, screen=False)


def spelled_out(prompter, tokens, most=None):
    controls = [n for n, token in enumerate(tokens) if token < CONTROL_TOKENS][:most]
    assert controls
    names = {n: prompter.tokenizer.id_to_piece(tokens[n]).encode() for n in controls}
    return b"".join(names.get(n) or prompter.piece(token) for n, token in enumerate(tokens)).decode(errors="replace")


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize(("name", "cap"), [("2507", 24), ("speaking-2507", None)], ids=["stray ids", "EOS"])
def test_any_2507_port_may_spell_out_control_ids(name, cap, with_ids, tmp_path):
    report = with_text(name, tmp_path, Request(max_tokens=cap), with_ids, spelled_out)
    assert report.passed and accepted_by(report) == ["control-ids-kept"]


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_realtime_port_may_not_spell_out_even_one(with_ids, tmp_path):
    report = with_text("speaking-2602", tmp_path, Request(), with_ids, lambda *given: spelled_out(*given, most=1))
    assert faults_of(report) == [("text", "text-control-ids" if with_ids else None)]


@pytest.fixture(scope="module")
def cap_inside_a_character(tmp_path_factory):
    folder = dumped("speaking-2507", tmp_path_factory.mktemp("whole"), request=Request())
    tokens, prompter = (
        Dump(folder).read("tokens").astype(int).tolist(),
        Prompter(model("speaking-2507") / "tekken.json"),
    )
    assert tokens[-1] == EOS
    return next(count for count in range(len(tokens)) if prompter.text(tokens[:count]).endswith("\ufffd"))


ENDINGS = {
    "its bytes held back": (lambda prompter, tokens: prompter.text(tokens).rstrip("\ufffd"), True),
    "its token held back": (lambda prompter, tokens: prompter.text(tokens[:-1]), True),
    "a letter lost too": (lambda prompter, tokens: prompter.text(tokens).rstrip("\ufffd ")[:-1], False),
}


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_unfinished_character_at_the_cap(ending, with_ids, cap_inside_a_character, tmp_path):
    spell, is_right = ENDINGS[ending]
    report = with_text("speaking-2507", tmp_path, Request(max_tokens=cap_inside_a_character), with_ids, spell)
    assert (report.passed, "character-held-back" in accepted_by(report)) == (is_right, is_right)


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_text_may_not_spell_an_eos_that_was_never_generated(with_ids, tmp_path):
    def spell(prompter, tokens):
        return prompter.text(tokens) + "</s>"

    assert with_text("speaking-2507", tmp_path, Request(max_tokens=5), with_ids, spell).first_failure == "text"


def test_a_search_follows_several_tokens_that_are_held_back():
    pieces = {1000: b"Hi", 1001: b" a\xe3", 1002: b"\x81"}
    text = PortText(SimpleNamespace(piece=pieces.get), "Hi", False, False, (3,), eos_must_end=True)
    assert text.goes_on_after([1000, 1001], b"Hi a\xe3") and text.is_ended_by([1000, 1001, 1002], b"Hi a\xe3\x81")
