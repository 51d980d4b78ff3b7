"""Small models that the tests share, and ways to damage copies of them."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes  # noqa: F401
import numpy as np
import soundfile
from safetensors.numpy import load_file, save_file

from voxgate import api, runtime
from voxgate.audio import load_audio
from voxgate.files import ggml
from voxgate.files.dumps import RUNTIME, Dump
from voxgate.files.gguf_file import GgufFile, Strings, TensorInfo, aligned
from voxgate.files.gguf_header import pack_header
from voxgate.fixtures import build, shapes, weights
from voxgate.fixtures.probes import clip_path
from voxgate.parity.check import check
from voxgate.parity.options import Options
from voxgate.parity.report.data import verdict_text
from voxgate.request import Request
from voxgate.support import cache

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SHORT, LONG = clip_path("short"), clip_path("long")
FAMILIES = ("2507", "2602")
VERDICT_ONLY = {"screen": False, "naming": False}  # for a test that asks for no cause


def model(name):
    """A fixture, or for `2507` and `2602` the tiny one cut to three blocks a stack."""
    if name not in FAMILIES:
        return build.cached(name)
    hp = shapes.with_depth(shapes.SHAPES[f"tiny-{name}"], 3, 3)
    write = lambda folder: build.write_checkpoint(hp, folder / "small", weights.random(0))  # noqa: E731
    return cache.entry("tests", f"model-{name}", write) / "small"


def gguf(name, kind="auto"):
    folder = cache.entry("tests", f"gguf-{name}-{kind}", lambda into: api.convert(model(name), into, api.Build(kind)))
    return next(folder.glob("*.gguf"))


def llama_pair(name, kind="auto", unpooled=False):
    """The text model, with its mmproj beside it."""
    build = api.Build(kind, layout="llama.cpp", unpooled=unpooled)
    write = lambda folder: api.convert(model(name), folder / "model.gguf", build)  # noqa: E731
    return cache.entry("tests", f"llama-{name}-{kind}-{unpooled}", write) / "model.gguf"


def wav(path, samples, rate=16000):
    soundfile.write(path, samples, rate, "FLOAT")
    return path


def excerpt(seconds):
    write = lambda folder: wav(folder / f"{seconds}s.wav", load_audio(LONG)[: int(16000 * seconds)])  # noqa: E731
    return cache.entry("tests", f"clip-{seconds}", write) / f"{seconds}s.wav"


def awkward_folder(home):
    """Three recordings, one with the longest possible name and one behind a link, among things that are none."""
    clips, elsewhere = home / "clips", home / "elsewhere"
    for path in (clips / "a.wav", clips / f"{'n' * 251}.wav", elsewhere / "b.wav"):
        path.parent.mkdir(exist_ok=True)
        shutil.copy(excerpt(1), path)
    for name, target in {"linked": elsewhere, "again": clips, "up": home, "dangling.wav": home / "gone"}.items():
        (clips / name).symlink_to(target)
    (elsewhere / "circle").symlink_to(elsewhere)
    os.mkfifo(clips / "pipe.wav")
    os.mkfifo(clips / "metadata.csv")
    return clips


def checked(name, audio=SHORT, **options):
    return check(Options(name if isinstance(name, Path) else model(name), audio=[audio], **options))


def assert_passes(report):
    assert report.passed, verdict_text(report)


def dumped(name, folder, audio=SHORT, request=None):
    """A copy of the runtime's dump, which is made once for all tests."""
    request = request or Request(max_tokens=12 if name.endswith("2507") else None)

    def write(into):
        runtime.transcribe(runtime.load(gguf(name)), load_audio(audio), request, dump=into / "dump")

    made = cache.entry("tests", cache.digest("dump", name, cache.digest_content(Path(audio)), request), write)
    return shutil.copytree(made / "dump", folder, dirs_exist_ok=True)


def as_a_ports(folder):
    """Without the runtime's marks, by which a check would take its gates for leftovers beside edited ones."""
    for path in folder.glob("*.json"):
        path.write_text(path.read_text().replace(RUNTIME, "a port"))
    return folder


def keep_gates(folder, *gates):
    for path in folder.iterdir():
        if path.stem not in gates:
            path.unlink()


def rewritten(gate, change):
    """A function that changes one gate of a dump folder."""

    def damage(folder):
        rows = change(Dump(as_a_ports(folder)).read(gate))
        (folder / f"{gate}.f32").unlink(missing_ok=True)
        (folder / f"{gate}.json").unlink(missing_ok=True)
        np.save(folder / f"{gate}.npy", rows)

    return damage


def faults_of(report):
    return [(fault.gate, fault.cause) for fault in report.faults]


def accepted_by(report):
    return [entry.cause for entry in report.accepted]


def copy_model(name, folder, native=False):
    """A copy with one layout of the weights."""
    other = ["model*", "config.json", "*processor_config.json"] if native else ["consolidated*", "params.json"]
    return Path(shutil.copytree(model(name), folder, ignore=shutil.ignore_patterns(*other)))


@contextmanager
def editing_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def editing_tensors(path):
    tensors = {name: values.copy() for name, values in load_file(path).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})


def lopsided_adapter(folder, seed=0, base="speaking-2507"):
    """A LoRA after which nearly all of the head's energy, and so of the logits' noise, lies in one direction."""
    hp, random = shapes.SHAPES[base], np.random.default_rng(seed)
    down, up = random.standard_normal((1, hp.decoder.width)), 0.3 * random.standard_normal((hp.vocab, 1))
    folder.mkdir()
    tensors = {"base_model.model.lm_head.lora_A.weight": down, "base_model.model.lm_head.lora_B.weight": up}
    save_file({name: rows.astype(np.float32) for name, rows in tensors.items()}, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["lm_head"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(model(base))}))
    return folder


class EditedGguf:
    """A file's keys and float32 tensors. An edit that its type cannot hold is written in F32."""

    def __init__(self, path):
        self.file = GgufFile(path)
        self.keys = {key: list(value) if isinstance(value, Strings) else value for key, value in self.file.keys.items()}
        self.tensors = {name: self.file.values(name) for name in self.file.tensors}

    def as_another_tools(self):
        self.keys = {key: value for key, value in self.keys.items() if not key.startswith("voxgate.")}
        return self

    def set(self, ending, value):
        (key,) = (key for key in self.keys if key.endswith(ending))
        self.keys[key] = value

    def change(self, function, *patterns):
        from fnmatch import fnmatchcase

        names = [name for name in self.tensors if any(fnmatchcase(name, pattern) for pattern in patterns)]
        assert names
        self.tensors |= {name: np.ascontiguousarray(function(self.tensors[name]), np.float32) for name in names}

    def swap(self, prefix, one, other):
        for name in [name for name in self.tensors if name.startswith(prefix) and one in name]:
            twin = name.replace(one, other)
            self.tensors[name], self.tensors[twin] = self.tensors[twin], self.tensors[name]

    def _packed(self, name, values):
        info = self.file.tensors.get(name)
        if info and np.array_equal(values, self.file.values(name)):
            return info.type, self.file.packed(name)
        kind = info.type if info and not info.type.quantised else ggml.TYPES["F32"]
        if not np.array_equal(ggml.decode(ggml.encode(values, kind), kind), values.ravel(), equal_nan=True):
            kind = ggml.TYPES["F32"]
        return kind, ggml.encode(values, kind)

    def write(self, path):
        infos, data = {}, bytearray()
        for name, values in self.tensors.items():
            kind, packed = self._packed(name, values)
            infos[name] = TensorInfo(kind, values.shape, len(data))
            data += packed.tobytes().ljust(aligned(packed.size), b"\0")
        path.write_bytes(pack_header(self.keys, infos) + data)
        return path


def tensor_bytes(path):
    file = GgufFile(path)
    return {name: (info.type.name, file.packed(name).tobytes()) for name, info in file.tensors.items()}


def hf_model(folder, dtype="float32", **options):
    import transformers

    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    load = getattr(transformers, architecture).from_pretrained
    loaded, info = load(folder, dtype=dtype, output_loading_info=True, **options)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return loaded.eval()


def hf_inputs(folder, samples, request=None):
    """What HF's `forward` and `generate` take, without the processors, which round the samples to 16 bits."""
    import torch
    import transformers

    from voxgate.parity.reference.prompts import Prompter

    prompt, padded = Prompter(folder / "tekken.json").encode(samples, request or Request())
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    mel = extractor(
        padded, sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt"
    ).input_features
    if (folder / "processor_config.json").exists():
        return {"input_ids": torch.tensor([prompt]), "input_features": mel, "num_delay_tokens": len(prompt) - 33}
    return {"input_ids": torch.tensor([prompt]), "input_features": torch.cat(mel.split(3000, -1))}


def relative(found, wanted):
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
