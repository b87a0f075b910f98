"""Replaces a table's journal by a snapshot whenever it has grown long, or has missed a change."""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from pathlib import Path

from replay_common.limits import MIB
from replay_server.core.records import Code
from replay_server.storage import layout
from replay_server.storage.journal import Journal
from replay_server.storage.restore import Restore
from replay_server.storage.snapshot import SnapshotWriter, schema_records

log = logging.getLogger("replay_server")

# A snapshot is due when the journal passes half the table's bytes and this much. Inserts wait for
# it when the journal passes all of them and the slack. That bounds the disk at three tables.
_SNAPSHOT_AFTER = 8 * MIB
_SLACK = 48 * MIB
_RECORD_WEIGHT = 1024  # a record takes as long to restore as many bytes do, however small it is
# A journal may serve as a block if it is at most this much larger than its rows would be, and at
# most this part of the table: a block stays on the disk until its last row is evicted.
_BLOCK_OVERHEAD, _BLOCK_SHARE = 1.25, 0.75
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0  # seconds


class Compactor:
    def __init__(self, restore: Restore, journal: Journal) -> None:
        self._restore, self._journal = restore, journal
        self._directory, self._table = restore.directory, restore.table
        self._blocks = restore.snapshot.blocks if restore.snapshot and not restore.damaged else {}
        self._journal_bytes = self._weight = restore.journal_bytes
        # If the current journal is the only one: the table's `inserted` when it began.
        self._journal_start: int | None = None
        self.journal_has_gaps = False
        self._due, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()

    async def start(self) -> None:
        """Leaves a sound snapshot, and no file that isn't needed."""
        restore = self._restore
        if restore.damaged or restore.snapshot is None:
            await self._save(damaged=restore.damaged, is_first=True)
        else:
            self._delete_unused(restore.snapshot.generation)

    def journal_grew(self, size: int) -> None:
        self._journal_bytes += size
        self._weight += size + _RECORD_WEIGHT
        if self._idle.is_set() and self._journal_is_long():
            self._due.set()

    def journal_failed(self) -> None:
        self.journal_has_gaps = True
        self._due.set()

    async def keep_up(self) -> None:
        while not self._idle.is_set() and self._journal_bytes > self._table.bytes + _SLACK:
            await self._idle.wait()

    async def run(self) -> None:
        pause = _FIRST_RETRY
        while True:
            await self._due.wait()
            try:
                await self.take_snapshot()
                pause = _FIRST_RETRY
            except OSError as error:
                log.warning("table %r: a snapshot failed: %s", self._table.spec.name, error)
                self._due.set()
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY)

    async def take_snapshot(self) -> None:
        as_block = self._journal_start if self._journal_is_mostly_rows() else None
        if as_block is not None:
            self._journal.append(Code.END, [])
        self._journal.rotate(schema_records(self._table))
        self._due.clear()
        self._idle.clear()
        replaced_bytes, replaced_weight = self._journal_bytes, self._weight
        try:
            await self._save(journal_as_block=as_block)
        finally:
            self._idle.set()
        self._journal_bytes -= replaced_bytes
        self._weight -= replaced_weight
        if self.journal_has_gaps and not self._due.is_set():  # the new journal has not failed
            self.journal_has_gaps = False
            log.info("table %r is reaching the disk again", self._table.spec.name)
        if self._journal_is_long():
            self._due.set()

    def _journal_is_long(self) -> bool:
        return self._weight > _SNAPSHOT_AFTER + self._table.bytes // 2

    def _journal_is_mostly_rows(self) -> bool:
        """Then it is kept as a block, and its rows are not written a second time."""
        table = self._table
        if self._journal_start is None or self.journal_has_gaps:
            return False
        if not table.size or not table.intake.keeps_order:
            return False
        rows_bytes = (table.inserted - self._journal_start) * table.bytes / table.size
        most = min(_BLOCK_OVERHEAD * rows_bytes, _BLOCK_SHARE * table.bytes + _SLACK)
        return self._weight <= most

    async def _save(
        self,
        damaged: Collection[Path] = (),
        journal_as_block: int | None = None,
        is_first: bool = False,
    ) -> None:
        """The current journal must have just begun."""
        generation, self._journal_start = self._journal.generation, None
        writer = SnapshotWriter(self._directory, self._table, generation, self._blocks)
        if journal_as_block is not None:
            writer.keep_journal(journal_as_block)
        try:
            await self._journal.sync()
            if not is_first:  # a journal with records and no snapshot would look like damage
                with contextlib.suppress(OSError):
                    self._journal.append(Code.EARLIER_SYNCED, [])
            await writer.write()
            await self._journal.sync()
            layout.set_aside(damaged)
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
