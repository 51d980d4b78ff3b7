"""The two Voxtral families, and all that differs between them but sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    architecture: str  # its name in config.json and in GGUF
    label: str
    # Whether it adds 80 ms of audio to every position and gives one token for each, at a delay that conditions
    # the decoder. If not, it reads 30 s chunks as part of its prompt, and then answers up to an EOS.
    streams: bool
    whisper_encoder: bool  # LayerNorm, GELU and a table of positions, in place of RMSNorm, SwiGLU and RoPE
    tied_head: bool
    controls: tuple[str, ...]  # the fields of a request that only this family takes
    languages: tuple[str, ...]

    @property
    def translates(self) -> bool:
        return "translate" in self.controls


CHUNKED = Family(
    "voxtral",
    "2507",
    streams=False,
    whisper_encoder=True,
    tied_head=False,
    controls=("language", "translate", "target_language", "prompt"),
    languages=("en", "fr", "de", "es", "it", "pt", "nl", "hi"),
)
REALTIME = Family(
    "voxtral_realtime",
    "Realtime",
    streams=True,
    whisper_encoder=False,
    tied_head=True,
    controls=("stream", "delay_ms"),
    languages=("en", "fr", "es", "de", "ru", "zh", "ja", "it", "pt", "nl", "ar", "hi", "ko"),
)
FAMILIES = {family.architecture: family for family in (CHUNKED, REALTIME)}
