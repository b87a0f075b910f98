"""How a schema's fields are named and typed in a file, and the manifest that holds the schema."""

import json
import re
from collections.abc import Iterable

import numpy as np
from google.protobuf import json_format

from replay_common.arrays import Array, Rows, dtype_named
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Branch, Key
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_schema, write_schema

_FORMAT = 1
# What a zip archive, HDF5 or np.load would take for more than text.
_UNSAFE = re.compile(r"[%/\\\x00-\x1f]|\.(?=npy\Z)")


def write_manifest(schema: Schema) -> str:
    nests = json_format.MessageToDict(write_schema(schema))
    return json.dumps({"format": _FORMAT, "schema": nests})


def read_manifest(text: str) -> Schema:
    manifest = json.loads(text)
    if manifest["format"] != _FORMAT:
        raise InvalidInputError(
            f"it is in format {manifest['format']!r}, and this replay-server reads format {_FORMAT}"
        )
    return read_schema(json_format.ParseDict(manifest["schema"], pb.Schema()))


def is_keyed(branch: Branch) -> bool:
    return branch.kind == "dict" or bool(branch.keys)


def safe_names(keys: Iterable[Key], reserved: Iterable[str] = ()) -> list[str]:
    """A distinct name for each key. Both 1 and "1" may be keys, so only the manifest has them."""
    taken, names = {"", ".", "..", *reserved}, []
    for key in keys:
        name = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", str(key))
        while name in taken:
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def stored_dtype(field: Field) -> np.dtype[np.generic]:
    """Neither format knows bfloat16, which is the upper half of a float32."""
    return np.dtype("float32" if field.dtype == "bfloat16" else field.dtype)


def to_stored(field: Field, rows: Rows) -> Array:
    bits: Array = rows
    if field.dtype == "bfloat16":  # by bits, since a cast would change a NaN's
        bits = rows.reshape(-1).view(np.uint16).astype(np.uint32) << 16
    return np.ndarray((len(rows), *field.shape), stored_dtype(field), bits)


def from_stored(field: Field, array: Array) -> Array:
    if field.dtype == "bfloat16" and array.dtype == np.float32:
        bits = array.view(np.uint32)
        if not (bits & 0xFFFF).any():
            array = (bits >> 16).astype(np.uint16).view(dtype_named("bfloat16"))
    return field.conform(array, array.shape[:1])
