"""Views and what was drawn, in messages."""

import functools
import importlib
from typing import Any

import numpy as np

from replay_common import limits
from replay_common.arrays import dtype_named, name_of
from replay_common.drawn import Drawn, Outputs
from replay_common.views.view import View
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_common.wire.framing import Frame, frame, frame_array, frame_chunks, head, tensor_head
from replay_common.wire.schemas import parse_schema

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


def write_drawn(place: int, drawn: Drawn, schema: bytes) -> Frame:
    """As field number `place` of a response."""
    frames = [
        frame_array(pb.Drawn.KEYS_FIELD_NUMBER, drawn.keys),
        frame_array(pb.Drawn.PROBABILITIES_FIELD_NUMBER, drawn.probabilities),
    ]
    for chunked, chunks in drawn.chunks.items():
        entry = _ChunksEntry(key=chunked)
        value = frame_chunks(_ChunksEntry.VALUE_FIELD_NUMBER, chunks)
        frames.append(frame(pb.Drawn.CHUNKS_FIELD_NUMBER, entry, value))
    return frame(place, pb.Drawn(schema=schema), *frames, _frame_outputs(drawn))


def _frame_outputs(drawn: Drawn) -> Frame:
    buffers: list[Any] = []
    size = 0
    for (name, number), array in drawn.outputs.items():
        if number is None or number in drawn.chunks:
            dtype, shape = name_of(array.dtype), array.shape
        else:
            field = drawn.schema.fields[number]
            dtype, shape = field.dtype, array.shape[:-1] + field.shape
        start = _output_head(name, number, dtype, shape, array.nbytes)
        buffers += start, np.ascontiguousarray(array)
        size += len(start) + array.nbytes
    return Frame(buffers, size)


@functools.lru_cache(maxsize=1024)
def _output_head(
    name: str, number: int | None, dtype: str, shape: tuple[int, ...], size: int
) -> bytes:
    label = pb.Output(name=name, field=number).SerializeToString()
    tensor = tensor_head(pb.Output.TENSOR_FIELD_NUMBER, dtype, shape, size)
    return head(pb.Drawn.OUTPUTS_FIELD_NUMBER, label + tensor, size)


def read_drawn(message: pb.Drawn) -> Drawn:
    """The arrays are read-only. NumPy checks that each has the bytes that its shape needs."""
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
            array = np.ndarray(shape, np.uint8, tensor.data)
        outputs[output.name, number] = array
    keys = np.frombuffer(message.keys.data, np.int64)
    return Drawn(schema, outputs, chunks, keys, np.frombuffer(message.probabilities.data))
