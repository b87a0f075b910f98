"""Keeps a table's changes in its journal, and copes with a disk that is full."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Container
from pathlib import Path
from typing import ClassVar, Generic

from replay_server.config import Fsync
from replay_server.core.records import Code, Encoded
from replay_server.storage.change_log import Change, ChangeLog, DiskError, T
from replay_server.storage.compactor import Compactor
from replay_server.storage.copying import copy_table

log = logging.getLogger("replay_server")

BACKGROUND = "background"  # the name of the tasks that run until their owner cancels them


class DiskLog(ChangeLog, Generic[T]):
    when_full: ClassVar[str]  # what the table does until the disk has room

    def __init__(self, compactor: Compactor[T], fsync: Fsync) -> None:
        self._compactor, self._fsync = compactor, fsync
        self._table, self._journal = compactor.table, compactor.journal
        self._owed: list[Encoded] = []  # must reach the journal before anything else does
        self._trouble = ""
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._compactor.start()
        self._owed.append((Code.EARLIER_SYNCED, []))
        self._tasks.append(asyncio.create_task(self._compactor.run(), name=BACKGROUND))
        if self._fsync == "second":
            self._tasks.append(asyncio.create_task(self._sync_each_second(), name=BACKGROUND))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._tasks:  # or it failed to start, and must add nothing
            with contextlib.suppress(DiskError):
                self._write()
            with contextlib.suppress(DiskError):
                await self._sync()
        self._tasks = []
        self._journal.close()

    @property
    def trouble(self) -> str:
        return self._trouble if self._compactor.journal_has_gaps else ""

    def append(self, change: Change[T]) -> None:
        self._write(change)

    def append_soon(self, change: Change[T]) -> None:
        self._owed.append(change.record(self._table))
        with contextlib.suppress(DiskError):
            self._write()

    async def keep_up(self) -> None:
        await self._compactor.keep_up()

    async def confirm(self) -> None:
        if self._fsync == "always":
            await self._sync()

    async def sync(self) -> None:
        self._write()
        await self._sync()

    @contextlib.asynccontextmanager
    async def between_snapshots(self) -> AsyncIterator[None]:
        async with self._compactor.turn:
            yield

    async def free_room(self) -> None:
        try:
            await asyncio.to_thread(self._compactor.delete_steps)
            await self._compactor.take_snapshot()
        except OSError:
            self._compactor.snapshot_soon()

    async def save_to(self, folder: Path) -> None:
        """The table as it is now. After a snapshot, little is left in the journal to copy."""
        async with self.between_snapshots():
            await self._compactor.take_snapshot()
            await self._copy_to(folder)

    async def _copy_to(self, folder: Path, segments: Container[int] | None = None) -> None:
        source, lengths = self._compactor.directory, {self._journal.name: self._journal.length}
        await asyncio.to_thread(copy_table, source, folder, lengths, segments)

    def _write(self, change: Change[T] | None = None) -> None:
        try:
            while self._owed:
                self._compactor.journal_grew(self._journal.append(*self._owed[0]))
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
            f"({error.strerror}: {self._compactor.directory})"
        )
        if not self.trouble:
            self._trouble = f"{cause}. Until there is room, {self.when_full}"
            log.error("%s", self._trouble)
        self._compactor.journal_failed()
        return DiskError(cause)
