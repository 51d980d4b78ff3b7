"""The faults that no stage can replay, recognised from shapes, ids and text."""

import re
from collections.abc import Callable

from voxgate.model.gates import MEL
from voxgate.model.hparams import HOP, LEFT_PAD_TOKENS, TOKEN_SAMPLES
from voxgate.model.vocabulary import AUDIO as PLACEHOLDER
from voxgate.model.vocabulary import BEGIN_AUDIO, CONTROL_TOKENS
from voxgate.parity.faults.catalogue import REPLAYED, Fault
from voxgate.parity.reference.model import AUDIO, Case

RECOGNISED = [
    Fault("mel-last-frame-kept", "Drop the last STFT frame."),
    Fault("padding-left-missing", "Put 32 tokens of silence before the audio."),
    Fault("padding-right-missing", "Fill the last token with silence, then add delay + 11 tokens of it."),
    Fault("stem-both-stride-2", "Only the second convolution has stride 2."),
    Fault("proj-pooled", "Stack four frames into a token; do not pool them as well."),
    Fault("prompt-begin-audio-missing", "Put [BEGIN_AUDIO] before the audio placeholders."),
    Fault(
        "prompt-wrong-template",
        "Follow the audio with [/INST] lang:xx [TRANSCRIBE], or with the instruction and [/INST].",
    ),
    Fault("prompt-one-short", "The Realtime prompt is BOS and then 32 + delay pads."),
    Fault(
        "prompt-tokenised-differently",
        "Split text by tekken's pattern, then merge by rank.",
        needs="digits, case, double spaces",
    ),
    Fault("text-control-ids", "Leave ids below 1000 out of the text.", needs="a control id in the output"),
    Fault(
        "text-split-characters",
        "Join the tokens' bytes before decoding them as UTF-8.",
        needs="a character split across tokens",
    ),
]
FAULTS = {fault.id: fault for fault in [*REPLAYED, *RECOGNISED]}


def _first(symptoms: dict[str, Callable[[], object]]) -> list[str]:
    return next(([FAULTS[name].id] for name, shows in symptoms.items() if shows()), [])


def of_shape(case: Case, gate: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> list[str]:
    if gate == MEL and found == wanted[::-1]:
        return ["mel-axes-swapped"]
    if gate == MEL:
        found, wanted = found[::-1], wanted[::-1]
    if len(found) != 2 or found[1:] != wanted[1:]:
        return []
    rows, left, heard = found[0], LEFT_PAD_TOKENS * TOKEN_SAMPLES // HOP, len(case.samples)
    realtime_mel = gate == MEL and case.hp.family.streams
    return _first(
        {
            "mel-last-frame-kept": lambda: gate == MEL and rows == wanted[0] + 1,
            "padding-left-missing": lambda: realtime_mel and rows == wanted[0] - left,
            "padding-right-missing": lambda: realtime_mel and abs((rows - left) * HOP - heard) < TOKEN_SAMPLES,
            "stem-both-stride-2": lambda: gate == "enc.embedder.out" and rows == wanted[0] // 2,
            "proj-pooled": lambda: gate == AUDIO and rows in (wanted[0] // 2, 187 * wanted[0] // 375),
        }
    )


def of_prompt(case: Case, found: list[int]) -> list[str]:
    def outline(ids: list[int]) -> list[int | str]:
        """The control ids, with each run of text as the text itself."""
        marked = re.findall(r"c|t+", "".join("c" if token < CONTROL_TOKENS else "t" for token in ids))
        tokens = iter(ids)
        runs = ([next(tokens) for _ in run] for run in marked)
        return [run[0] if run[0] < CONTROL_TOKENS else case.reference.prompter.text(run) for run in runs]

    wanted = case.prompt
    if case.hp.family.streams:
        return _first({"prompt-one-short": lambda: found == wanted[:-1]})
    audio_end = wanted.index(PLACEHOLDER) + case.audio_tokens
    controls = [[token for token in ids if token < CONTROL_TOKENS] for ids in (found, wanted)]
    same_audio = found[:audio_end] == wanted[:audio_end] and found.count(PLACEHOLDER) == case.audio_tokens
    return _first(
        {
            "prompt-begin-audio-missing": lambda: found == [token for token in wanted if token != BEGIN_AUDIO],
            "prompt-tokenised-differently": lambda: outline(found) == outline(wanted),
            "prompt-wrong-template": lambda: same_audio and controls[0] != controls[1],
        }
    )


def of_text(case: Case, tokens: list[int], found: str) -> list[str]:
    prompter = case.reference.prompter
    controls = {prompter.tokenizer.id_to_piece(token) for token in tokens if token < CONTROL_TOKENS}
    return _first(
        {
            "text-split-characters": lambda: found == "".join(prompter.text([token]) for token in tokens).strip(),
            "text-control-ids": lambda: any(name in found and name not in prompter.text(tokens) for name in controls),
        }
    )
