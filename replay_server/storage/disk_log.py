"""Keeps a table's changes in its journal, and copes with a disk that is full."""

import asyncio
import contextlib
import logging
import time

from replay_server.config import Fsync
from replay_server.core.records import Code, Encoded
from replay_server.storage.change_log import ChangeLog, DiskError
from replay_server.storage.changes import Change, SetCounters, SetKeys, SetLedger
from replay_server.storage.compactor import Compactor
from replay_server.storage.restore import Restore

log = logging.getLogger("replay_server")

_LEDGER_EVERY = 0.25  # seconds


class DiskLog(ChangeLog):
    def __init__(self, restore: Restore, fsync: Fsync) -> None:
        self._directory, self._table, self._fsync = restore.directory, restore.table, fsync
        self._journal = restore.open_journal()
        self._compactor = Compactor(restore, self._journal)
        self._owed: list[Encoded] = []  # must reach the journal before anything else does
        self._counters: SetCounters | None = None  # the last that were appended
        self._ledger, self._ledger_due = SetLedger.of(self._table), 0.0
        self._trouble = ""
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._compactor.start()
        changes = SetKeys(self._table.keys.starts), self._ledger
        self._owed = [(Code.EARLIER_SYNCED, []), *(each.record(self._table) for each in changes)]
        self.append_counters()
        self._tasks.append(asyncio.create_task(self._compactor.run()))
        if self._fsync == "second":
            self._tasks.append(asyncio.create_task(self._sync_each_second()))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._tasks:  # or it failed to start, and must add nothing
            self._ledger_due = 0.0
            self.append_counters()
            with contextlib.suppress(DiskError):
                await self._sync()
        self._journal.close()

    @property
    def trouble(self) -> str:
        return self._trouble if self._compactor.journal_has_gaps else ""

    def append(self, change: Change) -> None:
        self._append_counters()  # first: other shards may have raised the highest priority
        self._write(change)

    def append_soon(self, change: Change) -> None:
        self._owed.append(change.record(self._table))
        with contextlib.suppress(DiskError):
            self._write()

    def append_counters(self) -> None:
        with contextlib.suppress(DiskError):
            self._append_counters()
            if time.monotonic() >= self._ledger_due:
                self._ledger_due = time.monotonic() + _LEDGER_EVERY
                if (ledger := SetLedger.of(self._table)) != self._ledger:
                    self._write(ledger)
                    self._ledger = ledger

    async def keep_up(self) -> None:
        await self._compactor.keep_up()

    async def confirm(self) -> None:
        if self._fsync == "always":
            await self._sync()

    def _append_counters(self) -> None:
        if (counters := SetCounters.of(self._table)) != self._counters:
            self._write(counters)
            self._counters = counters

    def _write(self, change: Change | None = None) -> None:
        try:
            while self._owed:
                self._journal.append(*self._owed[0])
                del self._owed[0]
            if change is not None:
                self._compactor.journal_grew(self._journal.append(*change.record(self._table)))
        except OSError as error:
            raise self._failed(error) from None

    async def _sync(self) -> None:
        try:
            await self._journal.sync()
        except OSError as error:
            raise self._failed(error) from None

    async def _sync_each_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(DiskError):
                await self._sync()

    def _failed(self, error: OSError) -> DiskError:
        cause = (
            f"shard {self._table.shard} can't write table {self._table.spec.name!r} to its disk "
            f"({error.strerror}: {self._directory})"
        )
        if not self.trouble:
            self._trouble = (
                f"{cause}. Until there is room, inserts are refused, and priority updates are "
                f"kept in memory only. Draws go on"
            )
            log.error("%s", self._trouble)
        self._compactor.journal_failed()
        return DiskError(cause)
