"""What makes a GGUF file a Voxtral model in this format."""

from collections.abc import Iterator
from dataclasses import dataclass

from voxgate.errors import VoxgateError
from voxgate.files import ggml
from voxgate.files.gguf_file import GgufFile, Strings
from voxgate.files.layouts.transcribe_cpp_keys import from_keys
from voxgate.model.catalog import Role, catalog
from voxgate.model.family import FAMILIES
from voxgate.model.gates import MEL, PROMPT
from voxgate.model.hparams import Hyperparameters
from voxgate.model.vocabulary import CONTROL_TOKENS

FORMAT_VERSION = 1
VERSION_KEY, DIGESTS_KEY = "voxgate.format_version", "voxgate.tensor_digests"
TOKENS_KEY = "tokenizer.ggml.tokens"
_ALLOWED_TYPES = {Role.FLOAT: ["F32"], Role.CONV: ["F32", "F16"]}


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a file."""

    gate: str  # the first gate that it can reach
    message: str
    weight: str | None = None  # the tensor, if it is in one


def require_voxtral(file: GgufFile) -> None:
    """Say what a file is if it is another tool's, another model's, or a later voxgate's."""
    architecture, version = str(file.keys.get("general.architecture")), file.keys.get(VERSION_KEY, 0)
    if type(version) is not int or version > FORMAT_VERSION:
        raise VoxgateError(f"{file.path} has voxgate format {version}, and this is {FORMAT_VERSION}. Upgrade voxgate.")
    if architecture in FAMILIES and any(key.startswith("stt.") for key in file.keys):
        return
    if architecture.startswith("voxtral"):
        kind = "a Voxtral GGUF in another layout, such as CrispASR's"
    elif architecture in ("llama", "clip"):
        kind = f"a llama.cpp GGUF ({architecture}), which holds at most half of a Voxtral model"
    else:
        kind = f"a GGUF of the architecture {architecture[:80]!r}"
    raise VoxgateError(f"{file.path} is {kind}. Make a file for voxgate and transcribe.cpp with `voxgate convert`.")


def hyperparameters(file: GgufFile) -> Hyperparameters:
    require_voxtral(file)
    return from_keys(file.keys, file.path)


def structure_findings(file: GgufFile, hp: Hyperparameters) -> Iterator[Finding]:
    """Where the file's table of tensors and its vocabulary depart from the catalog."""
    tokens = file.keys.get(TOKENS_KEY)
    if not isinstance(tokens, Strings) or len(tokens) != hp.vocab or hp.vocab < CONTROL_TOKENS + 256:
        yield Finding(PROMPT, f"{TOKENS_KEY} is not a tekken vocabulary of {hp.vocab} tokens")
    entries = {entry.name: entry for entry in catalog(hp)}
    for name, entry in entries.items():
        info, allowed = file.tensors.get(name), _ALLOWED_TYPES.get(entry.role, ggml.TYPES)
        if info is None:
            yield Finding(entry.gate, f"tensor {name} is missing", name)
        elif info.shape != entry.shape:
            yield Finding(entry.gate, f"tensor {name} has shape {list(info.shape)}, not {list(entry.shape)}", name)
        elif info.type.name not in allowed:
            yield Finding(entry.gate, f"tensor {name} is {info.type.name}, but must be {' or '.join(allowed)}", name)
    for name in file.tensors:
        if name not in entries:
            yield Finding(MEL, f"tensor {name[:80]} is not in the catalog")
