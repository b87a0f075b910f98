"""The storage of a table in a data directory."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from replay_client.data.arrays import Array
from replay_client.limits import MIB
from replay_server.config import Fsync
from replay_server.core.episodes import Name
from replay_server.storage import layout
from replay_server.storage.disk import Disk, DiskError
from replay_server.storage.journal import Entry, Journal
from replay_server.storage.records import Kind
from replay_server.storage.restore import Restore
from replay_server.storage.snapshot import SnapshotWriter, schema_entries

log = logging.getLogger("replay_server")

# A snapshot is due when the journal passes half the table's bytes and this much. Inserts wait for
# it when the journal passes all of them and the slack. That bounds the disk at three tables.
_SNAPSHOT_AFTER = 8 * MIB
_SLACK = 48 * MIB
_RECORD_WEIGHT = 1024  # a record takes as long to replay as many bytes do, however small it is
_LONGEST_RETRY = 30.0
_LEDGER_EVERY = 0.25  # seconds


class DurableDisk(Disk):
    def __init__(self, restore: Restore, fsync: Fsync) -> None:
        self._restore, self._fsync = restore, fsync
        self._directory, self._state = restore.directory, restore.state
        self._blocks = restore.snapshot.blocks if restore.snapshot else {}
        self._owed: list[Entry] = []  # must reach the journal before anything else does
        self._counters: tuple[Any, ...] = ()
        self._ledger, self._ledger_due = layout.ledger_parts(restore.state), 0.0
        self._journal_bytes = self._weight = restore.journal_bytes
        # If the current journal is the only one: the table's `inserted` when it began.
        self._journal_start: int | None = None
        self._due, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        restore = self._restore
        _set_aside(restore.unsound)
        if restore.damaged:  # all is written anew, and the damaged files are kept for the user
            restore.generation, restore.length = restore.generation + 1, 0
            self._blocks = {}
        for path in layout.journals_in(self._directory).values():
            layout.sync_path(path)
        self._journal = Journal(self._directory, restore.generation, restore.length)
        if restore.damaged or restore.snapshot is None:
            await self._save(damaged=restore.damaged)
        else:
            self._delete_unused(restore.snapshot.generation)
        starts = np.array(self._state.keys.starts, "<i8")
        self._owed = [(Kind.EARLIER_SYNCED, []), (Kind.KEYS, [starts]), (Kind.LEDGER, self._ledger)]
        self.record_counters()
        self._tasks.append(asyncio.create_task(self._take_snapshots()))
        if self._fsync == "second":
            self._tasks.append(asyncio.create_task(self._sync_each_second()))

    async def close(self) -> None:
        if not self._tasks:
            return
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.record_counters()
        self._append_ledger()
        with contextlib.suppress(DiskError):
            await self._sync()
        self._journal.close()

    def record_schema(self) -> None:
        self._owed += schema_entries(self._state)
        self._try_to_append()

    def record_insert(self, writer: int, refused: Collection[Name], now: float, raw: bytes) -> None:
        head = layout.INSERT.pack(self._state.inserted, writer, now)
        # The counters first: peers may have raised the priority that these steps will get.
        self._append_counters()
        self._append((Kind.INSERT, [head, layout.pairs_to_part(refused) if refused else b"", raw]))

    def record_dismissal(self, writer: int, now: float) -> bool:
        head = layout.INSERT.pack(self._state.inserted, writer, now)
        return self._try_to_append((Kind.DISMISS, [head]))

    def record_updates(self, keys: Array, priorities: Array) -> None:
        self._try_to_append((Kind.UPDATE, [keys, priorities]))

    def record_counters(self) -> None:
        with contextlib.suppress(DiskError):
            self._append_counters()

    def record_ledger(self) -> None:
        if time.monotonic() >= self._ledger_due:
            self._append_ledger()

    async def keep_up(self) -> None:
        while not self._idle.is_set() and self._journal_bytes > self._state.bytes + _SLACK:
            await self._idle.wait()

    async def confirm(self) -> None:
        if self._fsync == "always":
            await self._sync()

    def _append_ledger(self) -> None:
        parts = layout.ledger_parts(self._state)
        if parts != self._ledger and self._try_to_append((Kind.LEDGER, parts)):
            self._ledger, self._ledger_due = parts, time.monotonic() + _LEDGER_EVERY

    def _append_counters(self) -> None:
        if (counters := layout.counters_of(self._state)) != self._counters:
            self._append((Kind.COUNTERS, [layout.COUNTERS.pack(*counters)]))
            self._counters = counters

    def _try_to_append(self, *entries: Entry) -> bool:
        try:
            self._append(*entries)
        except DiskError:
            return False
        return True

    def _append(self, *entries: Entry) -> None:
        try:
            while self._owed:
                self._journal.append(*self._owed[0])
                del self._owed[0]
            for entry in entries:
                size = self._journal.append(*entry)
                self._journal_bytes += size
                self._weight += size + _RECORD_WEIGHT
        except OSError as error:
            raise self._failed(error) from None
        if self._idle.is_set() and self._weight > _SNAPSHOT_AFTER + self._state.bytes // 2:
            self._due.set()

    async def _sync(self) -> None:
        try:
            await self._journal.sync()
        except OSError as error:
            raise self._failed(error) from None

    def _failed(self, error: OSError) -> DiskError:
        state = self._state
        cause = (
            f"shard {state.shard} can't write table {state.spec.name!r} to its disk "
            f"({error.strerror}: {self._directory})"
        )
        if not self.trouble:
            self.trouble = (
                f"{cause}. Until there is room, inserts are refused, and priority updates are "
                f"kept in memory only. Draws go on"
            )
            log.error("%s", self.trouble)
        self._due.set()  # a snapshot will hold what the journal missed
        return DiskError(cause)

    async def _sync_each_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(DiskError):
                await self._sync()

    async def _take_snapshots(self) -> None:
        pause = 0.5
        while True:
            await self._due.wait()
            self._idle.clear()
            try:
                await self._take_snapshot()
                pause = 0.5
            except OSError as error:
                log.warning("table %r: a snapshot failed: %s", self._state.spec.name, error)
                self._due.set()
                pause = min(2 * pause, _LONGEST_RETRY)
            finally:
                self._idle.set()
            if pause > 0.5:
                await asyncio.sleep(pause)
            else:
                self._try_to_append()  # the next may be due already

    async def _take_snapshot(self) -> None:
        as_block = self._journal_start if self._journal_is_mostly_rows() else None
        if as_block is not None:
            self._journal.append(Kind.END, [])
        self._journal.rotate(schema_entries(self._state))
        self._due.clear()
        replaced_bytes, replaced_weight = self._journal_bytes, self._weight
        await self._save(journal_as_block=as_block)
        self._journal_bytes -= replaced_bytes
        self._weight -= replaced_weight
        if self.trouble and not self._due.is_set():
            self.trouble = ""
            log.info("table %r is reaching the disk again", self._state.spec.name)

    def _journal_is_mostly_rows(self) -> bool:
        """Then it is kept as a block, and its rows are not written a second time."""
        state = self._state
        # An episodic table's journal holds steps as they came, not as they entered the ring.
        if self._journal_start is None or state.spec.kind == "episodic" or not state.size:
            return False
        if self.trouble:  # a sync that failed may have lost some of it
            return False
        rows_bytes = (state.inserted - self._journal_start) * state.bytes / state.size
        return self._weight <= min(1.25 * rows_bytes, 0.75 * state.bytes + _SLACK)

    async def _save(
        self, damaged: Collection[Path] = (), journal_as_block: int | None = None
    ) -> None:
        """The current journal must have just begun."""
        generation, self._journal_start = self._journal.generation, None
        writer = SnapshotWriter(self._directory, self._state, generation, self._blocks)
        if journal_as_block is not None:
            writer.keep_journal(journal_as_block)
        try:
            await self._journal.sync()
            if self._tasks:
                self._try_to_append((Kind.EARLIER_SYNCED, []))
            await writer.write()
            await self._journal.sync()
            _set_aside(damaged)
            await asyncio.to_thread(writer.commit)
        except OSError:
            await asyncio.to_thread(writer.discard)
            raise
        self._blocks, self._journal_start = writer.snapshot.blocks, writer.snapshot.inserted
        await asyncio.to_thread(self._delete_unused, generation)

    def _delete_unused(self, generation: int) -> None:
        unused = [path for n, path in layout.journals_in(self._directory).items() if n < generation]
        unused += [
            path for path in layout.blocks_in(self._directory) if path.name not in self._blocks
        ]
        for path in [*unused, self._directory / layout.NEW_SNAPSHOT]:
            path.unlink(missing_ok=True)


def _set_aside(paths: Collection[Path]) -> None:
    for path in paths:
        if path.exists():
            (folder := path.parent / layout.SET_ASIDE).mkdir(exist_ok=True)
            path.replace(folder / path.name)
