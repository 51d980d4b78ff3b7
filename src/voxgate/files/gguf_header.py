"""The bytes that come before a GGUF file's tensor data, from the `gguf` package's writer."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxgate.files.gguf_file import TensorInfo, ValueType, aligned
from voxgate.files.gguf_package import constants, gguf_writer

_SCALARS = {int: ValueType.UINT32, float: ValueType.FLOAT32, bool: ValueType.BOOL, str: ValueType.STRING}


def value_type(value: object) -> ValueType:
    """The GGUF type under which a key with this value is written."""
    return _SCALARS.get(type(value), ValueType.ARRAY)


def _add_key(writer: gguf_writer.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), ValueType.ARRAY, ValueType.INT32)
    elif isinstance(value, str):  # a folder's name need not be valid UTF-8
        writer.add_key_value(key, value.encode(errors="replace"), ValueType.STRING)
    else:
        writer.add_key_value(key, value, value_type(value), ValueType.STRING)


def pack_header(keys: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> bytes:
    """The tensors must follow one another in this order, each aligned."""
    others = dict(keys)
    writer = gguf_writer.GGUFWriter(None, others.pop(constants.Keys.General.ARCHITECTURE))
    for key, value in others.items():
        _add_key(writer, key, value)
    for name, info in tensors.items():
        kind = constants.GGMLQuantizationType(info.type.code)
        writer.add_tensor_info(name, info.shape, np.dtype(np.float32), info.nbytes, kind)
    header: Any = io.BytesIO()
    writer.fout, writer.state = [header], gguf_writer.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return header.getvalue().ljust(aligned(header.tell()), b"\0")
