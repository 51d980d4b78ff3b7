"""What the options of a conversion make of a checkpoint's labels, and which layout they choose."""

from dataclasses import replace

from voxgate.convert.checkpoint.card import language_codes
from voxgate.convert.checkpoint.opening import Checkpoint
from voxgate.convert.options import Build
from voxgate.errors import VoxgateError
from voxgate.files.layouts.layout import Layout
from voxgate.files.layouts.llama_cpp import LlamaCppLayout
from voxgate.files.layouts.transcribe_cpp import TranscribeCppLayout
from voxgate.model.family import Family


def labelled(build: Build, checkpoint: Checkpoint) -> Checkpoint:
    source, card = checkpoint.source, checkpoint.card
    if build.name is not None:
        if not build.name.strip(". ") or "/" in build.name:
            raise VoxgateError("--name becomes part of the file's name, so it cannot be empty or hold a slash.")
        source = replace(source, name=build.name)
    if build.license is not None:
        card = replace(card, license=build.license or None, license_name=None, license_link=None)
    if build.languages is not None:
        words = build.languages.replace(",", " ").split()
        if not words or not all(language_codes([word]) for word in words):
            raise VoxgateError(f"--languages takes codes, as in en,no; not {build.languages!r}.")
        card = replace(card, languages=language_codes(words))
    return replace(checkpoint, source=source, card=card)


def layout_for(build: Build, family: Family) -> Layout:
    if build.layout == LlamaCppLayout.name or (build.unpooled and not build.layout):
        return LlamaCppLayout(family, build.unpooled)
    if build.layout not in (None, TranscribeCppLayout.name):
        raise VoxgateError(f"--layout takes {TranscribeCppLayout.name} or {LlamaCppLayout.name}.")
    if build.unpooled:
        raise VoxgateError("--unpooled is a variant of llama.cpp's layout. transcribe.cpp never pools.")
    return TranscribeCppLayout(family)
