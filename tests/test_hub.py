"""Downloads through the real hub client, from a mock hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.helpers import copy_model, gguf, model, tensor_bytes
from voxgate.files.gguf_file import GgufFile

REPO, REVISION = "mistralai/Voxtral-Mini-3B-2507", "3060fe34b35ba5d44202ce9ff3c097642914f8f3"
ROOT = Path(__file__).parent.parent


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        files = sorted(hub.folder.iterdir())
        if hub.refusal:
            body = b"{}"
        elif "/resolve/" in path:
            body = (hub.folder / path.rpartition("/")[2]).read_bytes()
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
    assert len(fetched) == 6 and not any("consolidated" in path for path in fetched)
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
