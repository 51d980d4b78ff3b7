"""The keys that voxgate adds to its own files."""

from collections.abc import Mapping

import xxhash

from voxgate.errors import VoxgateError
from voxgate.files.gguf_file import GgufFile, TensorInfo

FORMAT_VERSION = 1
VERSION_KEY, AUDIO_SIDE_KEY = "voxgate.format_version", "voxgate.audio_side_digest"
DIGESTS_KEY, TABLE_KEY = "voxgate.tensor_digests", "voxgate.table_digest"


def table_digest(tensors: Mapping[str, TensorInfo]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(f"{name} {info.type.name}\n" for name, info in tensors.items()).encode())


def was_rewritten(file: GgufFile) -> bool:
    """llama-quantize copies every key, so voxgate's digests outlive the tensors that they describe."""
    return TABLE_KEY in file.keys and str(file.keys[TABLE_KEY]) != table_digest(file.tensors)


def is_ours(file: GgufFile) -> bool:
    return VERSION_KEY in file.keys and not was_rewritten(file)


def require_known_format(file: GgufFile) -> None:
    version = file.keys.get(VERSION_KEY, 0)
    if type(version) is not int or version > FORMAT_VERSION:
        raise VoxgateError(f"{file.path} has voxgate format {version}, and this is {FORMAT_VERSION}. Upgrade voxgate.")
