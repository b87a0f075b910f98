"""A ring's journal, which also keeps the counters that have no change of their own."""

import contextlib
import time

from replay_server.config import Fsync
from replay_server.core.table import TableShard
from replay_server.storage.change_log import Change, DiskError
from replay_server.storage.disk_log import DiskLog
from replay_server.storage.ring.changes import SetCounters, SetKeys, SetLedger
from replay_server.storage.ring.compactor import RingCompactor
from replay_server.storage.ring.restore import RingRestore

_LEDGER_EVERY = 0.25  # seconds


class RingLog(DiskLog[TableShard]):
    when_full = "inserts are refused, and updates are kept in memory only. Draws go on"
    compactor_type = RingCompactor

    def __init__(self, restore: RingRestore, fsync: Fsync) -> None:
        super().__init__(self.compactor_type(restore), fsync)
        self._selection = restore.selection
        self._counters: SetCounters | None = None  # the last that were appended
        self._ledger, self._ledger_due = SetLedger.of(self._table), 0.0

    async def start(self) -> None:
        await super().start()
        changes = self._selection, SetKeys(self._table.keys.starts), self._ledger
        self._owed += [each.record(self._table) for each in changes if each]
        self.append_counters()

    async def close(self) -> None:
        if self._tasks:  # or it failed to start, and must add nothing
            self._ledger_due = 0.0
            self.append_counters()
        await super().close()

    def append(self, change: Change[TableShard]) -> None:
        self._append_counters()  # first: other shards may have raised the highest priority
        self._write(change)

    def append_soon(self, change: Change[TableShard]) -> None:
        self.append_counters()
        super().append_soon(change)
        self._counters, self._ledger_due = None, 0.0  # the change may reset either

    def append_counters(self) -> None:
        with contextlib.suppress(DiskError):
            self._append_counters()
            if time.monotonic() >= self._ledger_due:
                self._ledger_due = time.monotonic() + _LEDGER_EVERY
                if (ledger := SetLedger.of(self._table)) != self._ledger:
                    self._write(ledger)
                    self._ledger = ledger

    def _append_counters(self) -> None:
        if (counters := SetCounters.of(self._table)) != self._counters:
            self._write(counters)
            self._counters = counters
