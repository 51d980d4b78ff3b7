"""Downloads through the real hub client, from a mock hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.helpers import ROOT, SHORT, copy_model, gguf, model, tensor_bytes
from voxgate.files.gguf_file import GgufFile

REPO, REVISION = "mistralai/Voxtral-Mini-3B-2507", "3060fe34b35ba5d44202ce9ff3c097642914f8f3"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        files = sorted(hub.folder.iterdir())
        if hub.refusal:
            body = b"{}"
        elif "/resolve/" in path:
            body = (hub.folder / path.rpartition("/")[2]).read_bytes()
            if span := self.headers.get("range"):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            hub.sent += len(body) * (self.command == "GET")
        elif "/tree/" in path:
            body = json.dumps(
                [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0" * 40} for f in files]
            ).encode()
        else:
            body = json.dumps(
                {"id": REPO, "sha": REVISION, "siblings": [{"rfilename": f.name} for f in files]}
            ).encode()
        self.send_response(hub.refusal or 200)
        headers = {
            "Content-Length": len(body),
            "X-Linked-Size": hub.claimed_size or len(body),
            "ETag": f'"{hashlib.sha256(body).hexdigest()}"',
            "X-Repo-Commit": REVISION,
        }
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.refusal, server.requests = model("2507"), None, []
    server.sent, server.claimed_size = 0, None
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "MAKE"))}
    env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "NO_PROXY": "127.0.0.1",
    }

    def run(*command, **more):
        return subprocess.run(command, cwd=tmp_path, env=env | more, capture_output=True, text=True)

    server.run, server.convert = (
        run,
        lambda *args, **more: run(sys.executable, "-m", "voxgate", "convert", *args, **more),
    )
    yield server
    server.shutdown()
    server.server_close()


def test_make_convert_fetches_one_layout_of_the_pinned_revision_then_works_offline(hub, tmp_path):
    make = [
        "make",
        "-f",
        ROOT / "Makefile",
        "convert",
        "MODEL=voxtral-mini-3b-2507",
        f'PY="{sys.executable}"',
        "READY=",
    ]
    done = hub.run(*make, "DEV_READY=unused")
    assert done.returncode == 0, done.stderr
    output = tmp_path / "Voxtral-Mini-3B-2507-BF16.gguf"
    assert tensor_bytes(output) == tensor_bytes(gguf("2507"))
    keys = GgufFile(output).keys
    assert (keys["general.author"], keys["voxgate.source"], keys["voxgate.revision"]) == ("Mistral AI", REPO, REVISION)
    fetched = {path for path in hub.requests if "/resolve/" in path}
    assert all(f"/{REPO}/resolve/{REVISION}/" in path for path in fetched)
    assert len(fetched) == 7 and not any("consolidated" in path for path in fetched)
    hub.requests.clear()
    assert hub.convert("voxtral-mini-3b-2507", "-o", "again.gguf", HF_HUB_OFFLINE="1").returncode == 0
    assert (hub.requests, (tmp_path / "again.gguf").read_bytes()) == ([], output.read_bytes())


def test_a_repo_with_only_native_weights_keeps_its_owners_name(hub, tmp_path):
    hub.folder = copy_model("2602", tmp_path / "served", native=True)
    assert hub.convert("someone/tuned").stdout == "tuned-BF16.gguf\n"
    keys = GgufFile(tmp_path / "tuned-BF16.gguf").keys
    assert (keys["general.organization"], "general.author" in keys) == ("someone", False)
    assert tensor_bytes(tmp_path / "tuned-BF16.gguf") == tensor_bytes(gguf("2602"))


@pytest.mark.parametrize("refusal", [401, 403, 404, "offline", "unreachable"])
def test_a_refusal_names_the_repo_and_the_reason(refusal, hub):
    if refusal == "unreachable":
        hub.shutdown()
        hub.server_close()
    hub.refusal = refusal
    done = hub.convert("voxtral-mini-3b-2507", HF_HUB_OFFLINE=str(int(refusal == "offline")))
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2 and REPO in message
    assert all(
        phrase in message for phrase in ([f"HTTP {refusal}", "HF_TOKEN"] if type(refusal) is int else ["offline"])
    )


def into_cache(tmp_path, revision, native=False):
    home = tmp_path / "hf" / "hub" / f"models--{REPO.replace('/', '--')}"
    return copy_model("2507", home / "snapshots" / revision, native)


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_whole_native_layout_in_the_cache_is_used(offline, hub, tmp_path):
    folder = into_cache(tmp_path, REVISION, native=True)
    for name in ("config.json", "model-00001-of-00002.safetensors"):  # a download that was stopped
        shutil.copy(hub.folder / name, folder)
    assert hub.convert("voxtral-mini-3b-2507", HF_HUB_OFFLINE=offline).returncode == 0
    assert not any("/model-0" in path for path in hub.requests)


def test_another_revision_in_the_cache_is_named(hub, tmp_path):
    into_cache(tmp_path, other := "a" * 40)
    assert f"name {REPO}@{other}" in hub.convert(REPO, HF_HUB_OFFLINE="1").stderr
    assert hub.convert(f"{REPO}@{other}", "-o", "other.gguf", HF_HUB_OFFLINE="1").returncode == 0
    done = hub.convert(REPO)
    assert done.returncode == 0 and f"name {REPO}@{other}" in done.stderr


@pytest.mark.parametrize(("family", "native"), [("2507", False), ("2602", True)])
def test_a_dry_run_fetches_no_weights(family, native, hub, tmp_path):
    hub.folder = copy_model(family, tmp_path / "served", native)
    planned = hub.convert("someone/tuned", "--dry-run").stdout.splitlines()[-1]
    assert hub.sent < 0.3 * gguf(family).stat().st_size and not list(tmp_path.glob("hf/**/*.safetensors"))
    assert f" {(tmp_path / hub.convert('someone/tuned').stdout.strip()).stat().st_size} bytes" in planned


def test_free_space_is_checked_before_a_download(hub):
    hub.claimed_size = 10**15
    done = hub.convert(REPO)
    assert (done.returncode, hub.sent) == (2, 0) and "GB are free" in done.stderr


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_a_proxy_that_cannot_be_used_is_not_called_offline(scheme, hub):
    proxy = f"{scheme}://127.0.0.1:{hub.server_port}"
    done = hub.convert(REPO, ALL_PROXY=proxy, all_proxy=proxy)
    assert done.returncode == 2 and "the proxy cannot be used" in done.stderr and "offline" not in done.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [("Data processing error: IO Error: No space left on device (os error 28)", "the disk is full"), ("odd", "odd")],
)
def test_a_failure_of_the_xet_client_gives_its_cause(text, cause, hub, tmp_path):
    failing = f"""
import huggingface_hub.file_download as client, voxgate.cli.main as cli
def fail(*args, **kwargs):
    raise RuntimeError({text!r})
client.http_get = fail
cli.main(["convert", "{REPO}"])
"""
    done = hub.run(sys.executable, "-c", failing)
    assert done.returncode == 2 and cause in done.stderr and "offline" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", [["convert"], ["check"], ["compare", "--type", "q8_0", "--audio", str(SHORT)]])
def test_the_download_and_the_file_must_fit_together(command, hub, tmp_path):
    room_for_either = 1.5 * gguf("2507").stat().st_size
    script = f"""
import shutil, voxgate.cli.main as cli
usage = shutil.disk_usage(".")._replace(free={room_for_either})
shutil.disk_usage = lambda _: usage
cli.main([*{command}, "{REPO}"])
"""
    done = hub.run(sys.executable, "-c", script, VOXGATE_CACHE=str(tmp_path / "cache"))
    assert done.returncode == 2 and "for the download and" in done.stderr, done.stderr
    assert ("VOXGATE_CACHE" in done.stderr) == (command != ["convert"]) and not list(
        tmp_path.glob("hf/**/*.safetensors")
    )
