"""`generation_config.json`, which transformers obeys and a GGUF file does not carry."""

from collections.abc import Iterable
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.model.vocabulary import EOS
from voxgate.support.hub import GENERATION_CONFIG
from voxgate.support.settings import Settings
from voxgate.support.terminal import log

# Each with the values, other than none, that leave greedy decoding as it is.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "do_sample": (False,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "eos_token_id": (EOS, [EOS]),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "forced_decoder_ids": (),
    "suppress_tokens": (),
    "begin_suppress_tokens": (),
    "bad_words_ids": (),
    "sequence_bias": (),
    "stop_strings": (),
    "exponential_decay_length_penalty": (),
}


def warn_of_ignored(folders: Iterable[Path]) -> None:
    """Of the first such file in these folders."""
    path = next((path for folder in folders if (path := folder / GENERATION_CONFIG).exists()), None)
    if path is None:
        return
    try:
        settings = Settings.read(path)
    except VoxgateError as error:
        log.warning("%s It is not needed, and was left alone.", error)
        return
    if asked := [key for key, neutral in _NEUTRAL.items() if settings.get(key) not in (None, [], *neutral)]:
        log.warning("%s sets %s, which voxgate ignores: it decodes greedily.", path, ", ".join(asked))
