"""Groups, takes and acks in messages."""

import functools

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, as_objects
from replay_common.errors import InvalidInputError
from replay_common.groups import Groups, as_chunks, check_request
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
    sent = {n: as_chunks(c) if c.dtype == object else c for n, c in groups.columns.items()}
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
        check_request(schema, spec, max(int(sizes.sum()), len(sizes)), "one request")
    if len(message.columns) != len(schema.fields):
        raise InvalidInputError(
            f"expected a column for each of {len(schema.fields)} fields, got {len(message.columns)}"
        )
    columns, by_row = {}, np.ones(sizes.sum(), np.int64)  # so that no chunk has two groups' rows
    for number, (field, column) in enumerate(zip(schema.fields, message.columns, strict=True)):
        if column.WhichOneof("form") or not trusted:
            sent = read_column(column, field, len(by_row))
            cells, chunks = spec.codec(field).receive(sent, by_row, trusted)
            columns[number] = cells if chunks is None else as_objects(chunks.blobs)[cells - 1]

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
