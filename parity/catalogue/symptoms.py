"""The faults that are in no stage: those of the rounding as a whole, and those of the ids and the text."""

from voxgate.parity.replay import KnownFault

# fmt: off
COARSER = KnownFault("rounding-coarser", "Compute as precisely as declared, or declare the port's arithmetic.")
NO_BEGIN_AUDIO = KnownFault("prompt-begin-audio-missing", "Put [BEGIN_AUDIO] before the audio placeholders.")
TEMPLATE = KnownFault("prompt-wrong-template",
                      "Follow the audio with [/INST] lang:xx [TRANSCRIBE], or with the instruction and [/INST].")
ONE_SHORT = KnownFault("prompt-one-short", "The Realtime prompt is BOS and then 32 + delay pads.")
TOKENISED = KnownFault("prompt-tokenised-differently", "Split text by tekken's pattern, then merge by rank.",
                       needs="digits, capitals or double spaces in the prompt")
NOT_ARGMAX = KnownFault("tokens-not-argmax", "Decode greedily: turn off sampling and any repetition penalty.",
                        needs="dumped logits for that step")
REPEAT_GUARD = KnownFault("tokens-repeat-guard", "Do not stop at repeated tokens: speech repeats too.",
                          needs="output that repeats")
CONTROL_IDS = KnownFault("text-control-ids", "Leave ids below 1000 out of the text.",
                         needs="a control id in the output")
SPLIT = KnownFault("text-split-characters", "Join the tokens' bytes before decoding them as UTF-8.",
                   needs="a character split across tokens")
# fmt: on
OF_SYMBOLS = [NO_BEGIN_AUDIO, TEMPLATE, ONE_SHORT, TOKENISED, NOT_ARGMAX, REPEAT_GUARD, CONTROL_IDS, SPLIT]
