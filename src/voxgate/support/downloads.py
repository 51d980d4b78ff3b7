"""The hub's client, with the cause of each failure in words."""

import json
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from voxgate.errors import VoxgateError
from voxgate.support import cache
from voxgate.support.disks import Room, require_room

HEADER_ONLY = {"voxgate": "header only"}  # the metadata of a safetensors file that was fetched without its data
_PATIENCE = 20  # seconds, after which a silent hub counts as out of reach
_OTHER_DISK = "point HF_HOME at another disk"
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
            return f"the disk is full. Make room, or {_OTHER_DISK}."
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


def room_for(size: int) -> Room:
    return Room(_hub_cache(), size, "the download", _OTHER_DISK)


def missing_bytes(repo: str, names: list[str], revision: str | None) -> int:
    """The size of those of these files that the hub's cache lacks."""
    from huggingface_hub import hf_hub_download

    with suppress(VoxgateError), _fetching(repo):  # the download itself gives the cause, or uses the cache
        files = [hf_hub_download(repo, name, revision=revision, dry_run=True) for name in names]
        return sum(file.file_size or 0 for file in files if file.will_download)
    return 0


def download(repo: str, names: list[str], revision: str | None = None) -> Path:
    """The folder that holds these files: from the hub, or from its cache when offline."""
    from huggingface_hub import snapshot_download

    require_room([room_for(missing_bytes(repo, names, revision))])
    with _fetching(repo):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=names))


def _header(repo: str, commit: str, name: str) -> bytes:
    from huggingface_hub import parse_safetensors_file_metadata

    with _fetching(repo):
        parsed = parse_safetensors_file_metadata(repo, name, revision=commit)
    described = {
        name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
        for name, tensor in parsed.tensors.items()
    }
    text = json.dumps({"__metadata__": parsed.metadata | HEADER_ONLY, **described}).encode()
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
