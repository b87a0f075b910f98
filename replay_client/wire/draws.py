"""Views and what was drawn, in messages."""

import functools

import numpy as np

from replay_client.data.arrays import Array, dtype_named
from replay_client.data.drawn import Drawn, Label
from replay_client.views import Episodes, Sequences, Transitions, View
from replay_client.wire import replay_pb2 as pb
from replay_client.wire import tensors
from replay_client.wire.schemas import parse_schema


@functools.lru_cache(maxsize=64)
def write_view(view: View | None) -> pb.View:
    match view:
        case Transitions():
            return pb.View(transitions=pb.View.Transitions(**vars(view)))
        case Sequences():
            options = dict(vars(view))
            options["first_extras"] = options.pop("extras") == "first"
            return pb.View(sequences=pb.View.Sequences(**options))
        case Episodes():
            return pb.View(episodes=pb.View.Episodes())
    return pb.View()


def read_view(message: pb.View) -> View | None:
    return _parse_view(message.SerializeToString())


@functools.lru_cache(maxsize=64)
def _parse_view(data: bytes) -> View | None:
    message = pb.View.FromString(data)
    match message.WhichOneof("kind"):
        case "transitions":
            given = message.transitions
            return Transitions(given.n_step, given.gamma, given.frame_stack)
        case "sequences":
            window = message.sequences
            return Sequences(
                window.length,
                pad=window.pad,
                past=window.past,
                period=window.period,
                frame_stack=window.frame_stack,
                extras="first" if window.first_extras else "all",
            )
        case "episodes":
            return Episodes()
    return None


def read_drawn(message: pb.Drawn) -> Drawn:
    """The arrays are read-only. NumPy checks that each has the bytes that its shape needs."""
    schema = parse_schema(message.schema)
    chunks = {number: tensors.read_chunks(each, "drawn") for number, each in message.chunks.items()}
    outputs: dict[Label, Array] = {}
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
