"""Frees a disk table's room: deletes the segments that are unused, and empties wasteful ones."""

import asyncio
import logging

import numpy as np

from replay_common.arrays import Array, spans
from replay_common.limits import MIB
from replay_server.core import file_limits
from replay_server.core.store.filed import FiledColumn
from replay_server.core.store.segments import segments_of
from replay_server.core.table import TableShard
from replay_server.storage.change_log import ChangeLog, DiskError
from replay_server.storage.segments.changes import KeepSegments, MoveChunks
from replay_server.storage.segments.files import SegmentFiles
from replay_server.storage.segments.reading import Readers

log = logging.getLogger("replay_server")

_MOVED_BYTES, _MOVED_CHUNKS = 8 * MIB, 4096  # at once: requests wait while they are written
_SEARCHED_CHUNKS = 1 << 18  # between two requests
_RETRY = 5.0  # seconds


class Sweeper:
    def __init__(
        self, table: TableShard, files: SegmentFiles, readers: Readers, changes: ChangeLog
    ) -> None:
        self._table, self._files, self._readers, self._changes = table, files, readers, changes
        self.turn = asyncio.Lock()  # held while segments are deleted, or copies await their record
        self._due, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()

    def check(self) -> None:
        """Call this whenever the table may have grown or evicted."""
        files = self._files
        # Full segments are synced whatever `fsync` says, since a start has to read what was not.
        if files.total_bytes > files.kept_bytes or len(files.unsynced) > 1 or self._is_wasteful():
            self._due.set()

    async def keep_up(self) -> None:
        """Waits while the files have outgrown their limit, and room is on its way."""
        while not self._idle.is_set() and self._is_behind():
            await self._idle.wait()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._idle.clear()
            try:
                await self.delete_unused()
                await self._changes.sync()
                if self._is_wasteful():
                    await self._empty(self._sparsest())
            except (OSError, DiskError) as error:
                log.warning("table %r can't free room: %s", self._table.spec.name, error)
                self._idle.set()
                await asyncio.sleep(_RETRY)
                self._due.set()
            finally:
                self._idle.set()

    async def delete_unused(self) -> None:
        async with self.turn:
            if numbers := self._files.retire_unused():
                self._changes.append(KeepSegments.of(self._table))
                await self._changes.sync()  # or a power cut could bring back steps without chunks
                await self._delete(numbers)

    async def delete_cleared(self) -> None:
        """Await nothing between a clear and this."""
        numbers = self._files.retire_unused()
        async with self.turn:
            await self._delete([number for number in numbers if number in self._files.retired])

    async def _delete(self, numbers: list[int]) -> None:
        await self._readers.done_with(numbers)
        await self._files.delete(numbers)

    def _is_wasteful(self) -> bool:
        return self._files.waste > file_limits.allowed_waste(self._table)

    def _is_behind(self) -> bool:
        files, table = self._files, self._table
        most = files.used_bytes + 2 * file_limits.allowed_waste(table)
        if limit := table.spec.max_file_bytes:
            most = min(most, limit - table.bytes)
        return files.total_bytes > most

    def _sparsest(self) -> list[int]:
        """The segments that take the least moving to bring the waste to half of what is allowed."""
        files, chosen = self._files, []
        files.seal()
        excess = files.waste - file_limits.allowed_waste(self._table) // 2
        for number in sorted(files.used, key=lambda each: files.used[each] / files.sizes[each]):
            if excess > 0:
                chosen.append(number)
                excess -= files.sizes[number] - files.used[number]
        return chosen

    async def _empty(self, segments: list[int]) -> None:
        for column in self._table.store.filed.values():
            numbers, references = await _chunks_in(column, segments)
            most = min(_MOVED_BYTES, file_limits.segment_bytes(self._table))  # copies take room too
            for span in spans(references["size"].astype(np.int64), _MOVED_CHUNKS, most):
                await self._move(column, numbers[span], references[span])
                await self.delete_unused()

    async def _move(self, column: FiledColumn, numbers: Array, references: Array) -> None:
        async with self.turn:
            if not (held := column.still_holds(numbers, references)).any():
                return
            numbers, references = numbers[held], references[held]
            # A damaged chunk moves as it is, and its digest still gives it away.
            blobs = await self._readers.read(self._files.read_unchecked, references)
            references["place"] = self._files.write(blobs)
            await self._files.sync()
            held = column.still_holds(numbers, references)
            numbers, references = numbers[held], references[held]
            self._changes.append(MoveChunks(references["origin"], references["place"]))
            column.repoint(numbers, references)


async def _chunks_in(column: FiledColumn, segments: list[int]) -> tuple[Array, Array]:
    """Their numbers and references, by place, so that one segment after another is emptied."""
    numbers, found, start = [], [], 0
    while len(references := column.references[start : start + _SEARCHED_CHUNKS]):
        inside = np.flatnonzero(np.isin(segments_of(references), segments))
        numbers.append(start + inside)
        found.append(references[inside])
        start += _SEARCHED_CHUNKS
        await asyncio.sleep(0)
    order = np.argsort((references := np.concatenate(found))["place"])
    return np.concatenate(numbers)[order], references[order]
