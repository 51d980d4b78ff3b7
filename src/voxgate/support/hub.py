"""Find a checkpoint's folder, on disk or on the Hugging Face hub."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from voxgate.errors import VoxgateError

PUBLISHED = {
    "mistralai/Voxtral-Mini-3B-2507": "3060fe34b35ba5d44202ce9ff3c097642914f8f3",
    "mistralai/Voxtral-Small-24B-2507": "da5b42409f279fdd92febee0511a6c32828569c1",
    "mistralai/Voxtral-Mini-4B-Realtime-2602": "2769294da9567371363522aac9bbcfdd19447add",
}
MODEL_NAMES = {repo.partition("/")[2].lower(): repo for repo in PUBLISHED}
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_SETTINGS = ["config.json", "preprocessor_config.json", "processor_config.json", "tekken.json", ADAPTER_CONFIG]
_HF_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", ADAPTER_WEIGHTS]
_NATIVE_WEIGHTS = ["params.json", "consolidated.safetensors"]


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str
    repo: str | None = None
    revision: str | None = None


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


def download(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder of a repo's matching files: from the hub, or from its cache when offline."""
    from huggingface_hub import snapshot_download

    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # two lines for each of its retries
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise VoxgateError(f"Cannot fetch {repo}: {_why(error, repo)}") from error


def _why(error: BaseException, repo: str) -> str:
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    token = "log in with `hf auth login` or set HF_TOKEN"
    if status in (401, 403):
        return (
            f"the hub refused access (HTTP {status}). Check the name, accept any terms at "
            f"https://huggingface.co/{repo}, and {token}. A local folder works too."
        )
    if status == 404:
        return f"the hub has no such repo or revision (HTTP 404). Check the name; for a private repo, {token}."
    if status:
        return f"the hub answered HTTP {status}. Try again later, or give a local folder."
    if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError):
        return f"{cause.strerror}. Make room, or point HF_HOME at another disk."
    return "the hub is offline or out of reach, and the files are not in its cache. Connect, or give a local folder."


def _local(folder: Path) -> Source:
    folder = folder.resolve()
    cached = re.fullmatch(r"models--(.+?)--(.+)", folder.parent.parent.name)
    if cached and folder.parent.name == "snapshots":
        return Source(folder, cached[2], f"{cached[1]}/{cached[2]}", folder.name)
    return Source(folder, folder.name)


def locate(source: str, weights: bool = True) -> Source:
    """Resolve a folder, a model name or a repo id with an optional `@revision`. One layout is downloaded."""
    if Path(source).is_dir():
        return _local(Path(source))
    if Path(source).exists():
        raise VoxgateError(f"{source} is a file. Give the folder that holds the checkpoint.")
    repo, _, revision = source.partition("@")
    repo = MODEL_NAMES.get(repo.lower(), repo)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise VoxgateError(
            f"{source} is not a folder, a hub repo id (owner/name), a fixture, or one of {', '.join(MODEL_NAMES)}."
        )
    folder = download(repo, _SETTINGS + _HF_WEIGHTS * weights, revision or PUBLISHED.get(repo))
    if weights and not (any(folder.glob("*model*.safetensors")) and any(folder.glob("*config.json"))):
        download(repo, _NATIVE_WEIGHTS, folder.name)
    return Source(folder, repo.partition("/")[2], repo, folder.name)
