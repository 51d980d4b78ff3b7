"""The hub's client, with the cause of each failure in words."""

import json
import logging
import shutil
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.support import cache

HEADER_ONLY = {"voxgate": "header only"}  # the metadata of a safetensors file that was fetched without its data
_PATIENCE = 20  # seconds, after which a silent hub counts as out of reach
_OTHER_DISK = "Make room, or point HF_HOME at another disk."
# By name, since the client's HTTP library differs from version to version.
_CONNECTION_ERRORS = {"ConnectionError", "NetworkError", "TimeoutException"}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(status: int, repo: str) -> str:
    token = "log in with `hf auth login` or set HF_TOKEN"
    if status in (401, 403):
        return (
            f"the hub refused access (HTTP {status}). Check the name, accept any terms at "
            f"https://huggingface.co/{repo}, and {token}. A local folder works too."
        )
    if status == 404:
        return f"the hub has no such repo or revision (HTTP 404). Check the name; for a private repo, {token}."
    return f"the hub answered HTTP {status}. Try again later, or give a local folder."


def _why(error: Exception, repo: str) -> str:
    causes = list(_causes(error))
    for cause in causes:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return _refusal(status, repo)
        if "No space left" in str(cause) or "quota exceeded" in str(cause):  # the Xet client raises no OSError
            return f"the disk is full. {_OTHER_DISK}"
        if "proxy" in f"{type(cause).__name__} {cause}".lower():
            return f"the proxy cannot be used ({str(cause).rstrip('.')}). See ALL_PROXY and HTTPS_PROXY."
        if isinstance(cause, ssl.SSLError):
            return f"the secure connection failed ({cause}). If a firewall signs for the hub, set SSL_CERT_FILE."
    if any(kind.__name__ in _CONNECTION_ERRORS for cause in causes for kind in type(cause).__mro__):
        return "the hub is offline or out of reach, and the files are not in its cache. Connect, or give a folder."
    return f"{type(error).__name__}: {error}"


@contextmanager
def _fetching(repo: str) -> Iterator[None]:
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # two lines for each of its retries
    try:
        yield
    except Exception as error:  # the client raises its libraries' errors as well as its own
        raise VoxgateError(f"Cannot fetch {repo}: {_why(error, repo)}") from error


def listing(repo: str, revision: str) -> tuple[str, list[str]]:
    """The revision's commit and its files."""
    from huggingface_hub import model_info

    with _fetching(repo):
        info = model_info(repo, revision=revision, timeout=_PATIENCE)
    return str(info.sha), [file.rfilename for file in info.siblings or ()]


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser().resolve()


def snapshot(repo: str, revision: str) -> Path:
    """Where the hub's cache keeps this revision, if it has it."""
    home = _hub_cache() / f"models--{repo.replace('/', '--')}"
    branch = home / "refs" / revision
    return home / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)


def _require_room(repo: str, needed: int) -> None:
    disk = next(path for path in (_hub_cache(), *_hub_cache().parents) if path.exists())
    if (free := shutil.disk_usage(disk).free) < needed:
        sizes = f"it needs {needed / 1e9:.2f} GB in {_hub_cache()}, and {free / 1e9:.2f} GB are free"
        raise VoxgateError(f"Cannot fetch {repo}: {sizes}. {_OTHER_DISK}")


def download(repo: str, names: list[str], revision: str | None = None) -> Path:
    """The folder that holds these files: from the hub, or from its cache when offline."""
    from huggingface_hub import hf_hub_download, snapshot_download

    needed = 0
    with suppress(VoxgateError), _fetching(repo):  # the download itself gives the cause, or uses the cache
        files = [hf_hub_download(repo, name, revision=revision, dry_run=True) for name in names]
        needed = sum(file.file_size or 0 for file in files if file.will_download)
    _require_room(repo, needed)
    with _fetching(repo):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=names))


def _header(repo: str, commit: str, name: str) -> bytes:
    from huggingface_hub import parse_safetensors_file_metadata

    with _fetching(repo):
        tensors = parse_safetensors_file_metadata(repo, name, revision=commit).tensors
    described = {
        name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
        for name, tensor in tensors.items()
    }
    text = json.dumps({"__metadata__": HEADER_ONLY, **described}).encode()
    return len(text).to_bytes(8, "little") + text


def headers(repo: str, commit: str, names: list[str]) -> Path:
    """A folder of these files, in which each safetensors file is only a header."""
    settings = [name for name in names if not name.endswith(".safetensors")]

    def fill(folder: Path) -> None:
        fetched = download(repo, settings, commit)
        for name in names:
            (folder / name).write_bytes(
                (fetched / name).read_bytes() if name in settings else _header(repo, commit, name)
            )

    return cache.entry("headers", cache.digest(repo, commit, names), fill)
