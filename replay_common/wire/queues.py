"""Groups, takes and acks in messages."""

import functools

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, as_objects
from replay_common.chunks import Chunks, check_each
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.groups import Groups, check_request, column_of, is_compressed
from replay_common.leases import Ack, Take, checked_take
from replay_common.priorities import signed_priorities
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_common.wire.framing import Frame, frame, frame_array, frame_columns
from replay_common.wire.inserts import read_column
from replay_common.wire.schemas import read_schema, serialized_schema
from replay_common.wire.versions import refuse_unknown_fields

_MAX_SCHEMA_BYTES = 2 * limits.MIB  # it is parsed apart from its message, and could swell
_ONE_EACH = np.zeros(0, np.int64)  # as Chunks.rows


def write_groups(place: int, groups: Groups) -> Frame:
    """As field number `place` of a message."""
    message, fields = pb.Groups(schema=serialized_schema(groups.schema)), groups.schema.fields
    arrays = {
        message.SIZES_FIELD_NUMBER: groups.sizes,
        message.VERSIONS_FIELD_NUMBER: groups.versions,
        message.PRIORITIES_FIELD_NUMBER: groups.priorities,
        message.KEYS_FIELD_NUMBER: groups.keys,
        message.DELIVERIES_FIELD_NUMBER: groups.deliveries,
    }
    sent = {
        number: Chunks(column.tolist(), _ONE_EACH) if column.dtype == object else column
        for number, column in groups.columns.items()
    }
    return frame(
        place,
        message,
        *(frame_array(number, array) for number, array in arrays.items() if array is not None),
        *frame_columns(message.COLUMNS_FIELD_NUMBER, fields, map(sent.get, range(len(fields)))),
    )


def read_groups(message: pb.Groups, spec: TableSpec, *, trusted: bool = False) -> Groups:
    """`trusted` groups come from a shard or its files: they have no limits, and may lack fields."""
    schema = _parse_schema(message.schema)
    sizes = tensors.read_vector(message.sizes, "int64", "sizes")
    if not trusted:
        if not len(sizes) or sizes.min() < 0 or not 0 < sizes.max() <= limits.MAX_REQUEST_STEPS:
            raise InvalidInputError(
                f"sizes: expected groups of up to {limits.MAX_REQUEST_STEPS:,} rows, not all empty"
            )
        check_request(schema, spec, len(sizes), int(sizes.sum()), "one request")
    if len(message.columns) != len(schema.fields):
        raise InvalidInputError(
            f"expected a column for each of {len(schema.fields)} fields, got {len(message.columns)}"
        )
    columns = {
        number: _read_column(column, field, sizes, spec, trusted)
        for number, (field, column) in enumerate(zip(schema.fields, message.columns, strict=True))
        if not trusted or column.WhichOneof("form")
    }

    def numbers(name: str, dtype: str = "int64") -> Array:
        if not message.HasField(name):
            return np.zeros(len(sizes), dtype)
        return tensors.read_vector(getattr(message, name), dtype, name, len(sizes))

    groups = Groups(schema, sizes, columns, numbers("versions"), numbers("priorities", "float64"))
    if trusted:
        groups.keys, groups.deliveries = numbers("keys"), numbers("deliveries")
    else:
        limits.within("bytes in one request", int(groups.bytes.sum()), limits.MAX_GROUP_BYTES)
        limits.whole_number("a version", int(groups.versions.min()), 0)
        signed_priorities(groups.priorities, len(groups), "groups")
    return groups


def _read_column(
    column: pb.Column, field: Field, sizes: Array, spec: TableSpec, trusted: bool
) -> Array:
    rows = sizes.sum(keepdims=True)
    if not is_compressed(field, spec):
        cells, chunks = spec.codec(field).receive(
            read_column(column, field, int(rows[0])), rows, trusted
        )
        return cells if chunks is None else as_objects(chunks.blobs)[cells - 1]
    if not column.HasField("chunks"):
        return column_of(
            spec, sizes, field, tensors.read_rows(column.plain, field, (int(rows[0]),))
        )
    if len(column.chunks.blobs) != len(sizes):
        raise InvalidInputError(f"{field.path}: expected a blob for each of {len(sizes):,} groups")
    blobs = column.chunks.blobs[:]
    if not trusted:
        check_each(blobs, sizes * field.row_bytes, field.path)
    return as_objects(blobs)


def read_row_schema(message: pb.Schema) -> Schema:
    if (schema := read_schema(message)).episodic:
        raise InvalidInputError("a queue holds plain items, so its schemas have only `item`")
    return schema


@functools.lru_cache(maxsize=64)
def _parse_schema(data: bytes) -> Schema:
    limits.within("bytes in a schema", len(data), _MAX_SCHEMA_BYTES)
    refuse_unknown_fields(message := pb.Schema.FromString(data))
    return read_row_schema(message)


def write_take(
    take: Take, spec: TableSpec, lease: int, timeout: float | None
) -> pb.QueueRequest.Take:
    return pb.QueueRequest.Take(
        lease=lease,
        stage=spec.stages[take.stage],
        groups=take.groups,
        at_least=take.at_least,
        min_version=take.min_version,
        fields=take.fields,
        timeout=timeout,
    )


def read_take(message: pb.QueueRequest.Take, spec: TableSpec) -> Take:
    limits.whole_number("lease", message.lease, 1)
    stage, at_least, paths = message.stage or None, message.at_least or None, tuple(message.fields)
    return checked_take(spec, stage, message.groups, at_least, message.min_version, paths)


def write_ack(place: int, ack: Ack) -> Frame:
    """As field number `place` of a message."""
    message = pb.QueueRequest.Ack(lease=ack.lease, replace=ack.replace, version=ack.version)
    frames = [frame_array(message.KEYS_FIELD_NUMBER, ack.keys)]
    if ack.keep is not None:
        frames.append(frame_array(message.KEEP_FIELD_NUMBER, ack.keep))
    if ack.data is not None:
        frames.append(write_groups(message.DATA_FIELD_NUMBER, ack.data))
    return frame(place, message, *frames)


def read_ack(message: pb.QueueRequest.Ack, spec: TableSpec, *, trusted: bool = False) -> Ack:
    keys = tensors.read_vector(message.keys, "int64", "keys")
    data = version = keep = None
    if message.HasField("data"):
        data = read_groups(message.data, spec, trusted=trusted)
        if len(data) != len(keys):
            raise InvalidInputError(f"sizes: expected {len(keys):,} groups, got {len(data):,}")
    elif message.replace:
        raise InvalidInputError("replace needs data")
    if message.HasField("version"):
        version = limits.whole_number("version", message.version, 0)
    if message.HasField("keep"):
        keep = tensors.read_vector(message.keep, "bool", "keep", len(keys)).view(np.uint8) != 0
    return Ack(message.lease, keys, data, message.replace, version, keep)
