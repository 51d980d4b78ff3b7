"""The keys that voxgate adds to its own files."""

from collections.abc import Mapping

import xxhash

from voxgate.errors import VoxgateError
from voxgate.files.gguf_file import GgufFile, TensorInfo, stored_keys

FORMAT_VERSION = 1
VERSION_KEY, AUDIO_SIDE_KEY = "voxgate.format_version", "voxgate.audio_side_digest"
DIGESTS_KEY, TABLE_KEY = "voxgate.tensor_digests", "voxgate.table_digest"
KEYS_DIGEST_KEY = "voxgate.keys_digest"
DIGEST_KEYS = (DIGESTS_KEY, KEYS_DIGEST_KEY)  # which are filled in last
# People rename and relabel their files, and llama.cpp's tools add notes of their own. None of that changes a result.
_LABELS = ("general.", "split.", "quantize.")


def keys_digest(header: bytes) -> str:
    """Of every key but the labels and the digests, in any order."""
    hasher = xxhash.xxh3_128()
    for key, stored in sorted(stored_keys(header).items()):
        if not key.startswith(_LABELS) and key not in DIGEST_KEYS:
            hasher.update(key.encode() + b"\0" + stored)
    return hasher.hexdigest()


def keys_were_changed(file: GgufFile) -> bool:
    return KEYS_DIGEST_KEY in file.keys and str(file.keys[KEYS_DIGEST_KEY]) != keys_digest(file.header())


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
