"""Arrays and chunks in messages."""

import math
from typing import Any

import numpy as np

from replay_common.arrays import Array, Rows, dtype_named, name_of
from replay_common.chunks import Chunks
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.limits import MAX_AXES, within
from replay_common.wire import replay_pb2 as pb


def write_array(tensor: pb.Tensor, array: Array) -> None:
    """In place, since a message that is built apart is copied into its parent."""
    tensor.dtype = name_of(array.dtype)
    tensor.shape.extend(array.shape)
    tensor.data = array.tobytes()


def read_vector(tensor: pb.Tensor, dtype: str, where: str, length: int | None = None) -> Array:
    """A read-only array with one axis."""
    if length is None:
        length = tensor.shape[0] if tensor.shape else 0
    kind: np.dtype[Any] = dtype_named(dtype)
    return np.frombuffer(_data(tensor, dtype, (length,), length * kind.itemsize, where), kind)


def read_rows(tensor: pb.Tensor, field: Field, lead: tuple[int, ...]) -> Rows:
    size = math.prod(lead) * field.row_bytes
    data = _data(tensor, field.dtype, lead + field.shape, size, field.path)
    return np.frombuffer(data, np.uint8).reshape(*lead, field.row_bytes)


def read_chunks(message: pb.Chunks, where: str) -> Chunks:
    rows = np.frombuffer(message.rows, np.uint8).astype(np.int64)
    if not len(rows):
        rows = np.ones(len(message.blobs), np.int64)
    if len(rows) != len(message.blobs):
        raise InvalidInputError(f"{where}: {len(message.blobs)} chunks, but {len(rows)} row counts")
    return Chunks(message.blobs[:], rows)


def _data(tensor: pb.Tensor, dtype: str, shape: tuple[int, ...], size: int, where: str) -> bytes:
    within(f"{where}: axes", len(tensor.shape), MAX_AXES + 1)
    came = tuple(tensor.shape[:])
    if tensor.dtype != dtype or came != shape:
        raise InvalidInputError(
            f"{where}: expected {dtype} {shape}, got {tensor.dtype[:20] or 'nothing'} {came}"
        )
    data = tensor.data  # each read makes a copy
    if len(data) != size:
        raise InvalidInputError(f"{where}: {dtype} {shape} takes {size:,} bytes, got {len(data):,}")
    return data
