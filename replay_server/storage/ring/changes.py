"""Changes of a table that is drawn from.

To add one, give it a code in core/records.py, and a class here. Then raise FORMAT in files.py.
"""

import abc
import json
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from replay_common.arrays import Array, Rows
from replay_common.schema import Schema
from replay_common.steps import Insertion, Name, Steps
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.inserts import read_insertion
from replay_common.wire.schemas import write_schema
from replay_server.config import Table, spec_of
from replay_server.core import altering
from replay_server.core.kinds import can_become
from replay_server.core.records import Buffers, Code, decode_tuples, encode_tuples
from replay_server.core.table import TableShard
from replay_server.storage.change_log import Change, stored_schema
from replay_server.storage.ring.positions import Positions, checked_counts

_ARRIVAL = struct.Struct("<QQd")  # a position, a sender and a time
COUNTERS = struct.Struct("<QQQQd")
RATIO = struct.Struct("<dQ")
_CLEAR = struct.Struct("<QQ")  # a position and an epoch


class RingChange(Change[TableShard]):
    @classmethod
    @abc.abstractmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        """None if the table has had this change already."""


@dataclass
class SetSchema(RingChange):
    """Every file begins with one, so that each can be salvaged without the others."""

    code = Code.SCHEMA
    schema: Schema

    def encode(self, table: TableShard) -> Buffers:
        return [write_schema(self.schema).SerializeToString()]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        return None if table.schema else cls(stored_schema(buffers[0]))

    def apply(self, table: TableShard) -> None:
        table.set_schema(self.schema)


@dataclass
class SetKeys(RingChange):
    code = Code.KEYS
    starts: list[tuple[int, int]]

    def encode(self, table: TableShard) -> Buffers:
        return [encode_tuples(self.starts)]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        return cls(list(map(checked_counts, decode_tuples(buffers[0], 2))))

    def apply(self, table: TableShard) -> None:
        table.keys.starts = self.starts


@dataclass
class Insert(RingChange):
    code = Code.INSERT
    insertion: Insertion
    steps: Steps | None  # the insertion's, after `store.take_in`
    refused: Collection[Name]
    time: float
    request: bytes  # as it came, which saves encoding it again

    def encode(self, table: TableShard) -> Buffers:
        head = _ARRIVAL.pack(table.inserted, self.insertion.sender, self.time)
        return [head, encode_tuples(self.refused) if self.refused else b"", self.request]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        position, sender, time = _ARRIVAL.unpack(buffers[0])
        if not positions.go_to(position):
            return None
        request = pb.InsertRequest.FromString(raw := bytes(buffers[2]))
        insertion = read_insertion(request, table.schema, table.spec, sender, trusted=True)
        steps = table.store.take_in(insertion.packed) if insertion.packed else None
        return cls(insertion, steps, set(decode_tuples(buffers[1], 2)), time, raw)

    def apply(self, table: TableShard) -> None:
        table.insert(self.insertion, self.steps, self.refused, self.time)


@dataclass
class AppendRows(RingChange):
    """A slice of a table's steps, in a snapshot's block."""

    code = Code.ROWS
    position: int
    steps: Steps

    def encode(self, table: TableShard) -> Buffers:
        return table.store.encode(self.position, self.steps)

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        position, packed = table.store.decode(buffers)
        return cls(position, table.store.take_in(packed)) if positions.go_to(position) else None

    def apply(self, table: TableShard) -> None:
        table.store.merge_copies(self.steps)
        table.append(self.steps)


@dataclass
class Dismiss(RingChange):
    code = Code.DISMISS
    sender: int
    time: float
    episodes: list[Name] | None = None  # the sender's open ones, if they are known

    def encode(self, table: TableShard) -> Buffers:
        return [_ARRIVAL.pack(table.inserted, self.sender, self.time)]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        position, sender, time = _ARRIVAL.unpack(buffers[0])
        return cls(sender, time) if table.schema and positions.go_to(position) else None

    def apply(self, table: TableShard) -> None:
        table.dismiss(self.sender, self.time, self.episodes)


@dataclass
class Truncate(RingChange):
    code = Code.TRUNCATE
    sender: int
    time: float
    episodes: list[Name]

    def encode(self, table: TableShard) -> Buffers:
        return [_ARRIVAL.pack(table.inserted, self.sender, self.time), encode_tuples(self.episodes)]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        position, sender, time = _ARRIVAL.unpack(buffers[0])
        return (
            cls(sender, time, decode_tuples(buffers[1], 2)) if positions.go_to(position) else None
        )

    def apply(self, table: TableShard) -> None:
        table.truncate(self.sender, self.time, self.episodes)


@dataclass
class UpdatePriorities(RingChange):
    code = Code.UPDATE
    keys: Array
    positions: Array  # of those keys
    priorities: Array

    def encode(self, table: TableShard) -> Buffers:
        return [self.keys, self.priorities]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        keys, priorities = np.frombuffer(buffers[0], "<i8"), np.frombuffer(buffers[1], "<f8")
        if not table.keys.starts:  # a salvage has lost them
            return None
        return cls(keys, positions.kept(table.keys.positions(keys)), priorities)

    def apply(self, table: TableShard) -> None:
        table.reweigh(self.positions, self.priorities)


@dataclass
class WriteBack(RingChange):
    """New values for mutable fields. A snapshot has these for every step, since blocks are old."""

    code = Code.WRITE_BACK
    positions: Array
    fields: dict[int, Rows]

    def encode(self, table: TableShard) -> Buffers:
        return [self.positions, np.array(list(self.fields), "<u8"), *self.fields.values()]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        stored, fields = np.frombuffer(buffers[0], "<i8"), {}
        for number, rows in zip(
            np.frombuffer(buffers[1], "<u8").tolist(), buffers[2:], strict=True
        ):
            table.spec.check_mutable(field := table.schema.fields[number])
            fields[number] = np.frombuffer(rows, np.uint8).reshape(len(stored), field.row_bytes)
        return cls(positions.kept(stored), fields)

    def apply(self, table: TableShard) -> None:
        table.store.write_back(self.positions, self.fields)


@dataclass
class SetCounters(RingChange):
    """What draws, evictions and other shards have done, none of which has a record of its own."""

    code = Code.COUNTERS
    evicted: int
    sampled: int
    stale_updates: int
    dropped: int
    highest_priority: float

    @classmethod
    def of(cls, table: TableShard) -> Self:
        dropped, highest = table.intake.dropped, table.selector.highest
        return cls(table.evicted, table.sampled, table.stale_updates, dropped, highest)

    def encode(self, table: TableShard) -> Buffers:
        return [COUNTERS.pack(*vars(self).values())]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        *counts, highest = COUNTERS.unpack(buffers[0])
        evicted, sampled, stale_updates, dropped = checked_counts(counts)
        return cls(positions.moved(evicted), sampled, stale_updates, dropped, highest)

    def apply(self, table: TableShard) -> None:
        table.evict_to(self.evicted)
        table.count_sampled(max(self.sampled - table.sampled, 0))
        table.stale_updates, table.intake.dropped = self.stale_updates, self.dropped
        table.selector.highest = self.highest_priority


@dataclass
class SetLedger(RingChange):
    """What was heard of the other shards, which a restart may find down."""

    code = Code.LEDGER
    counts: list[list[list[int]]]  # inserted and sampled: now, and then when the ratio began
    ratio_settings: tuple[float, int] | None  # format 1 has only the first counts

    @classmethod
    def of(cls, table: TableShard) -> Self:
        ledger = table.ledger
        counts = [[each.inserted[:], each.sampled[:]] for each in (ledger, ledger.origin)]
        for by_shard in counts[0]:
            by_shard[table.shard] = 0  # this shard's own follow from its other records
        return cls(counts, ledger.settings)

    def encode(self, table: TableShard) -> Buffers:
        return [*np.array(self.counts, "<u8"), RATIO.pack(*table.ledger.settings)]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        arrays = [np.frombuffer(each, "<u8").reshape(2, table.spec.shards) for each in buffers[:2]]
        counts = [list(map(checked_counts, each.tolist())) for each in arrays]
        return cls(counts, RATIO.unpack(buffers[2]) if len(buffers) > 1 else None)

    def apply(self, table: TableShard) -> None:
        for counts, stored in zip((table.ledger, table.ledger.origin), self.counts, strict=False):
            counts.merge(*stored)
        table.ledger.stored_settings = self.ratio_settings


@dataclass
class Clear(RingChange):
    code = Code.CLEAR
    epoch: int

    def encode(self, table: TableShard) -> Buffers:
        return [_CLEAR.pack(table.inserted, self.epoch)]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self | None:
        position, epoch = checked_counts(_CLEAR.unpack(buffers[0]))
        if epoch <= table.epoch:  # a full disk held it back until a snapshot had it
            return None
        if table.schema:
            positions.go_to(position)
        return cls(epoch)

    def apply(self, table: TableShard) -> None:
        altering.clear(table, self.epoch)


@dataclass
class Delete(RingChange):
    code = Code.DELETE
    positions: Array
    open_episodes: list[Name]

    def encode(self, table: TableShard) -> Buffers:
        return [self.positions, encode_tuples(self.open_episodes)]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        kept = positions.kept(np.frombuffer(buffers[0], "<i8"))
        return cls(kept[kept >= 0], decode_tuples(buffers[1], 2))

    def apply(self, table: TableShard) -> None:
        altering.delete(table, self.positions, self.open_episodes)


@dataclass
class Select(RingChange):
    """Another kind, alpha or epsilon. A restore reads each record under those of its time."""

    code = Code.SELECTION
    settings: dict[str, Any]

    def encode(self, table: TableShard) -> Buffers:
        return [json.dumps(self.settings).encode()]

    @classmethod
    def decode(cls, buffers: Buffers, table: TableShard, positions: Positions) -> Self:
        return cls.stored(json.loads(bytes(buffers[0])), table)

    @classmethod
    def stored(cls, settings: Any, table: TableShard) -> Self:
        """From settings in a file, which may have others too."""
        checked = Table.model_validate({"name": table.spec.name} | dict(settings))
        if not can_become(table.spec.kind, checked.kind):
            raise ValueError(f"a {table.spec.kind} table can't have been {checked.kind}")
        return cls(altering.selection(spec_of(checked, table.spec.shards)))

    def apply(self, table: TableShard) -> None:
        altering.select_by(table, self.settings)


CHANGES = {change.code: change for change in RingChange.__subclasses__()}
