"""Views and what was drawn, in messages."""

import functools
import importlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, Rows, dtype_named, name_of
from replay_common.chunks import Chunks
from replay_common.drawn import Drawn, Outputs
from replay_common.schema import Schema
from replay_common.views.view import View
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_common.wire.framing import Frame, frame, frame_array, frame_chunks, head, tensor_head
from replay_common.wire.schemas import parse_schema, serialized_schema

_ChunksEntry = pb.Drawn.ChunksEntry


@functools.lru_cache(maxsize=256)
def write_draw(
    view: View | None,
    count: int,
    distinct: bool,
    admitted: bool,
    fields: tuple[str, ...],
    newest: int,
) -> bytes:
    """A serialized request for a draw whose large fields stay in chunks."""
    draw = pb.Draw(
        view=write_view(view),
        count=count,
        distinct=distinct,
        admitted=admitted,
        chunks=True,
        fields=fields,
        newest=newest,
    )
    return pb.SampleRequest(draw=draw).SerializeToString()


def write_view(view: View | None) -> pb.View:
    """None asks for the table's default."""
    if view is None:
        return pb.View()
    message = pb.View(**{view.name: view.options()})
    getattr(message, view.name).SetInParent()  # even if it has no options
    return message


def read_view(message: pb.View) -> View | None:
    data = message.SerializeToString()
    limits.within("bytes in one view, with its paths and offsets", len(data), limits.MAX_VIEW_BYTES)
    return _parse_view(data)


@functools.lru_cache(maxsize=64)
def _parse_view(data: bytes) -> View | None:
    message = pb.View.FromString(data)
    if (name := message.WhichOneof("kind")) is None:
        return None
    given = getattr(message, name)
    # The protocol is the one list of views. Each has a module and a class named as they are there.
    module = importlib.import_module(f"replay_common.views.{name}")
    view_type: type[View] = getattr(module, given.DESCRIPTOR.name)
    fields = given.DESCRIPTOR.fields_by_name
    return view_type.from_options({option: getattr(given, option) for option in fields})


class Attaching(NamedTuple):
    """Which outputs travel apart from their response."""

    least_bytes: float = math.inf
    # Raw chunks go as the rows that are wanted of them, unless that multiplies their bytes by more.
    most_growth: float = 0


def write_drawn(
    place: int,
    drawn: Drawn,
    attaching: Attaching = Attaching(),  # noqa: B008
) -> tuple[Frame, list[Frame]]:
    """As field number `place` of a response, and that response's attachments."""
    as_rows = {number for number in drawn.chunks if _goes_as_rows(drawn, number, attaching)}
    buffers: list[Any] = [
        _schema_field(drawn.schema),
        *frame_array(pb.Drawn.KEYS_FIELD_NUMBER, drawn.keys).buffers,
        *frame_array(pb.Drawn.PROBABILITIES_FIELD_NUMBER, drawn.probabilities).buffers,
    ]
    size = len(buffers[0]) + len(buffers[1]) + len(buffers[3]) + 16 * len(drawn.keys)
    for chunked in drawn.chunks.keys() - as_rows:
        value = frame_chunks(_ChunksEntry.VALUE_FIELD_NUMBER, drawn.chunks[chunked])
        entry = frame(pb.Drawn.CHUNKS_FIELD_NUMBER, _ChunksEntry(key=chunked), value)
        buffers += entry.buffers
        size += entry.size
    attachments = []
    for (name, number), array in drawn.outputs.items():
        attachment = None
        if number is None or (number in drawn.chunks and number not in as_rows):
            dtype, shape = name_of(array.dtype), array.shape
        elif number in as_rows:
            field = drawn.schema.fields[number]
            dtype, shape = field.dtype, array.shape + field.shape
            attachment = _rows_of(drawn.chunks[number], array, field.row_bytes)
        else:
            field = drawn.schema.fields[number]
            dtype, shape = field.dtype, array.shape[:-1] + field.shape
            if array.nbytes >= attaching.least_bytes:
                attachment = Frame([np.ascontiguousarray(array)], array.nbytes)
        if attachment is None:
            buffers += (
                _output_head(name, number, dtype, shape, array.nbytes),
                np.ascontiguousarray(array),
            )
            size += len(buffers[-2]) + array.nbytes
        else:
            attachments.append(attachment)
            buffers.append(_output_head(name, number, dtype, shape, None))
            size += len(buffers[-1])
    start = head(place, b"", size)
    return Frame([start, *buffers], len(start) + size), attachments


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


@functools.lru_cache(maxsize=256)
def _schema_field(schema: Schema) -> bytes:
    return pb.Drawn(schema=serialized_schema(schema)).SerializeToString()


@functools.lru_cache(maxsize=1024)
def _output_head(
    name: str, number: int | None, dtype: str, shape: tuple[int, ...], size: int | None
) -> bytes:
    """All that comes before the output's data. With no size, that is attached."""
    label = pb.Output(name=name, field=number, attached=size is None).SerializeToString()
    tensor = tensor_head(pb.Output.TENSOR_FIELD_NUMBER, dtype, shape, size or 0)
    return head(pb.Drawn.OUTPUTS_FIELD_NUMBER, label + tensor, size or 0)


def read_drawn(message: pb.Drawn, attachments: Iterable[Rows] = ()) -> Drawn:
    """Only the attached arrays are writable. NumPy checks that each has the bytes that it needs."""
    attached = iter(attachments)
    schema = parse_schema(message.schema)
    chunks = {n: tensors.read_chunks(message.chunks[n], "drawn") for n in message.chunks}
    outputs: Outputs = {}
    for output in message.outputs:
        number, tensor = output.field if output.HasField("field") else None, output.tensor
        shape = tensor.shape[:]
        if number is None or number in chunks:
            array = np.ndarray(shape, dtype_named(tensor.dtype), tensor.data)
        else:
            field = schema.fields[number]
            shape[len(shape) - len(field.shape) :] = [field.row_bytes]
            array = np.ndarray(shape, np.uint8, next(attached) if output.attached else tensor.data)
        outputs[output.name, number] = array
    keys = np.frombuffer(message.keys.data, np.int64)
    return Drawn(schema, outputs, chunks, keys, np.frombuffer(message.probabilities.data))
