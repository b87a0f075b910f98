"""Serializes what was drawn. Arrays are copied once, where protobuf would copy them four times."""

import functools

import numpy as np

from replay_common.arrays import name_of
from replay_common.chunks import Chunks
from replay_common.drawn import Drawn
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_server.core.records import Buffers

_LARGE_BLOB_BYTES = 2048  # on average. Small blobs come in numbers, so protobuf loops over those.


def write_drawn(
    response: type[pb.SampleResponse | pb.LastResponse], drawn: Drawn, schema: bytes
) -> Buffers:
    """A serialized `response` with only `drawn` set, to be joined to the rest of it."""
    rest = pb.Drawn(schema=schema)
    buffers: Buffers = []
    for chunked, chunks in drawn.chunks.items():
        if sum(map(len, chunks.blobs)) > _LARGE_BLOB_BYTES * len(chunks.blobs):
            buffers += _chunks_entry(chunked, chunks)
        else:
            tensors.write_chunks(rest.chunks[chunked], chunks)
    buffers.append(rest.SerializeToString())
    for (name, number), array in drawn.outputs.items():
        dtype, shape = name_of(array.dtype), array.shape
        if number is not None and number not in drawn.chunks:
            field = drawn.schema.fields[number]
            dtype, shape = field.dtype, shape[:-1] + field.shape
        buffers += (
            _output_head(name, number, dtype, shape, array.nbytes),
            np.ascontiguousarray(array),
        )
    for place, array in (
        (pb.Drawn.KEYS_FIELD_NUMBER, drawn.keys),
        (pb.Drawn.PROBABILITIES_FIELD_NUMBER, drawn.probabilities),
    ):
        buffers += _tensor_head(place, name_of(array.dtype), array.shape, array.nbytes), array
    size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in buffers)
    return [_head(response.DRAWN_FIELD_NUMBER, b"", size), *buffers]


def _chunks_entry(number: int, chunks: Chunks) -> list[bytes]:
    """An entry of the map `Drawn.chunks`: its field 1 is the key, and field 2 the value."""
    parts = [pb.Chunks(rows=chunks.rows.astype(np.uint8).tobytes()).SerializeToString()]
    for blob in chunks.blobs:
        parts += _head(pb.Chunks.BLOBS_FIELD_NUMBER, b"", len(blob)), blob
    size = sum(map(len, parts))
    start = _varint(1 << 3) + _varint(number) + _head(2, b"", size)
    return [_head(pb.Drawn.CHUNKS_FIELD_NUMBER, start, size), *parts]


@functools.lru_cache(maxsize=1024)
def _output_head(
    name: str, number: int | None, dtype: str, shape: tuple[int, ...], size: int
) -> bytes:
    label = pb.Output(name=name, field=number).SerializeToString()
    tensor = _tensor_head(pb.Output.TENSOR_FIELD_NUMBER, dtype, shape, size)
    return _head(pb.Drawn.OUTPUTS_FIELD_NUMBER, label + tensor, size)


@functools.lru_cache(maxsize=1024)
def _tensor_head(place: int, dtype: str, shape: tuple[int, ...], size: int) -> bytes:
    described = pb.Tensor(dtype=dtype, shape=shape).SerializeToString()
    return _head(place, described + _head(pb.Tensor.DATA_FIELD_NUMBER, b"", size), size)


def _head(place: int, start: bytes, following: int) -> bytes:
    """The tag and length of a field that holds `start` and then `following` more bytes."""
    return _varint(place << 3 | 2) + _varint(len(start) + following) + start  # 2: its wire type


@functools.lru_cache(maxsize=4096)
def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
