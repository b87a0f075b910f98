"""Serializes large fields by hand. Their bytes are copied once, where protobuf makes four copies.

Serialized messages that are joined end to end parse as one. So small fields stay in a message, and
each large one becomes a `Frame`.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message

from replay_common.arrays import Array, Rows, name_of
from replay_common.chunks import Chunks
from replay_common.fields import Field
from replay_common.wire import replay_pb2 as pb

_DELIMITED = 2  # the wire type of bytes and messages


class Frame(NamedTuple):
    buffers: list[Any]  # bytes and contiguous arrays
    size: int

    @classmethod
    def of(cls, *parts: bytes) -> "Frame":
        return cls(list(parts), sum(map(len, parts)))


def serialized(message: Message, *frames: Frame) -> bytes:
    return b"".join(joined_frames(message, frames).buffers)


def frame(place: int, message: Message, *frames: Frame) -> Frame:
    """Field number `place` of a parent, holding this message with these further fields."""
    buffers, size = joined_frames(message, frames)
    start = head(place, b"", size)
    return Frame([start, *buffers], len(start) + size)


def frame_array(place: int, array: Array) -> Frame:
    return _frame_tensor(place, name_of(array.dtype), array.shape, array)


def frame_rows(place: int, rows: Rows, field: Field) -> Frame:
    return _frame_tensor(place, field.dtype, rows.shape[:-1] + field.shape, rows)


def frame_chunks(place: int, chunks: Chunks) -> Frame:
    heads = map(_blob_head, map(len, chunks.blobs))
    blobs = list(itertools.chain.from_iterable(zip(heads, chunks.blobs, strict=True)))
    rows = pb.Chunks(rows=chunks.rows.astype(np.uint8).tobytes())
    return frame(place, rows, Frame(blobs, sum(map(len, blobs))))


def frame_columns(
    place: int, fields: Iterable[Field], columns: Iterable[Rows | Chunks | None]
) -> list[Frame]:
    return [frame(place, _EMPTY, *_column(*each)) for each in zip(fields, columns, strict=True)]


def _column(field: Field, column: Rows | Chunks | None) -> list[Frame]:
    if isinstance(column, Chunks):
        return [frame_chunks(pb.Column.CHUNKS_FIELD_NUMBER, column)]
    return [] if column is None else [frame_rows(pb.Column.PLAIN_FIELD_NUMBER, column, field)]


_EMPTY = pb.Column()


def joined_frames(message: Message, frames: Iterable[Frame]) -> Frame:
    buffers: list[Any] = [message.SerializeToString()]
    size = len(buffers[0])
    for each in frames:
        buffers += each.buffers
        size += each.size
    return Frame(buffers, size)


def _frame_tensor(place: int, dtype: str, shape: tuple[int, ...], data: Array) -> Frame:
    start = tensor_head(place, dtype, shape, data.nbytes)
    return Frame([start, np.ascontiguousarray(data)], len(start) + data.nbytes)


@functools.lru_cache(maxsize=1024)
def tensor_head(place: int, dtype: str, shape: tuple[int, ...], size: int) -> bytes:
    """All that comes before the `size` bytes of a tensor's data."""
    described = pb.Tensor(dtype=dtype, shape=shape).SerializeToString()
    return head(place, described + head(pb.Tensor.DATA_FIELD_NUMBER, b"", size), size)


@functools.lru_cache(maxsize=8192)
def _blob_head(size: int) -> bytes:
    return head(pb.Chunks.BLOBS_FIELD_NUMBER, b"", size)


@functools.lru_cache(maxsize=1024)
def head(place: int, start: bytes, following: int) -> bytes:
    """The tag and length of a field that holds `start` and then `following` more bytes."""
    return _varint(place << 3 | _DELIMITED) + _varint(len(start) + following) + start


def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
