"""Restores a ring: its blocks, then its snapshot, then its journals."""

import contextlib
from pathlib import Path

from replay_server.core.records import Code
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.files import Damage, StoredRecord, read_records
from replay_server.storage.layout import MAX_COUNT
from replay_server.storage.restore import NONSENSE, Restore
from replay_server.storage.ring.changes import COUNTERS
from replay_server.storage.ring.rebuild import Fit, Rebuild
from replay_server.storage.ring.snapshot import RingState, fixed_settings


class RingRestore(Restore[TableShard, RingState]):
    def __init__(self, directory: Path, table: TableShard, salvage: bool, fit: Fit) -> None:
        self._rebuild = Rebuild(table, fit)
        super().__init__(directory, table, salvage, RingState, fixed_settings(table))

    def _read(self) -> None:
        state, path = self.state, self.directory / layout.SNAPSHOT
        if state is None:
            self._rebuild.positions.overlapping = True
            blocks = layout.blocks_in(self.directory)
        else:
            blocks = [self.directory / name for name in state.blocks]
            self._rebuild.breaks = set(state.breaks)
            self._rebuild.evicted = max(state.counters[0], self._last_evicted(state.generation))
        for block in blocks:
            for record in self._whole_file(block):
                self._apply(block, record)
        if state is not None:
            # The schema comes second, and is needed first if there were no blocks.
            due = True
            for record in self._whole_file(path):
                if due and record.code not in (Code.STATE, Code.SCHEMA):
                    self._rebuild.apply_state(state)
                    due = False
                self._apply(path, record)
        self._rebuild.breaks.clear()
        self._read_journals()
        self._rebuild.finish()

    def _load(self, record: StoredRecord) -> None:
        self._rebuild.apply(record)

    def _damage(self, path: Path, what: str) -> None:
        super()._damage(path, what)
        self._rebuild.positions.salvaging = True

    def _last_evicted(self, generation: int) -> int:
        """Looks ahead in the journal, as far as it is sound, for how many steps get evicted."""
        evicted = 0
        with contextlib.suppress(*NONSENSE):
            for record in read_records(self._journals[generation], only=Code.COUNTERS):
                if isinstance(record, Damage):
                    break
                evicted = COUNTERS.unpack(record.buffers[0])[0]
        return min(evicted, MAX_COUNT)
