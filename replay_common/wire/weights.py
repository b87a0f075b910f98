"""Weights in messages."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from replay_common import limits
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Nest, check_sizes, fields_of
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame, frame, serialized
from replay_common.wire.schemas import read_nest, write_nest

PIECE_BYTES = 2 * limits.MIB  # so that other calls get their turn


@dataclasses.dataclass(frozen=True)
class Header:
    """Leaves are numbered depth first. A tied leaf has no bytes of its own."""

    version: int
    nest: Nest
    ties: Mapping[int, int]  # from a tied leaf to its source, an earlier leaf

    @functools.cached_property
    def fields(self) -> list[Field]:
        return list(fields_of(self.nest))

    @property
    def sources(self) -> list[int]:
        """For each leaf, the leaf that has its bytes: mostly itself."""
        return [self.ties.get(leaf, leaf) for leaf in range(len(self.fields))]

    @functools.cached_property
    def size(self) -> int:
        """How many bytes follow."""
        return sum(map(len, self.spans().values()))

    def spans(self, alignment: int = 1) -> dict[int, range]:
        """Where the leaves that have bytes lie, when they are laid end to end."""
        spans, start = {}, 0
        for leaf, field in enumerate(self.fields):
            if leaf not in self.ties:
                start += -start % alignment
                spans[leaf] = range(start, start + field.row_bytes)
                start += field.row_bytes
        return spans

    def untied(self) -> Self:
        """For version 1 of the protocol, which knows no ties."""
        return dataclasses.replace(self, ties={})


def check_nest(nest: Nest) -> None:
    """Tied leaves count too, since they are sent in full to whoever knows no ties."""
    fields = list(fields_of(nest))
    if any(field.varies for field in fields):
        raise InvalidInputError("weights are arrays of numbers, each of one shape")
    check_sizes(fields, "weights", limits.MAX_WEIGHTS_FIELDS, limits.MAX_WEIGHTS_BYTES)


def write_header(header: Header) -> bytes:
    """The first piece, so far without data."""
    piece = pb.WeightsPiece(header=pb.WeightsPiece.Header(version=header.version))
    write_nest(piece.header.nest, header.nest)
    for leaf, source in header.ties.items():
        piece.header.ties.add(leaf=leaf, source=source)
    return piece.SerializeToString()


def write_pieces(
    start: bytes, data: Iterable[bytes | memoryview], piece_bytes: int = PIECE_BYTES
) -> Iterator[bytes]:
    """`start` is what `write_header` gave. The parts of `data` may have any lengths."""

    def piece() -> bytes:
        whole = Frame(parts, piece_bytes - room)
        framed = frame(pb.WeightsPiece.DATA_FIELD_NUMBER, pb.WeightsPiece(), whole)
        return serialized(pb.WeightsPiece(), Frame([start], len(start)), framed)

    parts: list[memoryview] = []
    room = piece_bytes
    for each in data:
        part = memoryview(each)
        while len(part) > room:
            parts.append(part[:room])
            part, room = part[room:], 0
            yield piece()
            start, parts, room = b"", [], piece_bytes
        parts.append(part)
        room -= len(part)
    yield piece()


def read_header(message: pb.WeightsPiece.Header) -> Header:
    version = limits.whole_number("the weights' version", message.version, 1, 2**62)
    nest = read_nest(message.nest, "weights", limits.MAX_WEIGHTS_FIELDS)
    check_nest(nest)
    header = Header(version, nest, {tie.leaf: tie.source for tie in message.ties})
    if len(header.ties) != len(message.ties):
        raise InvalidInputError("a leaf of the weights is tied twice")
    for leaf, source in header.ties.items():
        if not source < leaf < len(header.fields):
            raise InvalidInputError(
                f"a tie goes from one of the weights' {len(header.fields):,} leaves to an earlier "
                f"one; got one from leaf {leaf} to leaf {source}"
            )
        tied, first = header.fields[leaf], header.fields[source]
        if source in header.ties:
            raise InvalidInputError(f"{tied.path} is tied to {first.path}, which is tied itself")
        if (tied.dtype, tied.shape) != (first.dtype, first.shape):
            raise InvalidInputError(f"{tied} is tied to {first}, but their dtypes or shapes differ")
    return header
