"""What was drawn, in messages.

The plain form has a message for each output. The compact form describes them all in one layout,
which both sides cache, and has their bytes end to end or in attachments.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replay_common.arrays import Array, Rows, dtype_named, name_of
from replay_common.chunks import Chunks
from replay_common.drawn import Drawn, Label, Outputs
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_common.wire.framing import Frame, frame, frame_array, frame_chunks, head, tensor_head
from replay_common.wire.schemas import parse_schema, serialized_schema

_ChunksEntry = pb.Drawn.ChunksEntry
_Shape = tuple[int, ...]
# An output as the shard has it: its label, dtype (None for a field's rows of bytes) and shape.
_Held = tuple[Label, np.dtype[Any] | None, _Shape]
_KEY_BYTES = 8  # and as many for a probability


class Attaching(NamedTuple):
    """Which outputs of the compact form travel apart from their response."""

    least_bytes: float
    # Raw chunks go as the rows that are wanted of them, unless that multiplies their bytes by more.
    most_growth: float


def write_plain(place: int, drawn: Drawn) -> Frame:
    """As field number `place` of a response."""
    frames = [
        frame_array(pb.Drawn.KEYS_FIELD_NUMBER, drawn.keys),
        frame_array(pb.Drawn.PROBABILITIES_FIELD_NUMBER, drawn.probabilities),
        *(_frame_chunks(number, each) for number, each in drawn.chunks.items()),
    ]
    for label, array in drawn.outputs.items():
        dtype = array.dtype if label[1] is None or label[1] in drawn.chunks else None
        start = _output_head(drawn.schema, (label, dtype, array.shape), array.nbytes)
        frames.append(Frame([start, np.ascontiguousarray(array)], len(start) + array.nbytes))
    return frame(place, pb.Drawn(schema=serialized_schema(drawn.schema)), *frames)


def write_compact(place: int, drawn: Drawn, attaching: Attaching) -> tuple[Frame, list[Frame]]:
    """As field number `place` of a response, and that response's attachments."""
    chunks, size = drawn.chunks, 2 * _KEY_BYTES * len(drawn.keys)
    as_rows = [number for number in chunks if _goes_as_rows(drawn, number, attaching)]
    data = [np.ascontiguousarray(drawn.keys), np.ascontiguousarray(drawn.probabilities)]
    attachments: list[Frame] = []
    outputs: list[tuple[_Held, bool]] = []
    for label, array in drawn.outputs.items():
        if (number := label[1]) is not None and number in as_rows:
            row_bytes = drawn.schema.fields[number].row_bytes
            attachments.append(_rows_of(chunks[number], array, row_bytes))
            outputs.append(((label, None, (*array.shape, row_bytes)), True))
            continue
        is_rows = number is not None and number not in chunks
        if is_attached := is_rows and array.nbytes >= attaching.least_bytes:
            attachments.append(Frame([np.ascontiguousarray(array)], array.nbytes))
        else:
            data.append(np.ascontiguousarray(array))
            size += array.nbytes
        outputs.append(((label, None if is_rows else array.dtype, array.shape), is_attached))
    start = _layout_and_head(drawn.schema, len(drawn.keys), tuple(outputs), size)
    buffers, size = [start, *data], len(start) + size
    for number in sorted(chunks.keys() - as_rows):
        each, sizes = chunks[number], chunks[number].sizes
        if drawn.schema.fields[number].varies or sizes.sum() < attaching.least_bytes:
            framed = _frame_chunks(number, each)
        else:
            attachments.append(Frame(each.blobs, int(sizes.sum())))
            described = pb.Chunks(rows=each.rows.astype(np.uint8).tobytes())
            described.sizes = sizes.astype("<u4").tobytes()
            framed = frame(pb.Drawn.CHUNKS_FIELD_NUMBER, _ChunksEntry(key=number, value=described))
        buffers, size = buffers + framed.buffers, size + framed.size
    start = head(place, b"", size)
    return Frame([start, *buffers], len(start) + size), attachments


def _frame_chunks(number: int, chunks: Chunks) -> Frame:
    value = frame_chunks(_ChunksEntry.VALUE_FIELD_NUMBER, chunks)
    return frame(pb.Drawn.CHUNKS_FIELD_NUMBER, _ChunksEntry(key=number), value)


def _goes_as_rows(drawn: Drawn, number: int, attaching: Attaching) -> bool:
    """Then the learner has nothing to unpack."""
    field, blobs = drawn.schema.fields[number], drawn.chunks[number].blobs
    if field.varies or not (drawn.chunks[number].rows == 1).all():
        return False
    size = field.row_bytes * sum(a.size for label, a in drawn.outputs.items() if label[1] == number)
    held = sum(map(len, blobs))
    is_raw = held == len(blobs) * field.row_bytes
    return is_raw and attaching.least_bytes <= size <= attaching.most_growth * held


def _rows_of(chunks: Chunks, wanted: Array, row_bytes: int) -> Frame:
    rows = [bytes(row_bytes), *chunks.blobs]
    return Frame(list(map(rows.__getitem__, wanted.reshape(-1).tolist())), wanted.size * row_bytes)


def _as_sent(schema: Schema, output: _Held) -> tuple[str, _Shape]:
    (_, number), dtype, shape = output
    if dtype is not None or number is None:
        return name_of(dtype), shape
    return schema.fields[number].dtype, shape[:-1] + schema.fields[number].shape


@functools.lru_cache(maxsize=1024)
def _output_head(schema: Schema, output: _Held, size: int) -> bytes:
    """All that comes before the output's data."""
    label = pb.Output(name=output[0][0], field=output[0][1]).SerializeToString()
    tensor = tensor_head(pb.Output.TENSOR_FIELD_NUMBER, *_as_sent(schema, output), size)
    return head(pb.Drawn.OUTPUTS_FIELD_NUMBER, label + tensor, size)


@functools.lru_cache(maxsize=256)
def _layout_and_head(
    schema: Schema, count: int, outputs: tuple[tuple[_Held, bool], ...], size: int
) -> bytes:
    """All that comes before the `size` bytes of `data`."""
    layout = pb.Drawn(schema=serialized_schema(schema), keys=pb.Tensor(shape=[count]))
    for output, is_attached in outputs:
        (name, number), (dtype, shape) = output[0], _as_sent(schema, output)
        tensor = pb.Tensor(dtype=dtype, shape=shape)
        layout.outputs.add(name=name, field=number, tensor=tensor, attached=is_attached)
    described = pb.Drawn(layout=layout.SerializeToString()).SerializeToString()
    return described + head(pb.Drawn.DATA_FIELD_NUMBER, b"", size)


def read_drawn(message: pb.Drawn, attachments: Iterable[Rows] = ()) -> Drawn:
    """Either form. Only attached arrays are writable. NumPy checks that each has its bytes."""
    outputs: Outputs = {}
    if not (layout := message.layout):
        chunks = {n: tensors.read_chunks(message.chunks[n], "drawn") for n in message.chunks}
        schema = parse_schema(message.schema)
        for output in message.outputs:
            label, dtype, shape = _as_held(schema, output, tuple(chunks))
            outputs[label] = np.ndarray(shape, dtype, output.tensor.data)
        keys = np.frombuffer(message.keys.data, np.int64)
        return Drawn(schema, outputs, chunks, keys, np.frombuffer(message.probabilities.data))
    schema, count, places = _read_layout(layout, chunked := tuple(sorted(message.chunks)))
    data, attached = message.data, iter(attachments)
    for label, dtype, shape, at in places:
        outputs[label] = np.ndarray(shape, dtype, data if at else next(attached), at)
    chunks = {number: _read_chunks(message.chunks[number], attached) for number in chunked}
    keys = np.ndarray(count, np.int64, data)
    return Drawn(schema, outputs, chunks, keys, np.ndarray(count, float, data, keys.nbytes))


def _read_chunks(message: pb.Chunks, attached: Iterator[Rows]) -> Chunks:
    if not message.sizes:
        return tensors.read_chunks(message, "drawn")
    ends, data = np.cumsum(np.frombuffer(message.sizes, "<u4")).tolist(), next(attached).data
    blobs: list[Any] = list(map(data.__getitem__, map(slice, [0, *ends], ends)))  # not copied
    return Chunks(blobs, np.frombuffer(message.rows, np.uint8).astype(np.int64))


@functools.lru_cache(maxsize=256)
def _read_layout(
    layout: bytes, chunked: tuple[int, ...]
) -> tuple[Schema, int, list[tuple[Label, np.dtype[Any], _Shape, int]]]:
    """The count of draws, and each output with its offset in `data`, or 0 if it is attached."""
    message, places = pb.Drawn.FromString(layout), []
    schema, [count] = parse_schema(message.schema), message.keys.shape
    at = 2 * _KEY_BYTES * count
    for output in message.outputs:
        label, dtype, shape = _as_held(schema, output, chunked)
        places.append((label, dtype, shape, 0 if output.attached else at))
        at += 0 if output.attached else math.prod(shape) * dtype.itemsize
    return schema, count, places


def _as_held(
    schema: Schema, output: pb.Output, chunked: tuple[int, ...]
) -> tuple[Label, np.dtype[Any], _Shape]:
    number, shape = output.field if output.HasField("field") else None, tuple(output.tensor.shape)
    if number is None or number in chunked:
        return (output.name, number), dtype_named(output.tensor.dtype), shape
    field = schema.fields[number]
    lead = shape[: len(shape) - len(field.shape)]
    return (output.name, number), np.dtype(np.uint8), (*lead, field.row_bytes)
