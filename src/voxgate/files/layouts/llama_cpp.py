"""llama.cpp's layout: a text model, and an mmproj with the audio side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxgate.errors import VoxgateError
from voxgate.files import stamps
from voxgate.files.ggml import FLOATS, TensorType
from voxgate.files.gguf_file import GgufFile, Keys, TensorInfo
from voxgate.files.gguf_package import constants
from voxgate.files.layouts import llama_cpp_keys as keys
from voxgate.files.layouts.layout import Holder, Layout, Place
from voxgate.files.layouts.llama_cpp_names import AFTER_AUDIO, BEFORE_AUDIO, stored_name
from voxgate.model.catalog import Entry, Role, catalog
from voxgate.model.family import CHUNKED, REALTIME, Family
from voxgate.model.gates import FUSED, PROJECTED
from voxgate.model.hparams import CHUNK_FRAMES, FRAMES_PER_TOKEN, Hyperparameters
from voxgate.model.vocabulary import BEGIN_AUDIO, END_INST
from voxgate.support.settings import Settings

MMPROJ_ARCHITECTURE = constants.MODEL_ARCH_NAMES[constants.MODEL_ARCH.MMPROJ]
_TEMPLATE = Path(__file__).with_name("llama_cpp_template.jinja")


def _chat_template(unpooled: bool) -> str:
    """The unpooled projector puts [/INST] after the audio by itself."""
    setting = "{%- set projector_ends_the_audio = " + str(unpooled).lower() + " -%}\n"
    return setting + _TEMPLATE.read_text(encoding="utf-8")


def _pooling_aborts(width: int) -> bool:
    """llama.cpp pads the pooled frames with a bit mask that suits powers of two, and then insists on 187 tokens."""
    values, stacked = CHUNK_FRAMES // 2 * width, FRAMES_PER_TOKEN * width
    padded = (values + stacked - 1) & ~(stacked - 1)
    return padded // stacked != CHUNK_FRAMES // 2 // FRAMES_PER_TOKEN


@dataclass(frozen=True)
class LlamaCppLayout(Layout):
    family: Family
    unpooled: bool = False  # as another model's projector, which happens to compute what Voxtral's should
    name = "llama.cpp"
    holders = (Holder.MAIN, Holder.MMPROJ)
    convolution_types = FLOATS

    @classmethod
    def of(cls, text: GgufFile, mmproj: GgufFile) -> "LlamaCppLayout | None":
        """If the two can be the halves of one model."""
        projector = str(mmproj.keys.get(Keys.Clip.PROJECTOR_TYPE))
        for layout in (cls(CHUNKED), cls(CHUNKED, unpooled=True), cls(REALTIME)):
            width = text.keys.get(Keys.LLM.EMBEDDING_LENGTH.format(arch=layout.architecture(Holder.MAIN)))
            fits = type(width) is int and str(width) == str(mmproj.keys.get(Keys.ClipAudio.PROJECTION_DIM))
            if fits and projector == layout.projector:
                return layout
        return None

    @property
    def tag(self) -> str:
        return "-llama.cpp" + "-unpooled" * self.unpooled

    @property
    def projector(self) -> str:
        if self.family.streams:
            return "voxtral_rt"
        return constants.VisionProjectorType.GLMA if self.unpooled else constants.VisionProjectorType.VOXTRAL

    def convolution_type(self, matrix_type: str) -> str:
        return "F16"  # llama.cpp aborts on any other

    def architecture(self, holder: Holder) -> str:
        return MMPROJ_ARCHITECTURE if holder is Holder.MMPROJ else keys.text_architecture(self.family)

    def _place(self, entry: Entry) -> Place:
        holder = Holder.MMPROJ if entry.is_audio else Holder.MAIN
        is_convolution_bias = entry.name.startswith("enc.conv.") and entry.role is Role.FLOAT
        shape = (*entry.shape, 1) if is_convolution_bias else entry.shape
        return Place(entry, stored_name(entry.name, self.unpooled), shape, holder, entry.rope_head)

    def _for_the_other_projector(self, hp: Hyperparameters) -> Iterator[Place]:
        shape = (hp.decoder.width,)
        for layer in (1, 2):
            yield self._place(Entry(f"proj.linear_{layer}.bias", None, None, shape, Role.FLOAT, PROJECTED))
        for name, token in ((BEFORE_AUDIO, BEGIN_AUDIO), (AFTER_AUDIO, END_INST)):
            yield Place(Entry(name, None, None, shape, Role.FLOAT, FUSED), name, shape, Holder.MMPROJ, token=token)

    def places(self, hp: Hyperparameters) -> list[Place]:
        """llama.cpp computes the filterbank, the window and the time frequencies."""
        places = [self._place(entry) for entry in catalog(hp) if entry.hf]
        return [*places, *self._for_the_other_projector(hp)] if self.unpooled else places

    def model_keys(self, hp: Hyperparameters, holder: Holder) -> dict[str, Any]:
        if holder is Holder.MAIN:
            return keys.text_keys(hp)
        return {Keys.Clip.PROJECTOR_TYPE: self.projector, **keys.audio_keys(hp)}

    def labels(self, name: str, holder: Holder, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
        return {
            Keys.General.TYPE: constants.GGUFType.MODEL if holder is Holder.MAIN else constants.GGUFType.MMPROJ,
            Keys.General.QUANTIZATION_VERSION: constants.GGML_QUANT_VERSION,
            Keys.Tokenizer.CHAT_TEMPLATE: _chat_template(self.unpooled) if holder is Holder.MAIN else None,
            stamps.TABLE_KEY: stamps.table_digest(tensors),
        }

    def stated_keys(self, file: GgufFile) -> dict[str, Any]:
        keys.require_plain_attention(self.family, Settings(file.keys, file.path))
        return keys.assumed_text_keys(self.family) | file.keys

    def hyperparameters(self, files: Mapping[Holder, GgufFile]) -> Hyperparameters:
        text, audio = (Settings(self.stated_keys(files[holder]), files[holder].path) for holder in self.holders)
        return keys.from_keys(self.family, text, audio)

    def require_runnable(self, hp: Hyperparameters, types: Mapping[str, TensorType]) -> None:
        if self.family.streams and self.unpooled:
            raise VoxgateError("llama.cpp does not pool a Realtime model's frames. Drop --unpooled.")
        if not (self.family.streams or self.unpooled) and _pooling_aborts(hp.encoder.width):
            raise VoxgateError(
                f"llama.cpp's Voxtral projector aborts on an encoder of width {hp.encoder.width}. "
                "Add --unpooled, or use a width such as 160 (the fixture llama-2507) or the published 1280."
            )
        if fixed := self.unstated(hp):
            raise VoxgateError(f"{fixed[0]}. Use transcribe.cpp's layout.")

    def unstated(self, hp: Hyperparameters) -> list[str]:
        if not self.family.streams:
            return []
        settings = {
            "the encoder's RoPE theta": (hp.encoder.rope_theta, keys.ENCODER_THETA),
            "the mel's maximum": (hp.mel_max, keys.MEL_MAX),
            "the encoder's number of KV heads": (hp.encoder.kv_heads, hp.encoder.heads),
        }
        return [
            f"llama.cpp has no key for {name}, and takes {fixed:g} where the model has {own:g}"
            for name, (own, fixed) in settings.items()
            if own != fixed
        ]

    def departures(self) -> tuple[str, ...]:
        if self.family.streams:
            return ("llama.cpp ignores the decoder's sliding window, so it departs from the reference past that.",)
        surplus = "Some builds of llama.cpp also add a surplus chunk of silence."
        if self.unpooled:
            seams = "its command line puts [/INST][BEGIN_AUDIO] between 30 s chunks, and any instruction after [/INST]"
            return f"llama.cpp computes this projector as the reference does, but {seams}.", surplus
        return (
            "llama.cpp averages pairs of encoder frames, so the model hears 187 tokens a chunk in place of 375. "
            "--unpooled writes files on which it does not.",
            surplus,
        )
