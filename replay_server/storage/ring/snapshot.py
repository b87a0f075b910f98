"""A snapshot of a ring, which is written while the table goes on changing.

Only what may change is copied at the moment at which the new journal begins. Rows and masses are
read afterwards, a slice at a time, and that is sound: a row that is evicted meanwhile is evicted by
the journal too, and the journal sets again any mass or mutable field that has changed.
"""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from pydantic import Field

from replay_common.limits import MIB
from replay_server.core.altering import selection
from replay_server.core.records import Code, Encoded
from replay_server.core.store.columns import BlobColumn
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.files import frame
from replay_server.storage.layout import Count, Settings, State
from replay_server.storage.ring.changes import (
    AppendRows,
    SetCounters,
    SetLedger,
    SetSchema,
    WriteBack,
)
from replay_server.storage.segments.changes import segment_records
from replay_server.storage.snapshot import SnapshotWriter

_SLICE_BYTES = 2 * MIB  # requests wait while one slice is read
_FILED_SLICE_BYTES = 64 * MIB  # a move back to memory reads a record's chunks all at once
_BLOCK_SLICES = 16  # a block is deleted only once all its rows are evicted
# A record repeats one observation of each episode in it, so it should hold several steps of each.
_STEPS_OF_EACH = 8


class RingState(State):
    inserted: Count
    counters: tuple[Count, Count, Count, Count, float]  # as in `SetCounters`
    key_starts: list[tuple[Count, Count]]
    ledger: tuple[list[Count], list[Count]]
    newest: tuple[float, int, int]
    blocks: dict[str, int]  # each file, oldest first, and the position after its last row
    # Blocks are written once, so they don't show that an episode was truncated and then went on.
    breaks: list[tuple[int, int, Count]] = Field(default=[])  # sender, episode and first step
    first: Count = 0  # the position at which the table was last cleared


def stored_settings(table: TableShard) -> Settings:
    return selection(table.spec) | {"compression": table.spec.compression}


def schema_records(table: TableShard) -> list[Encoded]:
    return [SetSchema(table.schema).record(table)] if table.schema else []


class RingSnapshot(SnapshotWriter):
    def __init__(
        self, directory: Path, table: TableShard, generation: int, blocks: dict[str, int]
    ) -> None:
        """Call this as journal `generation` begins. `blocks` are those of the last snapshot."""
        super().__init__(directory)
        self._table = table
        self.state = RingState(
            name=table.spec.name,
            settings=stored_settings(table),
            generation=generation,
            epoch=table.epoch,
            first=table.first,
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
        for record in itertools.chain(table.save(), segment_records(table)):
            self._copied.writelines(frame(*record))

    def keep_journal(self, start: int) -> None:
        """Makes the journal that has just ended the block of the rows from `start` on."""
        generation = self.state.generation
        path = self._directory / layout.block_name(generation, start)
        with contextlib.suppress(OSError):  # where there are no hard links, rows are written
            path.hardlink_to(self._directory / layout.journal_name(generation - 1))
            self._made.append(path)
            self.state.blocks[path.name] = self.state.inserted

    async def write(self) -> None:
        position = max(self.state.blocks.values(), default=0)
        while (position := max(position, self._table.evicted)) < self.state.inserted:
            name = layout.block_name(self.state.generation, position)
            await self._write_file(name, self._block(name, position))
            position = self.state.blocks[name]
        with self._copied:
            await self._write_file(layout.NEW_SNAPSHOT, self._records())

    def discard(self) -> None:
        self._copied.close()
        super().discard()

    def _block(self, name: str, start: int) -> Iterator[Encoded]:
        yield from self._schema
        table, end, room = self._table, self.state.inserted, _BLOCK_SLICES
        while room > 0 and (start := max(start, table.evicted)) < end:
            steps = max(_SLICE_BYTES * len(table.ring) // table.store.bytes, 1)  # in one slice
            slices = min(_STEPS_OF_EACH * len(table.store.open) // steps + 1, _BLOCK_SLICES)
            stop, room = min(start + slices * steps, end), room - slices
            stop = start + table.store.steps_within(
                start, stop, 2 * slices * _SLICE_BYTES, BlobColumn.first_sizes
            )
            stop = start + table.store.steps_filed_within(start, stop, _FILED_SLICE_BYTES)
            yield AppendRows(start, table.store.read(start, stop)).record(table)
            start = stop
        self.state.blocks[name] = min(start, end)

    def _records(self) -> Iterator[Encoded | IO[bytes]]:
        yield Code.STATE, [self.state.model_dump_json().encode()]
        yield from self._schema
        yield self._copied
        yield from self._table.selector.save_steps(self.state.inserted, _SLICE_BYTES)
        yield from self._written_back()

    def _written_back(self) -> Iterator[Encoded]:
        table, start, end = self._table, 0, self.state.inserted
        columns = {number: table.store.columns[number].cells for number in table.store.written}
        steps = _SLICE_BYTES // (8 + sum(cells.shape[1] for cells in columns.values())) + 1
        while columns and (start := max(start, table.evicted)) < end:
            stop = min(start + steps, end)
            fields = {n: table.ring.read(cells, start, stop) for n, cells in columns.items()}
            yield WriteBack(np.arange(start, stop), fields).record(table)
            start = stop
