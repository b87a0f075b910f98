"""A disk table's storage: a ring's journal, with the chunks in segments beside it."""

import asyncio
import contextlib
from collections.abc import Container
from pathlib import Path

import numpy as np

from replay_common.chunks import Chunks
from replay_common.limits import MIB
from replay_server.config import Fsync
from replay_server.core.store.filed import Filed
from replay_server.core.table import TableShard
from replay_server.storage.change_log import Change
from replay_server.storage.ring.changes import Insert
from replay_server.storage.ring.compactor import RingCompactor
from replay_server.storage.ring.log import RingLog
from replay_server.storage.ring.restore import RingRestore
from replay_server.storage.segments.changes import FiledInsert, segment_records
from replay_server.storage.segments.reading import Readers
from replay_server.storage.segments.sweeper import Sweeper

_SHORT_JOURNAL, _LONG_JOURNAL = MIB // 4, 8 * MIB


class SegmentCompactor(RingCompactor):
    """A record stands for megabytes here, so a start is quick only if it has few to apply."""

    def _journal_is_long(self) -> bool:
        part_of_limit = self.table.spec.max_file_bytes // 64 or _LONG_JOURNAL
        least = min(max(part_of_limit, _SHORT_JOURNAL), _LONG_JOURNAL)
        return self._weight > least + self.table.bytes // 16

    def _journal_is_mostly_rows(self) -> bool:
        return False


class SegmentLog(RingLog):
    compactor_type = SegmentCompactor

    def __init__(self, restore: RingRestore, fsync: Fsync) -> None:
        super().__init__(restore, fsync)
        self._files, self._readers = restore.segments.files, Readers(self._table.spec.name)
        self._sweeper = Sweeper(self._table, self._files, self._readers, self)
        self._journal.sync_first = self._files.sync

    async def start(self) -> None:
        await self._files.sync()
        await super().start()
        # The restore may have followed moves from past a torn record, where the journal now ends.
        self._owed += segment_records(self._table)
        self._tasks.append(asyncio.create_task(self._sweeper.run()))

    async def close(self) -> None:
        self._readers.close()
        await super().close()
        self._files.seal()

    def append(self, change: Change[TableShard]) -> None:
        super().append(FiledInsert(**vars(change)) if isinstance(change, Insert) else change)

    def append_counters(self) -> None:
        super().append_counters()
        self._sweeper.check()

    async def keep_up(self) -> None:
        await super().keep_up()
        await self._sweeper.keep_up()

    async def free_room(self) -> None:
        """The catalogue has the clear, so the segments need not wait for a journal with room."""
        with contextlib.suppress(OSError):  # the sweeper tries again
            await self._sweeper.delete_cleared()
        await super().free_room()

    async def _copy_to(self, folder: Path, segments: Container[int] | None = None) -> None:
        async with self._sweeper.turn:
            self._files.seal()
            await super()._copy_to(folder, range(self._files.next_number))
            await self._files.sync()

    async def fetch(self, chunks: dict[int, Chunks]) -> None:
        if filed := {n: each for n, each in chunks.items() if isinstance(each, Filed)}:
            references = np.concatenate([each.references for each in filed.values()])
            blobs, start = await self._readers.read(self._files.read_views, references), 0
            for number, each in filed.items():
                own = blobs[start : (start := start + len(each.rows))]
                are_values = number in self._table.schema.varying  # which are compared and decoded
                chunks[number] = each.holding(list(map(bytes, own)) if are_values else own)
