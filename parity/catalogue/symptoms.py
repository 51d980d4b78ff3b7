"""The faults that are in no stage: those of the rounding as a whole, of the tap, and those of the ids and the text."""

from voxgate.parity.replay import KnownFault

# fmt: off
COARSER = KnownFault("rounding-coarser", "Compute as precisely as declared, or declare the port's arithmetic.")
WRONG_TAP = KnownFault("tap-wrong-tensor", "The port is right here. Have its tap take the tensor that the gate names.")
WRONG_STEP = KnownFault("tap-wrong-step", "The port is right here. Dump one vector for each token that it chooses, and "
                        "none for an earlier part of the prompt.", needs="dumped tokens")
NO_BEGIN_AUDIO = KnownFault("prompt-begin-audio-missing", "Put [BEGIN_AUDIO] before the audio placeholders.")
TEMPLATE = KnownFault("prompt-wrong-template",
                      "Follow the audio with [/INST] lang:xx [TRANSCRIBE], or with the instruction and [/INST].")
NO_LANGUAGE = KnownFault("prompt-language-missing", "Put lang:xx into the prompt if a language is given.",
                         needs="a language")
WRONG_LANGUAGE = KnownFault("prompt-wrong-language", "Put the language that was asked for into the prompt, or none.")
WRONG_INSTRUCTION = KnownFault("prompt-wrong-instruction", "Put only the text that was asked for into the prompt.")
ONE_SHORT = KnownFault("prompt-one-short", "The Realtime prompt is BOS and then 32 + delay pads.")
TOKENISED = KnownFault("prompt-tokenised-differently", "Split text by tekken's pattern, then merge by rank.",
                       needs="digits, capitals or double spaces in the prompt")
NOT_ARGMAX = KnownFault("tokens-not-argmax", "Decode greedily: turn off sampling and any repetition penalty.",
                        needs="dumped logits for that step")
REPEAT_GUARD = KnownFault("tokens-repeat-guard", "Do not stop at repeated tokens: speech repeats too.",
                          needs="output that repeats")
CONTROL_IDS = KnownFault("text-control-ids",
                         "Leave ids below 1000 out of a Realtime text. A 2507 text may spell out all or none.",
                         needs="a control id in the output")
SPLIT = KnownFault("text-split-characters", "Join the tokens' bytes before decoding them as UTF-8.",
                   needs="a character split across tokens")
# fmt: on
OF_SYMBOLS = [NO_BEGIN_AUDIO, TEMPLATE, NO_LANGUAGE, WRONG_LANGUAGE, WRONG_INSTRUCTION, ONE_SHORT, TOKENISED]
OF_SYMBOLS += [NOT_ARGMAX, REPEAT_GUARD, CONTROL_IDS, SPLIT]
