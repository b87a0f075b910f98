"""Writes a snapshot while the table goes on changing.

Only what may change is copied at the moment at which the new journal begins. Rows and masses are
read afterwards, a slice at a time, and that is sound: a row never changes, one that is evicted
meanwhile is evicted by the journal too, and the journal sets again any mass that has changed.
"""

import asyncio
import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from replay_common.limits import MIB
from replay_server.core.records import Code, Encoded
from replay_server.core.store.columns import BlobColumn
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.changes import AppendRows, SetCounters, SetLedger, SetSchema
from replay_server.storage.files import frame, sync_path

_SLICE_BYTES = 2 * MIB  # requests wait while one slice is read
_BLOCK_SLICES = 16  # a block is deleted only once all its rows are evicted
# A record repeats one observation of each episode in it, so it should hold several steps of each.
_STEPS_OF_EACH = 8


def schema_records(table: TableShard) -> list[Encoded]:
    return [SetSchema(table.schema).record(table)] if table.schema else []


class SnapshotWriter:
    def __init__(
        self, directory: Path, table: TableShard, generation: int, blocks: dict[str, int]
    ) -> None:
        """Call this as journal `generation` begins. `blocks` are those of the last snapshot."""
        self._directory, self._table = directory, table
        self.snapshot = layout.Snapshot(
            name=table.spec.name,
            settings=layout.fixed_settings(table),
            generation=generation,
            inserted=table.inserted,
            counters=dataclasses.astuple(SetCounters.of(table)),
            key_starts=table.keys.starts,
            ledger=(table.ledger.inserted, table.ledger.sampled),
            newest=table.newest,
            blocks={name: stop for name, stop in blocks.items() if stop > table.evicted},
            breaks=table.store.breaks(),
        )
        self._schema = schema_records(table)
        # Open episodes can be as large as the table, so their copy goes to a file.
        self._copied = tempfile.SpooledTemporaryFile(_SLICE_BYTES, dir=str(directory))  # noqa: SIM115
        self._copied.writelines(frame(*SetLedger.of(table).record(table)))
        for record in table.save():
            self._copied.writelines(frame(*record))
        self._made: list[Path] = []

    def keep_journal(self, start: int) -> None:
        """Makes the journal that has just ended the block of the rows from `start` on."""
        generation = self.snapshot.generation
        path = self._directory / layout.block_name(generation, start)
        with contextlib.suppress(OSError):  # where there are no hard links, rows are written
            path.hardlink_to(self._directory / layout.journal_name(generation - 1))
            self._made.append(path)
            self.snapshot.blocks[path.name] = self.snapshot.inserted

    async def write(self) -> None:
        """Leaves it beside the last one, for `commit`."""
        position = max(self.snapshot.blocks.values(), default=0)
        while (position := max(position, self._table.evicted)) < self.snapshot.inserted:
            name = layout.block_name(self.snapshot.generation, position)
            await self._write_file(name, self._block(name, position))
            position = self.snapshot.blocks[name]
        with self._copied:
            await self._write_file(layout.NEW_SNAPSHOT, self._records())

    def commit(self) -> None:
        """The journal must be synced first: it accounts for all that was evicted meanwhile."""
        sync_path(self._directory)
        self._made = []
        (self._directory / layout.NEW_SNAPSHOT).replace(self._directory / layout.SNAPSHOT)
        sync_path(self._directory)

    def discard(self) -> None:
        self._copied.close()
        for path in self._made:
            path.unlink(missing_ok=True)

    def _block(self, name: str, start: int) -> Iterator[Encoded]:
        yield from self._schema
        table, end, room = self._table, self.snapshot.inserted, _BLOCK_SLICES
        while room > 0 and (start := max(start, table.evicted)) < end:
            steps = max(_SLICE_BYTES * table.size // table.store.bytes, 1)  # in one slice
            slices = min(_STEPS_OF_EACH * len(table.store.open) // steps + 1, _BLOCK_SLICES)
            stop, room = min(start + slices * steps, end), room - slices
            stop = start + table.store.steps_within(
                start, stop, 2 * slices * _SLICE_BYTES, BlobColumn.first_sizes
            )
            yield AppendRows(start, table.store.read(start, stop)).record(table)
            start = stop
        self.snapshot.blocks[name] = min(start, end)

    def _records(self) -> Iterator[Encoded | IO[bytes]]:
        yield Code.STATE, [self.snapshot.model_dump_json().encode()]
        yield from self._schema
        yield self._copied
        yield from self._table.selector.save_steps(self.snapshot.inserted, _SLICE_BYTES)

    async def _write_file(self, name: str, records: Iterator[Encoded | IO[bytes]]) -> None:
        """Each record is made on the event loop, and written on a thread."""
        self._made.append(path := self._directory / name)
        with await asyncio.to_thread(path.open, "wb") as file:
            for record in records:
                await asyncio.to_thread(_put, file, record)
            await asyncio.to_thread(_put, file, (Code.END, []))
        await asyncio.to_thread(sync_path, path)


def _put(file: IO[bytes], record: Encoded | IO[bytes]) -> None:
    if isinstance(record, tuple):
        file.writelines(frame(*record))
    else:
        record.seek(0)
        shutil.copyfileobj(record, file)
    file.flush()
