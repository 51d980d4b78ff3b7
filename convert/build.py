"""The options of a conversion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from voxgate.convert.checkpoint.card import language_codes
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.errors import VoxgateError
from voxgate.files.layouts.layout import Layout
from voxgate.files.layouts.llama_cpp import LlamaCppLayout
from voxgate.files.layouts.transcribe_cpp import TranscribeCppLayout
from voxgate.model.family import Family


@dataclass(frozen=True)
class Build:
    """How to turn a checkpoint into a file."""

    type: str = "auto"
    type_for: Sequence[str] = ()  # PATTERN=TYPE
    lora: str | None = None
    base: str | None = None
    layout: str | None = None  # by default transcribe.cpp's, or llama.cpp's if unpooled
    unpooled: bool = False
    name: str | None = None  # these three in place of what the source and its model card say
    license: str | None = None
    languages: str | None = None  # as in "nb,nn"

    def labelled(self, checkpoint: Checkpoint) -> Checkpoint:
        source, card = checkpoint.source, checkpoint.card
        if self.name is not None:
            if not self.name.strip(". ") or "/" in self.name:
                raise VoxgateError("--name becomes part of the file's name, so it cannot be empty or hold a slash.")
            source = replace(source, name=self.name)
        if self.license is not None:
            card = replace(card, license=self.license or None, license_name=None, license_link=None)
        if self.languages is not None:
            words = self.languages.replace(",", " ").split()
            if not words or not all(language_codes([word]) for word in words):
                raise VoxgateError(f"--languages takes codes, as in en,no; not {self.languages!r}.")
            card = replace(card, languages=language_codes(words))
        return replace(checkpoint, source=source, card=card)

    def layout_for(self, family: Family) -> Layout:
        if self.layout == LlamaCppLayout.name or (self.unpooled and not self.layout):
            return LlamaCppLayout(family, self.unpooled)
        if self.layout not in (None, TranscribeCppLayout.name):
            raise VoxgateError(f"--layout takes {TranscribeCppLayout.name} or {LlamaCppLayout.name}.")
        if self.unpooled:
            raise VoxgateError("--unpooled is a variant of llama.cpp's layout. transcribe.cpp never pools.")
        return TranscribeCppLayout(family)
