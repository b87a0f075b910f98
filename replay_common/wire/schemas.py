"""A table's settings and its schema, in messages."""

import functools
import itertools
import keyword
from collections.abc import Iterator

from replay_common import limits
from replay_common.arrays import ITEM_SIZES
from replay_common.errors import InvalidInputError
from replay_common.fields import Field, is_reward
from replay_common.nests import Branch, Key, Nest, child_path
from replay_common.pictures import PictureField
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.variable_fields import BytesField, RaggedField, TextField
from replay_common.wire import replay_pb2 as pb

_KINDS = {"dict": pb.Nest.DICT, "tuple": pb.Nest.TUPLE, "list": pb.Nest.LIST}
_KIND_NAMES = {number: name for name, number in _KINDS.items()}
_LEAF_KINDS = {
    Field: pb.Nest.LEAF,
    TextField: pb.Nest.TEXT,
    BytesField: pb.Nest.BYTES,
    RaggedField: pb.Nest.RAGGED,
    PictureField: pb.Nest.JPEG,
}
_PARTS = ("item", "obs", "action", "reward", "extras")
_LAYOUTS = (_PARTS[:1], _PARTS[1:4], _PARTS[1:])
_SETTINGS = [field.name for field in pb.TableSpec.DESCRIPTOR.fields if field.name != "id"]


def write_spec(spec: TableSpec) -> pb.TableSpec:
    return pb.TableSpec(**{name: getattr(spec, name) for name in _SETTINGS})


def read_spec(message: pb.TableSpec, shards: int) -> TableSpec:
    settings = {name: getattr(message, name) for name in _SETTINGS}
    settings |= {name: tuple(settings[name]) for name in ("ragged", "jpeg", "mutable", "stages")}
    return TableSpec(**settings, shards=shards)


def write_schema(schema: Schema) -> pb.Schema:
    message = pb.Schema()
    for name, nest in schema.parts.items():
        write_nest(getattr(message, name), nest)
    return message


def write_nest(message: pb.Nest, nest: Nest) -> None:
    if isinstance(nest, Field):
        message.kind, message.dtype = _LEAF_KINDS[type(nest)], nest.dtype
        message.shape.extend(nest.shape)
        message.jpeg_quality = getattr(nest, "quality", 0)
        return
    message.kind = _KINDS[nest.kind]
    message.type_name = nest.type_name
    for key, child in itertools.zip_longest(nest.keys, nest.children):
        entry = message.children.add()
        if isinstance(key, str):
            entry.name = key
        elif key is not None:
            entry.number = key
        write_nest(entry, child)


def read_schema(message: pb.Schema) -> Schema:
    names = tuple(name for name in _PARTS if message.HasField(name))
    if names not in _LAYOUTS:
        raise InvalidInputError(
            f"a schema has either item, or obs, action, reward and perhaps extras; got {names}"
        )
    return Schema({name: read_nest(getattr(message, name), name) for name in names})


@functools.lru_cache(maxsize=256)
def serialized_schema(schema: Schema) -> bytes:
    return write_schema(schema).SerializeToString()


@functools.lru_cache(maxsize=256)
def parse_schema(data: bytes) -> Schema:
    return read_schema(pb.Schema.FromString(data))


def read_nest(message: pb.Nest, path: str, most: int = limits.MAX_FIELDS) -> Nest:
    return _read_nest(message, path, most, 0, itertools.count(1))


def _read_nest(message: pb.Nest, path: str, most: int, depth: int, nodes: Iterator[int]) -> Nest:
    limits.within(f"{path}: levels of nesting", depth, limits.MAX_NESTING)
    limits.within("fields and containers", next(nodes), 4 * most)
    if message.kind in _LEAF_KINDS.values():
        return _read_field(message, path)
    if message.kind not in _KIND_NAMES:
        raise InvalidInputError(f"{path}: unknown kind of container {message.kind}")
    limits.within(f"{path}: fields", len(message.children), most)
    kind = _KIND_NAMES[message.kind]
    type_name = message.type_name if kind == "tuple" else ""
    if type_name and not _is_class_name(type_name):
        raise InvalidInputError(f"{path}: {type_name[:40]!r} can't name a named tuple")
    keyed = kind == "dict" or type_name
    keys = tuple(_read_key(child, path) for child in message.children) if keyed else ()
    if len(set(keys)) != len(keys):
        raise InvalidInputError(f"{path}: a key is repeated")
    children = tuple(
        _read_nest(child, child_path(path, keys[i] if keys else i), most, depth + 1, nodes)
        for i, child in enumerate(message.children)
    )
    return Branch(path, kind, keys, children, type_name)


def _read_field(message: pb.Nest, path: str) -> Field:
    if message.kind in (pb.Nest.TEXT, pb.Nest.BYTES):
        return TextField(path) if message.kind == pb.Nest.TEXT else BytesField(path)
    allowed = ["float32"] if is_reward(path) else list(ITEM_SIZES)
    if message.dtype not in allowed:
        raise InvalidInputError(f"{path}: dtype {message.dtype[:20]!r} is not in {allowed}")
    limits.within(f"{path}: axes", len(message.shape), limits.MAX_AXES)
    described = path, message.dtype, tuple(message.shape)
    if message.kind == pb.Nest.JPEG:
        return PictureField(*described, message.jpeg_quality)
    return RaggedField(*described) if message.kind == pb.Nest.RAGGED else Field(*described)


def _is_class_name(name: str) -> bool:
    short = len(name) <= limits.MAX_NAME_LENGTH
    return short and name.isidentifier() and not keyword.iskeyword(name)


def _read_key(message: pb.Nest, path: str) -> Key:
    if message.HasField("number"):
        return message.number
    limits.within(f"{path}: characters in a key", len(message.name), limits.MAX_NAME_LENGTH)
    return message.name
