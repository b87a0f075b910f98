"""Serializes what was drawn. Arrays are copied once, where protobuf would copy them four times."""

import functools

import numpy as np

from replay_common.arrays import name_of
from replay_common.drawn import Drawn
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_server.core.records import Buffers


def write_drawn(
    response: type[pb.SampleResponse | pb.LastResponse], drawn: Drawn, schema: bytes
) -> Buffers:
    """A serialized `response` with only `drawn` set, to be joined to the rest of it."""
    rest = pb.Drawn(schema=schema)
    for chunked, chunks in drawn.chunks.items():
        tensors.write_chunks(rest.chunks[chunked], chunks)
    buffers: Buffers = [rest.SerializeToString()]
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
    head, length = [place << 3 | 2], len(start) + following  # 2: the wire type of such a field
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + start
