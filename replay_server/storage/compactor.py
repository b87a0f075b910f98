"""Replaces a table's journal by a snapshot whenever it has grown long, or has missed a change."""

import abc
import asyncio
import contextlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any, Generic

from replay_common.limits import MIB
from replay_server.core.records import Code
from replay_server.storage import layout
from replay_server.storage.change_log import T
from replay_server.storage.restore import Restore
from replay_server.storage.snapshot import SnapshotWriter

log = logging.getLogger("replay_server")

SLACK = 48 * MIB  # Inserts wait for a snapshot once the journal passes the table's bytes and this.
_RECORD_WEIGHT = 1024  # a record takes as long to restore as many bytes do, however small it is
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0  # seconds


class Compactor(abc.ABC, Generic[T]):
    slack = SLACK

    def __init__(self, restore: Restore[T, Any]) -> None:
        self._restore, self.journal = restore, restore.open_journal()
        self.directory, self.table = restore.directory, restore.table
        self._journal_bytes = self._weight = restore.journal_bytes
        self.journal_has_gaps = False
        self._due, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self.turn = asyncio.Lock()  # held while a snapshot is taken

    @abc.abstractmethod
    def _journal_is_long(self) -> bool: ...

    @abc.abstractmethod
    def _writer(self) -> SnapshotWriter:
        """For the journal that has just begun."""

    def _begin_journal(self) -> None:
        self.journal.rotate([])

    def _committed(self) -> None:
        """The last writer's snapshot is now the table's."""

    def delete_steps(self) -> None:
        """The table was cleared. Deletes the files that a restore will not read."""
        return None

    async def start(self) -> None:
        """Leaves a sound snapshot, and no file that isn't needed."""
        restore = self._restore
        if restore.damaged or restore.state is None:
            await self._save(damaged=restore.damaged, is_first=True)
        else:
            self._delete_unused(restore.state.generation)
            if restore.state.epoch < self.table.epoch:  # it stopped before it had freed the room
                self._due.set()

    def journal_grew(self, size: int) -> None:
        self._journal_bytes += size
        self._weight += size + _RECORD_WEIGHT
        self.check()

    def check(self) -> None:
        """Starts a snapshot if one is due."""
        if self._idle.is_set() and self._journal_is_long():
            self._due.set()

    def snapshot_soon(self) -> None:
        self._due.set()

    def journal_failed(self) -> None:
        self.journal_has_gaps = True
        self._due.set()

    async def keep_up(self) -> None:
        while not self._idle.is_set() and self._journal_bytes > self.table.bytes + self.slack:
            await self._idle.wait()

    async def run(self) -> None:
        pause = _FIRST_RETRY
        while True:
            await self._due.wait()
            try:
                async with self.turn:
                    await self.take_snapshot()
                pause = _FIRST_RETRY
            except OSError as error:
                log.warning("table %r: a snapshot failed: %s", self.table.spec.name, error)
                self._due.set()
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY)

    async def take_snapshot(self) -> None:
        self._begin_journal()
        self._due.clear()
        self._idle.clear()
        replaced_bytes, replaced_weight = self._journal_bytes, self._weight
        try:
            await self._save()
        finally:
            self._idle.set()
        self._journal_bytes -= replaced_bytes
        self._weight -= replaced_weight
        if self.journal_has_gaps and not self._due.is_set():  # the new journal has not failed
            self.journal_has_gaps = False
            log.info("table %r is reaching the disk again", self.table.spec.name)
        self.check()

    async def _save(self, damaged: Collection[Path] = (), is_first: bool = False) -> None:
        """The current journal must have just begun."""
        generation, writer = self.journal.generation, self._writer()
        try:
            await self.journal.sync()
            if not is_first:  # a journal with records and no snapshot would look like damage
                with contextlib.suppress(OSError):
                    self.journal.append(Code.EARLIER_SYNCED, [])
            await writer.write()
            await self.journal.sync()
            layout.set_aside(damaged)
            await asyncio.to_thread(writer.commit)
        except OSError:
            await asyncio.to_thread(writer.discard)
            raise
        self._committed()
        await asyncio.to_thread(self._delete_unused, generation)

    def _delete_unused(self, generation: int) -> None:
        unused = [path for n, path in layout.journals_in(self.directory).items() if n < generation]
        for path in [*unused, self.directory / layout.NEW_SNAPSHOT]:
            path.unlink(missing_ok=True)
