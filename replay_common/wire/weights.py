"""Weights in messages."""

from collections.abc import Iterator

import numpy as np

from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.nests import Nest, check_sizes, fields_of
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_nest, write_nest

PIECE_BYTES = 2 * limits.MIB  # so that other calls get their turn


def size_of(nest: Nest) -> int:
    fields = list(fields_of(nest))
    if any(field.varies for field in fields):
        raise InvalidInputError("weights are arrays of numbers, each of one shape")
    return check_sizes(fields, "weights", limits.MAX_WEIGHTS_FIELDS, limits.MAX_WEIGHTS_BYTES)


def write_pieces(version: int, nest: Nest, arrays: list[Array]) -> Iterator[bytes]:
    piece = pb.WeightsPiece(header=pb.WeightsPiece.Header(version=version))
    write_nest(piece.header.nest, nest)
    parts: list[memoryview] = []
    room = PIECE_BYTES
    for array in arrays:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        while len(data) > room:
            piece.data = b"".join([*parts, data[:room]])
            yield piece.SerializeToString()
            piece, parts, data, room = pb.WeightsPiece(), [], data[room:], PIECE_BYTES
        parts.append(data)
        room -= len(data)
    piece.data = b"".join(parts)
    yield piece.SerializeToString()


def read_header(header: pb.WeightsPiece.Header) -> tuple[int, Nest, int]:
    """The version, the nest, and how many bytes must follow."""
    version = limits.whole_number("the weights' version", header.version, 1, 2**62)
    nest = read_nest(header.nest, "weights", limits.MAX_WEIGHTS_FIELDS)
    return version, nest, size_of(nest)
