"""A checkpoint in any layout, checked from its headers and seen under the catalog's names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxgate.convert.checkpoint import generation, lora, naming, source_config
from voxgate.convert.checkpoint.card import MISTRALS, Card, read_card
from voxgate.convert.checkpoint.tensors import SourceTensor, computed, was_saved_by_mlx
from voxgate.errors import VoxgateError, some
from voxgate.files.gguf_file import row_slices
from voxgate.model import tables
from voxgate.model.catalog import EMBEDDING, HEAD, HF_HEAD, catalog
from voxgate.model.hparams import Hyperparameters
from voxgate.support.hub import ADAPTER_CONFIG, PUBLISHED, CheckpointFiles, Source, run_folder
from voxgate.support.settings import Settings
from voxgate.support.terminal import log


@dataclass(frozen=True)
class Checkpoint:
    source: Source  # of the adapter, if there is one
    base: Source | None  # what the adapter was merged onto
    files: CheckpointFiles
    hp: Hyperparameters
    tekken: Settings
    tensors: dict[str, SourceTensor]
    card: Card

    @property
    def missing_bytes(self) -> int | None:
        """How much is still to be downloaded. None if the weights themselves were opened, and not only headers."""
        sizes = [one.missing_bytes for one in (self.source, self.base) if one and one.missing_bytes is not None]
        return sum(sizes) if sizes else None

    @classmethod
    def open(cls, source: Source, adapter: Source | None = None, base: Source | None = None) -> "Checkpoint":
        """`base` supplies the tokenizer and frontend settings that `source` lacks."""
        try:
            return cls._open(source, adapter, base)
        except VoxgateError as error:
            if not any(map(was_saved_by_mlx, filter(Path.is_file, source.folder.glob("*.safetensors")))):
                raise
            raise VoxgateError(
                f"{source.folder} holds weights that were converted for MLX, which has names and shapes of its own. "
                "Bring the BF16, F16 or F32 checkpoint that they were made from, and give them to `check` as --weights."
            ) from error

    @classmethod
    def _open(cls, source: Source, adapter: Source | None, base: Source | None) -> "Checkpoint":
        files = _find_files(source, adapter, base)
        config, tekken = Settings.read(files.config), Settings.read(files.tekken)
        if files.frontend:
            hp = source_config.from_hf(config, source_config.frontend_settings(files.frontend), tekken)
        else:
            hp = source_config.from_native(config, tekken)
        _check_vocabulary_size(tekken, config, hp)
        generation.warn_of_ignored(_homes(adapter, source))
        entries = catalog(hp)
        tensors = naming.gather(files.weights, entries, files.native)
        if EMBEDDING in tensors:
            _settle_head(tensors, config, hp)
        missing = []
        for entry in entries:
            stored_name = entry.native if files.native else entry.hf
            if stored_name is None:
                tensors[entry.name] = computed(tables.table(entry.name, hp))
            elif entry.name not in tensors:
                missing.append(stored_name)
        if missing:
            raise VoxgateError(
                f"{source.folder} is missing the tensor {some(missing)}. Save or fetch the checkpoint again."
            )
        if adapter:
            tensors = lora.apply_adapter(adapter.folder, tensors, entries)
        if hp.family.tied_head and _differ(tensors.pop(HEAD), tensors[EMBEDDING]):
            raise _untied(adapter, source)
        return cls(adapter or source, source if adapter else None, files, hp, tekken, tensors, _card(adapter, source))


def _homes(*sources: Source | None) -> Iterator[Path]:
    """Where to look for a tokenizer and frontend settings. A trainer saves them beside its checkpoints."""
    for source in filter(None, sources):
        yield from dict.fromkeys([source.folder, run_folder(source.folder)])


def _card(adapter: Source | None, source: Source) -> Card:
    """An adapter keeps its model's languages unless it names others. Its licence is its own affair."""
    card = MISTRALS if source.repo in PUBLISHED else read_card(_homes(source))
    if not adapter:
        return card
    own = read_card(_homes(adapter))
    bases = (source.repo,) if source.repo else own.base_models
    return replace(own, base_models=bases, languages=own.languages or card.languages)


def _find_files(source: Source, adapter: Source | None, base: Source | None) -> CheckpointFiles:
    folder = source.folder
    if adapter and not (adapter.folder / ADAPTER_CONFIG).exists():
        raise VoxgateError(f"{adapter.folder} has no {ADAPTER_CONFIG}, so it is no LoRA adapter.")
    native = source.native or naming.is_native(folder)
    config = folder / ("params.json" if native else "config.json")
    if config.exists():
        source_config.family_of(Settings.read(config))  # before anything that another kind of model would lack
    weights = [folder / naming.CONSOLIDATED] if native else naming.hf_shards(folder)
    if not weights:
        raise naming.no_weights(folder)
    if not config.exists():
        raise VoxgateError(f"{folder} has no {config.name}. Copy it from the model that these weights came from.")
    if (folder / naming.CONSOLIDATED).exists() and not native:
        log.info("Using the Hugging Face weights, not %s.", naming.CONSOLIDATED)

    def first(*names: str) -> Path:
        for home in _homes(adapter, source, base):
            for name in names:
                if (home / name).exists() and (name != "processor_config.json" or _has_frontend(home / name)):
                    return home / name
        raise VoxgateError(f"{folder} has no {' or '.join(names)}. Name the model that it came from with --base.")

    tekken = first("tekken.json")
    frontend = None if native else first("processor_config.json", "preprocessor_config.json")
    return CheckpointFiles(config, tuple(weights), tekken, frontend, adapter.folder if adapter else None)


def _has_frontend(processor_config: Path) -> bool:
    return "feature_extractor" in Settings.read(processor_config).values


def _check_vocabulary_size(tekken: Settings, config: Settings, hp: Hyperparameters) -> None:
    if (size := tekken.section("config").size("default_vocab_size")) != hp.vocab:
        raise VoxgateError(f"The vocabulary sizes disagree: {tekken.file} has {size} tokens, {config.file} {hp.vocab}.")


def _differ(one: SourceTensor, other: SourceTensor) -> bool:
    if one is other or not (one.has_data and other.has_data):
        return False
    return any(
        not np.array_equal(one.rows(*rows).astype(np.float32), other.rows(*rows).astype(np.float32), equal_nan=True)
        for rows in row_slices(one.shape)
    )


def _settle_head(tensors: dict[str, SourceTensor], config: Settings, hp: Hyperparameters) -> None:
    """Hold the tie flags against the tensors. A tied model gets its embedding as its head."""
    text_flag = config.values.get("text_config", {}).get("tie_word_embeddings")
    stated = (text_flag, config.get("tie_word_embeddings"), config.get("tied_embeddings"))
    flags = [bool(flag) for flag in stated if flag is not None] or [hp.family.tied_head]
    if HEAD not in tensors and not any(flags):
        raise VoxgateError(
            f"{config.file} says that the head is not tied (tie_word_embeddings), but lm_head.weight is missing."
        )
    if HEAD in tensors and all(flags) and _differ(tensors[HEAD], tensors[EMBEDDING]):
        raise VoxgateError(
            f"{config.file} says that the head is tied (tie_word_embeddings), but {tensors[HEAD].name} differs "
            "from the token embedding. Correct whichever is wrong."
        )
    # An adapter that replaces the embedding leaves this head on the old weights, as peft does.
    tensors.setdefault(HEAD, tensors[EMBEDDING])


def _untied(adapter: Source | None, source: Source) -> VoxgateError:
    one_tensor = "but a Realtime GGUF has one tensor for both"
    if adapter:
        return VoxgateError(
            f"With the adapter in {adapter.folder}, the head differs from the token embedding, {one_tensor}. "
            "Fine-tune with ensure_weight_tying on."
        )
    return VoxgateError(
        f"In {source.folder}, {HF_HEAD} differs from the token embedding, {one_tensor}. "
        "Fine-tune with tie_word_embeddings on."
    )
