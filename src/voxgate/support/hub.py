"""Find a checkpoint's folder, on disk or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.support import cache, downloads
from voxgate.support.terminal import log

PUBLISHED = {
    "mistralai/Voxtral-Mini-3B-2507": "3060fe34b35ba5d44202ce9ff3c097642914f8f3",
    "mistralai/Voxtral-Small-24B-2507": "da5b42409f279fdd92febee0511a6c32828569c1",
    "mistralai/Voxtral-Mini-4B-Realtime-2602": "2769294da9567371363522aac9bbcfdd19447add",
}
MODEL_NAMES = {repo.partition("/")[2].lower(): repo for repo in PUBLISHED}
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

GENERATION_CONFIG, MODEL_CARD = "generation_config.json", "README.md"

_INDEX, _CONSOLIDATED = "model.safetensors.index.json", "consolidated.safetensors"
_SETTINGS = [
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tekken.json",
    GENERATION_CONFIG,
    MODEL_CARD,
    ADAPTER_CONFIG,
]
_HF_WEIGHTS = ["model*.safetensors", _INDEX, ADAPTER_WEIGHTS]
_NATIVE = ["params.json", _CONSOLIDATED]


class Need(Enum):
    """How much of a repo to fetch."""

    SETTINGS = auto()
    HEADERS = auto()
    WEIGHTS = auto()


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str
    repo: str | None = None
    revision: str | None = None
    native: bool = False  # read Mistral's own layout, whatever else is there
    missing_bytes: int | None = None  # still to be downloaded, if the folder holds only the headers of the weights


@dataclass(frozen=True)
class CheckpointFiles:
    """The files that make up a model: all that the converter and the reference share."""

    config: Path
    weights: tuple[Path, ...]
    tekken: Path
    frontend: Path | None  # Mistral's own layout keeps these settings in its config
    adapter: Path | None

    @property
    def native(self) -> bool:
        return self.frontend is None

    def all(self) -> list[Path]:
        adapter = [self.adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)] if self.adapter else []
        return [self.config, *self.weights, self.tekken, *filter(None, [self.frontend]), *adapter]

    @cached_property
    def digest(self) -> str:
        return cache.digest_files(self.all())


def is_repo_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def run_folder(folder: Path) -> Path:
    """A trainer saves each `checkpoint-N` inside its run's folder."""
    return folder.parent if re.fullmatch(r"checkpoint-\d+", folder.name) and folder.parent.name else folder


def _local(folder: Path) -> Source:
    folder = folder.resolve()
    cached = re.fullmatch(r"models--(.+?)--(.+)", folder.parent.parent.name)
    if cached and folder.parent.name == "snapshots":
        return Source(folder, cached[2], f"{cached[1]}/{cached[2]}", folder.name)
    return Source(folder, run_folder(folder).name)


def locate(source: str, need: Need = Need.WEIGHTS) -> Source:
    """Resolve a folder, a model name or a repo id with an optional `@revision`. One layout is downloaded."""
    if Path(source).is_dir():
        return _local(Path(source))
    if Path(source).exists():
        raise VoxgateError(f"{source} is a file. Give the folder that holds the checkpoint.")
    repo, _, revision = source.partition("@")
    repo = MODEL_NAMES.get(repo.lower(), repo)
    if not is_repo_id(repo):
        raise VoxgateError(
            f"{source} is not a folder, a hub repo id (owner/name), a fixture, or one of {', '.join(MODEL_NAMES)}."
        )
    return _from_hub(repo, revision or PUBLISHED.get(repo, "main"), need)


def _has_hf_weights(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).exists() and (folder / ADAPTER_WEIGHTS).exists():
        return True
    shards = list(folder.glob("model-?????-of-?????.safetensors"))
    all_shards = bool(shards) and shards[0].stem.endswith(f"{len(shards):05}")
    return (folder / "config.json").exists() and (all_shards or (folder / "model.safetensors").exists())


def _has_native_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in _NATIVE)


def _has_weights(folder: Path) -> bool:
    return _has_hf_weights(folder) or _has_native_weights(folder)


def _cached(repo: str, folder: Path) -> Source:
    native = _has_native_weights(folder) and not _has_hf_weights(folder)
    return Source(folder, repo.partition("/")[2], repo, folder.name, native)


def _other_revision(repo: str, wanted: Path) -> str:
    others = [folder.name for folder in wanted.parent.glob("*") if folder != wanted and _has_weights(folder)]
    return f"The cache holds another revision. To use that, name {repo}@{others[0]}." if others else ""


def _matching(files: list[str], patterns: list[str]) -> list[str]:
    return [name for name in files if "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)]


def _wanted(files: list[str], folder: Path) -> list[str]:
    """One layout: the one that is whole in the cache, else Hugging Face's if the repo has it."""
    hf = _matching(files, _HF_WEIGHTS)
    offers_hf = hf and ("config.json" in files or ADAPTER_CONFIG in files)
    if _has_hf_weights(folder) or (offers_hf and not _has_native_weights(folder)):
        return _matching(files, _SETTINGS) + hf
    return _matching(files, _SETTINGS + _NATIVE)


def _from_hub(repo: str, revision: str, need: Need) -> Source:
    try:
        commit, files = downloads.listing(repo, revision)
    except VoxgateError as error:
        folder = downloads.snapshot(repo, revision)
        if _has_weights(folder) or (need is Need.SETTINGS and (folder / "tekken.json").exists()):
            return _cached(repo, folder)
        raise VoxgateError(f"{error} {_other_revision(repo, folder)}".strip()) from error
    folder = downloads.snapshot(repo, commit)
    wanted = _matching(files, _SETTINGS) if need is Need.SETTINGS else _wanted(files, folder)
    if need is Need.HEADERS and not _has_weights(folder):
        headers = downloads.headers(repo, commit, wanted)
        missing = downloads.missing_bytes(repo, wanted, commit)
        return Source(headers, repo.partition("/")[2], repo, commit, missing_bytes=missing)
    if need is Need.WEIGHTS and not _has_weights(folder) and (other := _other_revision(repo, folder)):
        log.warning("Fetching %s at %s. %s", repo, commit, other)
    return _cached(repo, downloads.download(repo, wanted, revision))
