"""Restores a ring: its blocks, then its snapshot, then its journals."""

import contextlib
from pathlib import Path

from replay_server.config import ALTERABLE
from replay_server.core.altering import selection
from replay_server.core.kinds import can_become
from replay_server.core.records import Code
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.files import Damage, StoredRecord, read_records
from replay_server.storage.layout import MAX_COUNT
from replay_server.storage.restore import NONSENSE, Restore
from replay_server.storage.ring.changes import COUNTERS, Select
from replay_server.storage.ring.rebuild import Fit, Rebuild
from replay_server.storage.ring.snapshot import RingState, stored_settings
from replay_server.storage.segments.restore import SegmentRestore
from replay_server.storage.segments.salvage import delete_damaged


class RingRestore(Restore[TableShard, RingState]):
    def __init__(
        self,
        directory: Path,
        table: TableShard,
        salvage: bool,
        fit: Fit,
        epoch: int = 0,
        *,
        may_move: bool = False,
    ) -> None:
        """`epoch` is the catalogue's. If the files' is lower, the caller must clear the table.

        With `may_move`, `run` writes segments if the table has only now got storage="disk".
        """
        self.segments = SegmentRestore(directory, table, epoch, salvage, may_move)
        self._rebuild, self._epoch = Rebuild(table, fit), epoch
        self.selection: Select | None = None  # if the files end under another than the table's
        super().__init__(directory, table, salvage, RingState, stored_settings(table))

    def _conflicts(self, stored: layout.Settings, now: layout.Settings) -> list[str]:
        if not can_become(str(stored.get("kind")), self.table.spec.kind):
            return ["kind"]
        return [name for name in super()._conflicts(stored, now) if name not in ALTERABLE]

    def _read(self) -> None:
        state, path, table = self.state, self.directory / layout.SNAPSHOT, self.table
        wanted = table.spec
        if state is not None:
            try:
                Select.stored(state.settings, table).apply(table)
            except NONSENSE:
                self._damage(path, "is damaged at its start")
                state = self.state = None
        if state is None:
            self._rebuild.positions.overlapping = True
            blocks = layout.blocks_in(self.directory)
        else:
            # A clear deletes the blocks before its snapshot, which may need their room.
            is_cleared = state.epoch < self._epoch
            blocks = [] if is_cleared else [self.directory / name for name in state.blocks]
            table.epoch = state.epoch  # already, since the blocks are from after that clear
            self._rebuild.breaks = set(state.breaks)
            self._rebuild.evicted = max(state.counters[0], self._last_evicted(state.generation))
        first = state.generation if state else 0
        self.segments.begin([path, *(each for n, each in self._journals.items() if n >= first)])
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
        if selection(table.spec) != selection(wanted):
            self.selection = Select(selection(wanted))
            self.selection.apply(table)
        table.spec, table.store.adapt = wanted, None
        self.segments.finish()
        self._rebuild.finish()
        if self._salvage:
            self.segments.outdated |= delete_damaged(table, self.segments.files)
        for segment, what in self.segments.incomplete():
            self._damage(segment, what)

    def _load(self, record: StoredRecord) -> None:
        self.table.store.adapt = self.segments.adapt
        self._rebuild.apply(record)

    def _is_torn(self, record: StoredRecord) -> bool:
        return self.segments.is_torn(record)

    def _damage(self, path: Path, what: str) -> None:
        super()._damage(path, what)
        self._rebuild.positions.salvaging = True

    def _last_evicted(self, generation: int) -> int:
        """Looks ahead in the journal, as far as it is sound, for how many steps get evicted."""
        evicted = 0
        with contextlib.suppress(*NONSENSE):
            for record in read_records(self._journals[generation], only=[Code.COUNTERS]):
                if isinstance(record, Damage):
                    break
                evicted = COUNTERS.unpack(record.buffers[0])[0]
        return min(evicted, MAX_COUNT)
