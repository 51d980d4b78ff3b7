"""Which files hold a checkpoint's weights, and which catalog tensor each stored name means."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from voxgate.convert.checkpoint.tensors import FETCH_AGAIN, SourceTensor, read_safetensors
from voxgate.errors import VoxgateError, some
from voxgate.model.catalog import EMBEDDING, HEAD, HF_HEAD, NATIVE_HEAD, Entry
from voxgate.model.rope_rows import halves_from_pairs
from voxgate.support.settings import Settings

CONSOLIDATED, INDEX = "consolidated.safetensors", "model.safetensors.index.json"


def _indexed_shards(folder: Path) -> list[Path]:
    names = sorted({str(name) for name in Settings.read(folder / INDEX).typed("weight_map", dict).values()})
    for name in names:
        if not re.fullmatch(r"[^/\\:\x00]{1,200}\.safetensors", name):
            raise VoxgateError(
                f"{folder / INDEX} names {name[:200]}, which is no safetensors shard inside that folder."
            )
        if not (folder / name).exists():
            raise VoxgateError(f"{folder / name} is named in {INDEX} but absent. {FETCH_AGAIN}")
    return [folder / name for name in names]


def hf_shards(folder: Path) -> list[Path]:
    """The files that transformers would load, or the numbered shards if their index is lost."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / INDEX).exists():
        return _indexed_shards(folder)
    shards = sorted(folder.glob("model-?????-of-?????.safetensors"))
    for total in {shard.stem[-5:] for shard in shards if shard.stem[-5:].isdecimal()}:
        expected = (folder / f"model-{n:05}-of-{total}.safetensors" for n in range(1, int(total) + 1))
        if absent := [shard.name for shard in expected if not shard.exists()]:
            raise VoxgateError(f"{folder} lacks the shard {some(absent)}. {FETCH_AGAIN}")
    return shards


def is_native(folder: Path) -> bool:
    """Whether to read Mistral's own layout. The HF layout wins where both are there."""
    has_hf = (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))
    return (folder / CONSOLIDATED).exists() and not has_hf


def no_weights(folder: Path) -> VoxgateError:
    pickles = [path.name for path in sorted(folder.iterdir()) if path.suffix in (".bin", ".pt", ".pth", ".ckpt")]
    found = f"only pickle files ({some(pickles)}), which voxgate never opens" if pickles else "no safetensors weights"
    return VoxgateError(f"{folder} has {found}. Bring a checkpoint saved as safetensors, as `save_pretrained` does.")


def unwrapped(name: str) -> str:
    """Without the levels that torch.compile and data-parallel training add."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "module"))


def published_name(name: str) -> str:
    """A name from any HF layout, as the published checkpoints spell it."""
    name = unwrapped(name).removeprefix("model.")
    if name.startswith(("lm_head.", "language_model.lm_head.")):
        return "language_model." + name.removeprefix("language_model.")
    return re.sub(r"^language_model\.(model\.)*", "language_model.model.", name)


def _halves_from_pairs(tensor: SourceTensor, head: int) -> SourceTensor:
    return replace(tensor, rows=halves_from_pairs(tensor.rows, head), transform="RoPE rows reordered")


def gather(files: Iterable[Path], entries: list[Entry], native: bool) -> dict[str, SourceTensor]:
    """The stored tensors under their catalog names. One that is unknown, repeated or misshapen is refused."""
    embedding = next(entry for entry in entries if entry.name == EMBEDDING)
    head = replace(embedding, name=HEAD, hf=HF_HEAD, native=NATIVE_HEAD)  # a tied model may store it too
    known = {(entry.native if native else entry.hf): entry for entry in [*entries, head]}
    if native:
        known["tok_embeddings.weight"] = embedding
    tensors: dict[str, SourceTensor] = {}
    homes: dict[str, str] = {}
    for path in files:
        for tensor in read_safetensors(path):
            entry = known.get(unwrapped(tensor.name) if native else published_name(tensor.name))
            if entry is None:
                raise VoxgateError(
                    f"{path} holds the unknown tensor {tensor.name}, for which a model of this "
                    "configuration has no place. Check that the weights and the configuration belong together."
                )
            if entry.name in tensors:
                raise VoxgateError(
                    f"{tensor.name} is duplicated, in {homes[entry.name]} and {path}. Remove the stale one."
                )
            check_shape(tensor, entry, path)
            tensors[entry.name] = _halves_from_pairs(tensor, entry.rope_head) if native and entry.rope_head else tensor
            homes[entry.name] = path.name
    return tensors


def check_shape(tensor: SourceTensor, entry: Entry, path: Path) -> None:
    if tensor.shape == entry.shape:
        return
    if entry.name in (EMBEDDING, HEAD) and tensor.shape[1:] == entry.shape[1:]:
        raise VoxgateError(
            f"The vocabulary sizes disagree: {tensor.name} in {path} has {tensor.shape[0]} rows, "
            f"but the configuration and tekken.json have {entry.shape[0]} tokens."
        )
    raise VoxgateError(
        f"{path}: {tensor.name} has shape {list(tensor.shape)}, but the configuration needs {list(entry.shape)}. "
        "Check that the two belong together."
    )
