"""A real llama.cpp on voxgate's files. These tests use the build in LLAMA_CPP, or else that on PATH."""

import base64
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from cffi import FFI

from tests.helpers import LONG, SHORT, EditedGguf, assert_passes, checked, excerpt, faults_of, llama_pair, model
from voxgate import api
from voxgate.engines.llama_cpp.builds import find_build
from voxgate.engines.llama_cpp.declarations import declarations
from voxgate.files.gguf_file import GgufFile
from voxgate.files.layouts.pairing import twin_path
from voxgate.fixtures.probes import clip_text
from voxgate.parity.result import Status
from voxgate.request import Request

pytestmark = pytest.mark.slow

ON_PATH = shutil.which("llama-mtmd-cli")
PREFIX = os.environ.get("LLAMA_CPP") or (ON_PATH and Path(ON_PATH).resolve().parents[1])
needs_llama = pytest.mark.skipif(not PREFIX, reason="needs llama.cpp: put it on PATH, or set LLAMA_CPP to its prefix")
# conda-forge's build 9222 adds one to any clip under 30 s.
SURPLUS = ["padding-chunk-surplus"]


def run(program, *arguments):
    done = subprocess.run([Path(PREFIX, "bin", program), *map(str, arguments)], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def gated(gguf, audio=SHORT, request=None, **options):
    request = request or Request(max_tokens=4)
    return checked("llama-2507", audio, gguf=gguf, engine="llama.cpp", llama_lib=PREFIX, request=request, **options)


@needs_llama
@pytest.mark.parametrize("kind", ["bf16", "q8_0", "q4_0"])
def test_its_own_command_line_recites_the_clip(kind):
    text = llama_pair("speaking-2507", kind, unpooled=True)
    files = "-m", text, "--mmproj", twin_path(text), "--audio", SHORT
    said = run("llama-mtmd-cli", *files, "--jinja", "-p", "[TRANSCRIBE]", "--temp", 0, "-n", 40, "-t", 1, "-c", 2048)
    assert said.strip() == clip_text("short")


@contextmanager
def serving(text):
    """A llama-server on loopback. Yields a function that posts a body to a route, and returns the JSON answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(route, body=None, kind="application/json"):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", route, body, {"Content-Type": kind})
            answer = connection.getresponse()
            assert answer.status == 200, answer.read()
            return json.load(answer)

    flags = "-m", text, "--mmproj", twin_path(text), "--host", "127.0.0.1", "--port", port, "--threads", 1
    with subprocess.Popen([Path(PREFIX, "bin", "llama-server"), *map(str, flags)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError, AssertionError):  # it is still starting
                    ask("/health")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()


def transcription(ask, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in (fields | {"temperature": 0}).items()]
    parts.append(b'name="file"; filename="short.wav"\r\n\r\n' + SHORT.read_bytes())
    body = b"".join(b"--cut\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts) + b"--cut--\r\n"
    return ask("/v1/audio/transcriptions", body, "multipart/form-data; boundary=cut")["text"]


def chat(*parts, **fields):
    """None stands for the short clip."""
    audio = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(SHORT.read_bytes()).decode(), "format": "wav"},
    }
    content = [{"type": "text", "text": part} if part else audio for part in parts]
    return json.dumps({"messages": [{"role": "user", "content": content}], "temperature": 0, **fields})


@needs_llama
def test_its_server_transcribes_with_unpooled_files():
    with serving(llama_pair("speaking-2507", unpooled=True)) as ask:
        assert transcription(ask) == transcription(ask, language="en") == clip_text("short")
        answer = ask("/v1/chat/completions", chat("Translate this to French.", None))
        assert answer["choices"][0]["message"]["content"].startswith("Chaque porte tient")


@needs_llama
def test_its_server_takes_standard_files_and_gives_them_the_references_prompts():
    prompts = {
        (None,): "[/INST][TRANSCRIBE]",
        ("Transcribe audio to text (language: fr)", None): "[/INST]lang:fr[TRANSCRIBE]",
        ("Who speaks?", None): "Who speaks?[/INST]",
        (None, "Who speaks?"): "Who speaks?[/INST]",
    }
    with serving(llama_pair("llama-2507")) as ask:
        for parts, ending in prompts.items():
            before, _, after = ask("/apply-template", chat(*parts))["prompt"].partition("<__media_")
            assert (before, after.partition(">")[2]) == ("[INST]", ending)
        # Random weights soon spell half a character, which the server refuses to send.
        assert transcription(ask, max_tokens=2)
        assert ask("/v1/chat/completions", chat("Who speaks?", None, grammar='root ::= "ok"'))["choices"]


@needs_llama
def test_a_build_whose_ggml_is_a_homebrew_formula(tmp_path):
    build, cellar = find_build(Path(PREFIX)), tmp_path / "Cellar"
    llama, ggml = cellar / "llama.cpp" / "1", cellar / "ggml" / "1"
    for folder in (
        llama / "lib",
        llama / "include",
        ggml / "include",
        ggml / "libexec",
        tmp_path / "opt",
        tmp_path / "lib",
    ):
        folder.mkdir(parents=True)
    for header in build.headers:
        shutil.copy(header, (ggml if header.name.startswith("ggml") else llama) / "include")
    for library in build.library.parent.glob("lib*"):
        (shutil.copy if "mtmd" in library.name else os.symlink)(library, llama / "lib" / library.name)
    (tmp_path / "opt" / "ggml").symlink_to(ggml)
    (tmp_path / "lib" / build.library.name).symlink_to(llama / "lib" / build.library.name)
    assert find_build(tmp_path) == find_build(llama) and find_build(llama).backends.resolve() == ggml / "libexec"
    options = {"engine": "llama.cpp", "llama_lib": tmp_path, "gate": ["enc.mel.in"], "request": Request(max_tokens=1)}
    assert_passes(checked("llama-2507", LONG, gguf=llama_pair("llama-2507"), **options))


@needs_llama
@pytest.mark.parametrize(("kind", "flash_attn"), [("bf16", True), ("q4_k_m", False)])
def test_it_passes_on_unpooled_files(kind, flash_attn):
    asked = Request(max_tokens=4, language="fr") if flash_attn else Request(max_tokens=4, prompt="Who is [INST]?")
    assert_passes(gated(llama_pair("llama-2507", kind, unpooled=True), LONG, asked, flash_attn=flash_attn))


@needs_llama
def test_its_inner_gates_hold():
    inner = ["enc.block.0", "dec.block.2"]
    report = gated(llama_pair("llama-2507", unpooled=True), excerpt(29), inner=inner, allow=SURPLUS, screen=False)
    assert_passes(report)
    assert (
        sum(".attn." in gate.name or ".ffn." in gate.name for gate in report.gates if gate.status is Status.PASS) == 20
    )


@needs_llama
def test_on_standard_files_the_pooling_is_named_and_the_decoder_cleared():
    report = gated(llama_pair("llama-2507"))
    assert [fault for fault in faults_of(report) if fault[1] not in SURPLUS] == [("enc.out", "proj-pooled")]
    assert_passes(gated(llama_pair("llama-2507"), allow=[*SURPLUS, "proj-pooled"], screen=False))


@needs_llama
@pytest.mark.parametrize("kind", ["Q3_K_M", "IQ4_XS", "IQ3_S"])
def test_a_file_from_llama_quantize_is_proved_and_runs(kind, tmp_path):
    ours, theirs = llama_pair("llama-2507"), tmp_path / "requantised.gguf"
    run("llama-quantize", ours, theirs, kind, 1)
    shutil.copy(twin_path(ours), tmp_path)
    assert api.verify(theirs).passed and not api.verify(theirs).digests_checked
    assert_passes(checked("llama-2507", gguf=theirs, gate=["dec"], request=Request(max_tokens=3)))
    file, data = GgufFile(theirs), bytearray(theirs.read_bytes())
    info = file.tensors["blk.1.ffn_up.weight"]
    row, at = info.nbytes // info.shape[0], file.data_start + info.offset
    data[at + 7 * row : at + 8 * row] = data[at : at + row]
    theirs.write_bytes(data)
    assert [finding.weight for finding in api.verify(theirs, model("llama-2507")).findings] == ["blk.1.ffn_up.weight"]


@needs_llama
def test_an_abort_or_an_unknown_interface_gets_one_message(cli, tmp_path):
    text = Path(shutil.copy(llama_pair("llama-2507"), tmp_path))
    mmproj = EditedGguf(twin_path(llama_pair("llama-2507"))).as_another_tools()
    mmproj.change(lambda weights: weights * (1 + 2**-20), "a.conv1d.1.weight")  # which F16 cannot hold
    mmproj.write(twin_path(text))
    arguments = "check", "llama-2507", "--gguf", text, "--audio", SHORT, "--engine", "llama.cpp", "--llama-lib"
    assert "killed by signal 6" in cli(*arguments, PREFIX).out

    build = find_build(Path(PREFIX))
    (tmp_path / "lib").mkdir()
    for library in build.library.parent.glob("lib*"):
        (tmp_path / "lib" / library.name).symlink_to(library)
    arguments = "check", "llama-2507", "--audio", SHORT, "--engine", "llama.cpp", "--llama-lib", tmp_path
    cli(*arguments).refused("but not its headers")
    for header in build.headers:
        (tmp_path / "lib" / header.name).write_text(header.read_text().replace(" cb_eval;", " on_each_node;"))
    cli(*arguments).refused("interface is not one that voxgate knows", "cb_eval")


def test_a_missing_llama_cpp_gets_one_message(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    cli("check", "llama-2507", "--engine", "llama.cpp").refused("Found no llama.cpp", "--llama-lib")
    cli("check", "llama-2507", "--engine", "llama.cpp", "--llama-lib", ".").refused("Found no libmtmd")
    cli("check", "llama-2507", "--llama-lib", ".").refused("--engine llama.cpp")


HEADER = """
#ifdef __cplusplus
extern "C" {
#endif
#define MOST 6  // a comment; with {marks}
#define DEPRECATED(func, hint) \\
    func
enum kind { KIND_A = 1 << 2, KIND_B };
static inline int helper(int x) { return x; }
typedef bool (*callback)(void * data);
struct unused { unknown_type field; };
struct params { /* "} */ int32_t sizes[MOST * 4 / sizeof(int32_t)]; enum kind kind; callback on_node; };
DEPRECATED(SOME_API void older(unknown_type x), "use http://newer(); instead");
SOME_API struct params defaults(const char * SOME_RESTRICT name);
#ifdef __cplusplus
}
namespace other { struct params { std::string name; }; }
#endif
"""


def test_structs_are_laid_out_as_the_header_says():
    ffi = FFI()
    ffi.cdef(declarations([HEADER], ["defaults", "absent"]))
    assert (ffi.offsetof("struct params", "kind"), ffi.offsetof("struct params", "on_node")) == (24, 32)
    assert ffi.typeof("enum kind").relements == {"KIND_A": 4, "KIND_B": 5}
