"""The changes that only a disk table has."""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np

from replay_common.arrays import Array
from replay_common.steps import Insertion, LatePriorities
from replay_server.core.records import Buffers, Code, Encoded, decode_tuples, encode_tuples
from replay_server.core.table import TableShard
from replay_server.storage.ring.changes import Insert, RingChange
from replay_server.storage.ring.positions import Positions, checked_counts

_REQUEST = struct.Struct("<QQdQQ?")  # position, sender, time, sequence, tally, has late priorities
_KEPT = struct.Struct("<QQ")  # steps evicted, and the number of the next segment
_NONE = np.zeros(0, np.int64)


class FiledInsert(Insert):
    """The request itself would have its chunks in it, so this is what was made of it."""

    code = Code.FILED_INSERT

    def encode(self, table: TableShard) -> Buffers:
        sent, steps = self.insertion, self.steps
        numbers = table.inserted, sent.sender, self.time, sent.sequence, sent.tally
        late = sent.late or LatePriorities(_NONE, _NONE, _NONE)
        buffers: Buffers = [_REQUEST.pack(*numbers, sent.late is not None)]
        buffers += [encode_tuples(self.refused), np.array(sent.truncated, "<u8")]
        buffers += [late.stamps, late.priorities, late.awaited]
        if steps is not None:
            buffers.append(b"" if steps.priorities is None else steps.priorities)
            buffers += table.store.encode(table.inserted, steps)
        return buffers

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        position, sender, time, sequence, tally, has_late = _REQUEST.unpack(buffers[0])
        if not positions.go_to(position):
            return None
        sent = Insertion(sender, sequence, tally, np.frombuffer(buffers[2], "<u8").tolist())
        if has_late:
            sent.late = LatePriorities(*map(np.frombuffer, buffers[3:6], ["<i8", "<f8", "<i8"]))
        steps = None
        if rows := rows_of(buffers):
            _, packed = table.store.decode(rows)
            if len(buffers[6]):
                priorities = np.frombuffer(buffers[6], "<f8").reshape(packed.steps.count)
                packed.steps.priorities = priorities
            steps = table.store.take_in(packed)
        return cls(sent, steps, set(decode_tuples(buffers[1], 2)), time, b"")


def rows_of(filed_insert: Buffers) -> Buffers:
    """Its steps, as a ROWS record has them."""
    return filed_insert[7:]


@dataclass
class KeepSegments(RingChange):
    """Comes before any segment is deleted, so that a restore can tell that from a loss."""

    code = Code.SEGMENTS
    evicted: int
    next_number: int
    kept: list[int]  # of those below `next_number`

    @classmethod
    def of(cls, table: TableShard) -> Self:
        return cls(table.evicted, table.segments.next_number, sorted(table.segments.sizes))

    def encode(self, table: TableShard) -> Buffers:
        return [_KEPT.pack(self.evicted, self.next_number), np.array(self.kept, "<u8")]

    @classmethod
    def read(cls, buffers: Buffers) -> Self:
        evicted, next_number = checked_counts(_KEPT.unpack(buffers[0]))
        return cls(evicted, next_number, np.frombuffer(buffers[1], "<u8").tolist())

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        change = cls.read(buffers)
        change.evicted = positions.moved(change.evicted)
        return change

    def apply(self, table: TableShard) -> None:
        table.evict_to(self.evicted)


@dataclass
class MoveChunks(RingChange):
    """Where chunks are now. Blocks are never rewritten, so they still have earlier places."""

    code = Code.MOVED
    origins: Array
    places: Array

    @classmethod
    def of(cls, table: TableShard) -> Self:
        """All that have moved."""
        origins, places = [_NONE], [_NONE]
        for column in table.store.filed.values():
            moved = column.references[column.references["origin"] != column.references["place"]]
            origins.append(moved["origin"])
            places.append(moved["place"])
        return cls(np.concatenate(origins), np.concatenate(places))

    def encode(self, table: TableShard) -> Buffers:
        return [self.origins, self.places]

    @classmethod
    def read(cls, buffers: Buffers) -> Self:
        origins = np.frombuffer(buffers[0], "<i8")
        return cls(origins, np.frombuffer(buffers[1], "<i8").reshape(origins.shape))

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        return cls.read(buffers)

    def apply(self, table: TableShard) -> None:
        """A restore has read it ahead of the steps, which come with their last places."""


def segment_records(table: TableShard) -> list[Encoded]:
    """All that a snapshot has to say of the segments."""
    is_on_disk = table.spec.storage == "disk"
    return [kind.of(table).record(table) for kind in (KeepSegments, MoveChunks) if is_on_disk]


SEGMENT_CHANGES: dict[Code, type[RingChange]] = {
    kind.code: kind for kind in (FiledInsert, KeepSegments, MoveChunks)
}
