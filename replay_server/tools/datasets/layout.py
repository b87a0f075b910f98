"""How a schema's fields are named and typed in a file, and the manifest that holds the schema."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf import json_format

from replay_common.arrays import Array, Rows, dtype_named
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Branch, Key, Nest
from replay_common.pictures import PictureField
from replay_common.schema import Schema
from replay_common.variable_fields import RaggedField
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_schema, write_schema

_FIXED_FORMAT, _FORMAT = 1, 2  # earlier releases read the first: no field varies, no .npz episodes
# What a zip archive, HDF5 or np.load would take for more than text.
_UNSAFE = re.compile(r"[%/\\\x00-\x1f]|\.(?=npy\Z)")

StageSchemas = dict[str, Schema | None]  # of a queue, in order. A stage with no groups has None.


def write_manifest(schema: Schema, is_new: bool = False) -> str:
    """`is_new` says that earlier releases can't read the file, whatever its fields are."""
    nests = json_format.MessageToDict(write_schema(schema))
    number = _FORMAT if is_new or schema.varying else _FIXED_FORMAT
    return json.dumps({"format": number, "schema": nests})


def write_queue_manifest(stages: StageSchemas) -> str:
    described = [
        {"name": name, "schema": schema and json_format.MessageToDict(write_schema(schema))}
        for name, schema in stages.items()
    ]
    return json.dumps({"format": _FORMAT, "stages": described})


def read_manifest(text: str) -> Schema:
    return _read_schema(_parsed(text)["schema"])


def read_queue_manifest(text: str) -> StageSchemas | None:
    """None if it is not a queue's."""
    if (described := _parsed(text).get("stages")) is None:
        return None
    stages = {
        str(each["name"]): stored_schema(_read_schema(each["schema"])) if each["schema"] else None
        for each in described
    }
    schemas = list(filter(None, stages.values()))
    if not schemas or any(schema.episodic for schema in schemas):
        raise InvalidInputError("a queue's stages hold plain items, and at least one has some")
    return stages


def _parsed(text: str) -> Any:
    manifest = json.loads(text)
    if manifest["format"] not in (_FIXED_FORMAT, _FORMAT):
        raise InvalidInputError(
            f"it is in format {manifest['format']!r}, and this replay-server reads up to "
            f"format {_FORMAT}"
        )
    return manifest


def _read_schema(nests: Any) -> Schema:
    return read_schema(json_format.ParseDict(nests, pb.Schema()))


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


def stored_schema(schema: Schema) -> Schema:
    return Schema({part: stored_nest(nest) for part, nest in schema.parts.items()})


def stored_nest(nest: Nest) -> Any:
    """A file has its pictures decoded. Whether they become JPEGs is up to the next table."""
    if isinstance(nest, Branch):
        return dataclasses.replace(nest, children=tuple(map(stored_nest, nest.children)))
    return Field(nest.path, nest.dtype, nest.shape) if isinstance(nest, PictureField) else nest


def entry_of(field: Field) -> Field:
    """What a value that varies in size has more or fewer of."""
    if isinstance(field, RaggedField):
        return Field(field.path, field.dtype, field.shape)
    return Field(field.path, "uint8", ())


def split(data: bytes, sizes: Array) -> list[bytes]:
    edges = [0, *np.cumsum(sizes).tolist()]
    return list(map(data.__getitem__, map(slice, edges, edges[1:])))


def stored_dtype(field: Field) -> np.dtype[np.generic]:
    """Neither format knows bfloat16, which is the upper half of a float32."""
    return np.dtype("float32" if field.dtype == "bfloat16" else field.dtype)


def to_stored(field: Field, rows: Rows) -> Array:
    bits: Array = rows
    if field.dtype == "bfloat16":  # by bits, since a cast would change a NaN's
        bits = rows.reshape(-1).view(np.uint16).astype(np.uint32) << 16
    return np.ndarray((len(rows), *field.shape), stored_dtype(field), bits)


def from_stored(field: Field, array: Array) -> Any:
    if field.dtype == "bfloat16" and array.dtype == np.float32:
        bits = array.view(np.uint32)
        if not (bits & 0xFFFF).any():
            array = (bits >> 16).astype(np.uint16).view(dtype_named("bfloat16"))
    conformed = field.conform(array, lead := array.shape[:1])
    return field.decode(conformed, lead) if field.varies else conformed
