"""Rebuilds a table from its records. Its capacity and max_bytes may have changed since."""

from collections.abc import Callable

from replay_common.limits import MIB
from replay_server.core.store.store import Break
from replay_server.core.table import TableShard
from replay_server.storage.files import StoredRecord
from replay_server.storage.ring.changes import CHANGES, Select, SetCounters
from replay_server.storage.ring.positions import Positions
from replay_server.storage.ring.snapshot import RingState
from replay_server.storage.segments.changes import SEGMENT_CHANGES

# Evicts until a table is within its limits, plus an allowance of bytes.
Fit = Callable[[TableShard, int], None]

# The files say what was evicted, so the limits should act only if they were lowered. Halfway
# through the files a table can be a little larger than it ever was: by this much and a tenth.
_ALLOWANCE = 16 * MIB
_CHANGES = CHANGES | SEGMENT_CHANGES


class Rebuild:
    def __init__(self, table: TableShard, fit: Fit) -> None:
        self._table, self._fit = table, fit
        self.positions = Positions(table)
        self.evicted = 0  # by the end of the files. Such steps go at once, to keep memory down.
        self.breaks: set[Break] = set()  # the snapshot's, until its state is applied

    def apply(self, record: StoredRecord) -> None:
        table, inserted = self._table, self._table.inserted
        table.store.expected_breaks = self.breaks
        if record.code in _CHANGES:
            if change := _CHANGES[record.code].decode(record.buffers, table, self.positions):
                change.apply(table)
        else:
            table.loaders()[record.code](record.buffers, self.positions.kept)
        if table.inserted > inserted:
            self._make_room(_ALLOWANCE + table.max_bytes // 10)

    def apply_state(self, snapshot: RingState) -> None:
        """Call this after the snapshot's blocks and schema, and before its other records."""
        table = self._table
        self.breaks.clear()
        Select.stored(snapshot.settings, table).apply(table)  # a block may have had earlier ones
        table.first = self.positions.moved(snapshot.first)
        if table.schema:
            self.positions.go_to(snapshot.inserted)
        SetCounters(self.positions.moved(snapshot.counters[0]), *snapshot.counters[1:]).apply(table)
        table.keys.starts, table.newest = snapshot.key_starts, snapshot.newest
        table.ledger.merge(*snapshot.ledger)

    def finish(self) -> None:
        table = self._table
        inserted = table.ledger.inserted
        inserted[table.shard] = max(inserted[table.shard], table.inserted - table.first)
        table.ledger.resume()
        self._make_room(0)
        if self.positions.salvaging:  # steps may have moved, so all get new keys
            table.keys.starts = []
            table.selector.awaited.clear()

    def _make_room(self, allowance: int) -> None:
        """Open episodes evict nothing here: in format 1 they were not held within the limits."""
        self._table.evict_to(self.positions.moved(self.evicted))
        self._fit(self._table, allowance + self._table.intake.claimed_bytes)
