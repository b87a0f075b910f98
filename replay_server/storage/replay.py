"""Applies stored records to a table, through the same code that applied the requests."""

from collections.abc import Callable

import numpy as np

from replay_client.data.arrays import Array
from replay_client.data.steps import Steps
from replay_client.limits import MIB
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.inserts import read_insertion
from replay_client.wire.schemas import read_schema
from replay_client.wire.versions import refuse_unknown_fields
from replay_server.core.episodes import EpisodeStore
from replay_server.core.state import TableState
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.records import Kind, Record

Parts = list[memoryview]
# Evicts until a table is within its limits, plus some bytes.
Fit = Callable[[TableState, int], None]

# The files say what was evicted, so the limits act only if they were lowered. Half way through
# the files, a table can be a little larger than it ever was.
_ALLOWANCE = 16 * MIB


class Replay:
    """The table's capacity and max_bytes need not be those that the records were written under."""

    def __init__(self, state: TableState, fit: Fit) -> None:
        self._state, self._fit = state, fit
        self.evicted = 0  # by the end of the files. Such steps go at once, to keep memory down.
        self.breaks: set[tuple[int, int, int]] = set()  # the snapshot's, while its blocks are read
        self._ratio: tuple[float, int] | None = None
        self.salvaging = False
        self.overlapping = False  # without a snapshot, files may repeat each other's steps
        # Stored positions that were lost. The ring has no gaps, so later ones move down.
        self._holes: list[tuple[int, int]] = []
        self._handlers = {
            Kind.SCHEMA: self._schema,
            Kind.KEYS: self._keys,
            Kind.INSERT: self._insert,
            Kind.DISMISS: self._dismiss,
            Kind.UPDATE: self._update,
            Kind.COUNTERS: lambda parts: self._counters(*layout.COUNTERS.unpack(parts[0])),
            Kind.LEDGER: self._ledger,
            Kind.ROWS: self._rows,
            Kind.WRITERS: self._writers,
            Kind.AWAITED: self._awaited,
            Kind.UNFINISHED: self._unfinished,
            Kind.MASSES: self._masses,
        }

    @property
    def _table(self) -> TableShard:
        if self._state.table is None:
            raise ValueError("steps come before any schema")
        return self._state.table

    def apply(self, record: Record) -> None:
        if handler := self._handlers.get(Kind(record.kind)):
            handler(record.parts)

    def snapshot(self, snapshot: layout.Snapshot) -> None:
        """Call this after the snapshot's blocks, and before its other records."""
        state = self._state
        if state.table is not None:
            self._go_to(snapshot.inserted)
        self._counters(*snapshot.counters)
        state.keys.starts, state.newest = snapshot.key_starts, snapshot.newest
        state.ledger.merge(*snapshot.ledger)
        # What journals that were kept as blocks said of writers, the snapshot says better.
        for told in (state.sequences, state.skipped, state.priorities.awaited):
            told.clear()

    def finish(self) -> None:
        state = self._state
        own = state.ledger.inserted
        own[state.shard] = max(own[state.shard], state.inserted)
        self._make_room(0)
        # Format 1 does not say what the ratio was. Counts that keep to this one were made under it.
        kept_to = abs(state.lead) <= 2 * state.spec.tolerance
        if not (kept_to if self._ratio is None else self._ratio == state.ledger.ratio):
            state.ledger.restart_ratio()
        if self.salvaging:  # steps may have moved, so all get new keys
            state.keys.starts = []
            state.priorities.awaited.clear()

    def _make_room(self, allowance: int) -> None:
        """Open episodes evict nothing here: in format 1 they were not held within the limits."""
        if (table := self._state.table) is not None:
            table.evict_to(int(self._moved(np.array(self.evicted))))
            self._fit(self._state, allowance + table.claimed_bytes)

    def _cut_at_breaks(self, steps: Steps | None) -> None:
        store = self._table.store
        if self.breaks and isinstance(store, EpisodeStore) and steps and steps.runs is not None:
            store.cut_at(self.breaks, steps.runs)

    def _moved(self, stored: Array) -> Array:
        """Where these stored positions are now. Those in a hole are where it was."""
        positions = stored
        for start, stop in self._holes:
            positions = positions - np.clip(stored - start, 0, stop - start)
        return positions

    def _kept(self, stored: Array) -> Array:
        """The same, but -1 for those in a hole."""
        positions = self._moved(stored)
        return np.where(self._moved(stored + 1) > positions, positions, -1)

    def _go_to(self, stored: int) -> bool:
        """Readies the ring for steps that were stored there. False if it has them already."""
        table = self._table
        _counts(stored)
        gap = stored - sum(stop - start for start, stop in self._holes) - table.ring.head
        if gap > 0 and self.salvaging and len(table.ring):
            self._holes.append((stored - gap, stored))
        elif gap > 0:  # evicted before a snapshot reached them, like all before them
            table.skip_to(table.ring.head + gap)
        return gap >= 0 or not self.overlapping

    def _schema(self, parts: Parts) -> None:
        if self._state.table is None:
            refuse_unknown_fields(schema := pb.Schema.FromString(bytes(parts[0])))
            self._state.table = self._state.prepare(read_schema(schema))

    def _keys(self, parts: Parts) -> None:
        numbers = _counts(*np.frombuffer(parts[0], "<i8").tolist())
        self._state.keys.starts = list(zip(numbers[::2], numbers[1::2], strict=True))

    def _counters(
        self, evicted: int, sampled: int, stale: int, dropped: int, highest: float
    ) -> None:
        state = self._state
        _counts(evicted, sampled, stale, dropped)
        state.count_sampled(max(sampled - state.sampled, 0))
        state.stale_updates, state.priorities.highest = stale, highest
        if state.table is not None:
            state.table.evict_to(int(self._moved(np.array(evicted))))
            if state.table.unfinished:
                state.table.unfinished.dropped = dropped

    def _ledger(self, parts: Parts) -> None:
        ledger = self._state.ledger
        for counts, part in zip((ledger, ledger.origin), parts, strict=False):
            numbers = np.frombuffer(part, "<u8").reshape(2, self._state.spec.shards)
            _counts(*numbers.ravel().tolist())
            counts.merge(*numbers.tolist())
        if len(parts) > 1:
            self._ratio = layout.RATIO.unpack(parts[2])

    def _insert(self, parts: Parts) -> None:
        state, table = self._state, self._table
        position, writer, time = layout.INSERT.unpack(parts[0])
        if self._go_to(position):
            request = pb.InsertRequest.FromString(bytes(parts[2]))
            insertion = read_insertion(request, table.schema, state.spec, writer, stored=True)
            steps = table.store.take_in(insertion.packed) if insertion.packed else None
            self._cut_at_breaks(steps)
            state.insert(insertion, steps, set(layout.pairs_from_part(parts[1])), time)
            self._make_room(_ALLOWANCE + state.max_bytes // 10)

    def _dismiss(self, parts: Parts) -> None:
        position, writer, time = layout.INSERT.unpack(parts[0])
        if self._state.table is not None and self._go_to(position):
            self._state.dismiss(writer, time)

    def _update(self, parts: Parts) -> None:
        keys, priorities = np.frombuffer(parts[0], "<i8"), np.frombuffer(parts[1], "<f8")
        if self._state.keys.starts:
            self._table.reweigh(self._kept(self._state.keys.positions(keys)), priorities)

    def _rows(self, parts: Parts) -> None:
        table = self._table
        position, packed = layout.rows_from_parts(parts, table.store)
        if self._go_to(position):
            steps = table.store.take_in(packed)
            self._cut_at_breaks(steps)
            table.store.rejoin_chunks(steps)
            table.append(steps)
            self._make_room(_ALLOWANCE + self._state.max_bytes // 10)

    def _writers(self, parts: Parts) -> None:
        table = self._table
        self._state.sequences.update(layout.pairs_from_part(parts[0]))
        self._state.skipped += map(tuple, np.frombuffer(parts[2], "<u8").reshape(-1, 3).tolist())
        if isinstance(table.store, EpisodeStore):
            # A block is written once, so it doesn't know that an episode was cut afterwards.
            still_open = () if table.unfinished else set(layout.pairs_from_part(parts[1]))
            table.store.cut([name for name in table.store.open if name not in still_open])
            table.indexes.follow_episodes()

    def _awaited(self, parts: Parts) -> None:
        stamps, positions = (np.frombuffer(part, "<i8") for part in parts[1:])
        [writer] = layout.NUMBER.unpack(parts[0])
        self._state.priorities.awaited[writer] = stamps, self._kept(positions)

    def _unfinished(self, parts: Parts) -> None:
        table = self._table
        table.insert(table.store.take_in(layout.rows_from_parts(parts, table.store)[1]))

    def _masses(self, parts: Parts) -> None:
        table, masses = self._table, np.frombuffer(parts[1], "<f8")
        [start] = layout.NUMBER.unpack(parts[0])
        positions = self._kept(np.arange(start, start + len(masses)))
        held = (positions >= table.ring.tail) & (positions < table.ring.head)
        if table.masses is not None:
            table.masses[table.ring.slot_of(positions[held])] = masses[held]


def _counts(*numbers: int) -> tuple[int, ...]:
    if not all(0 <= number <= layout.MAX_COUNT for number in numbers):
        raise ValueError("a count is out of range")
    return numbers
