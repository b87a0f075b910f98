"""Attachments over gRPC: a large output goes in pieces, which are never parsed.

gRPC and protobuf would each copy one large message into fresh memory, which is slow.
"""

import struct
from collections.abc import Iterator

import numpy as np

from replay_common.limits import MIB
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame, head

ATTACHMENTS_KEY = "replay-attachments"  # in a call's metadata

_PIECE_BYTES = MIB
_SMALL_BUFFER = 8 * 1024
_FIXED64 = 1  # a wire type
_SIZE_TAG = pb.SampleResponse.ATTACHMENT_SIZE_FIELD_NUMBER << 3 | _FIXED64
_START = struct.Struct("<BQ")


def parts_of(frame: Frame) -> list[memoryview]:
    """Its bytes. Small buffers are joined, which is quicker than a loop over them."""
    if frame.size < _SMALL_BUFFER * len(frame.buffers):
        return [memoryview(b"".join(frame.buffers))]
    return [
        each.reshape(-1).view(np.uint8).data if isinstance(each, np.ndarray) else memoryview(each)
        for each in frame.buffers
    ]


def copy_into(memory: memoryview, frame: Frame) -> None:
    start = 0
    for part in parts_of(frame):
        memory[start : (start := start + len(part))] = part


def write_pieces(attachment: Frame) -> Iterator[bytes]:
    start, room = _START.pack(_SIZE_TAG, attachment.size), _PIECE_BYTES
    parts: list[memoryview] = []

    def piece() -> bytes:
        data_head = head(pb.SampleResponse.PIECE_FIELD_NUMBER, b"", _PIECE_BYTES - room)
        return b"".join([start, data_head, *parts])

    for rest in parts_of(attachment):
        while rest:
            parts.append(part := rest[:room])
            rest, room = rest[len(part) :], room - len(part)
            if not room:
                yield piece()
                parts, room = [], _PIECE_BYTES
    if parts:
        yield piece()


def read_piece(raw: bytes) -> tuple[int, memoryview] | None:
    """The size of its whole attachment, and its data. None for any other response."""
    if not raw or raw[0] != _SIZE_TAG:
        return None
    end = _START.size + 1  # past the data's tag, and then past its length
    while raw[end] & 0x80:
        end += 1
    return _START.unpack_from(raw)[1], memoryview(raw)[end + 1 :]
