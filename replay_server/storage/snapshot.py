"""Writes a snapshot while the table goes on changing.

Only what may change is copied at the moment at which the new journal begins. Rows and masses are
read afterwards, a slice at a time, and that is sound: a row never changes, one that is evicted
meanwhile is evicted by the journal too, and the journal sets again any mass that has changed.
"""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from replay_client.limits import MIB
from replay_client.wire.schemas import write_schema
from replay_server.core.episodes import EpisodeStore
from replay_server.core.state import TableState
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.journal import Entry
from replay_server.storage.records import Kind, encode

_SLICE_BYTES = 2 * MIB  # what requests wait for
_BLOCK_SLICES = 16  # a block is deleted only once all its rows are evicted
_STEPS_OF_EACH = 8


def schema_entries(state: TableState) -> list[Entry]:
    """Every file begins with the schema, so that each can be salvaged without the others."""
    if state.table is None:
        return []
    return [(Kind.SCHEMA, [write_schema(state.table.schema).SerializeToString()])]


class SnapshotWriter:
    def __init__(
        self, directory: Path, state: TableState, generation: int, blocks: dict[str, int]
    ) -> None:
        """Call this as journal `generation` begins. `blocks` are those of the last snapshot."""
        self._directory, self._state, self._table = directory, state, state.table
        self.snapshot = layout.Snapshot(
            name=state.spec.name,
            settings=layout.fixed_settings(state),
            generation=generation,
            inserted=state.inserted,
            counters=layout.counters_of(state),
            key_starts=state.keys.starts,
            ledger=(state.ledger.inserted, state.ledger.sampled),
            newest=state.newest,
            blocks={name: stop for name, stop in blocks.items() if stop > state.evicted},
        )
        if state.table is not None and isinstance(state.table.store, EpisodeStore):
            self.snapshot.breaks = state.table.store.breaks()
        self._schema = schema_entries(state)
        # Open episodes can be as large as the table, so their copy goes to a file.
        self._moment = tempfile.SpooledTemporaryFile(_SLICE_BYTES, dir=str(directory))  # noqa: SIM115
        for kind, parts in self._changing_entries():
            self._moment.writelines(encode(kind, parts))
        self._made: list[Path] = []

    def _changing_entries(self) -> Iterator[Entry]:
        state, table = self._state, self._table
        yield Kind.LEDGER, layout.ledger_parts(state)
        if table is None:
            return
        pairs = [state.sequences.items(), table.open_episodes]
        yield Kind.WRITERS, [*map(layout.pairs_to_part, pairs), np.array(state.skipped, "<u8")]
        for writer, (stamps, positions) in state.priorities.awaited.items():
            yield Kind.AWAITED, [layout.NUMBER.pack(writer), stamps, positions]
        for waiting in table.unfinished.waiting() if table.unfinished else ():
            yield Kind.UNFINISHED, layout.rows_to_parts(0, table.store.hand_out(waiting))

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
        if self._table is not None:
            position = max(self.snapshot.blocks.values(), default=0)
            while (position := max(position, self._table.ring.tail)) < self.snapshot.inserted:
                name = layout.block_name(self.snapshot.generation, position)
                await self._write_file(name, self._block(self._table, name, position))
                position = self.snapshot.blocks[name]
        with self._moment:
            await self._write_file(layout.NEW_SNAPSHOT, self._entries())

    def commit(self) -> None:
        """The journal must be synced first: it accounts for all that was evicted meanwhile."""
        layout.sync_path(self._directory)
        self._made = []
        (self._directory / layout.NEW_SNAPSHOT).replace(self._directory / layout.SNAPSHOT)
        layout.sync_path(self._directory)

    def discard(self) -> None:
        self._moment.close()
        for path in self._made:
            path.unlink(missing_ok=True)

    def _block(self, table: TableShard, name: str, start: int) -> Iterator[Entry]:
        yield from self._schema
        end, room = self.snapshot.inserted, _BLOCK_SLICES
        while room > 0 and (start := max(start, table.ring.tail)) < end:
            steps = max(_SLICE_BYTES * len(table.ring) // table.store.bytes, 1)
            # A record repeats one observation of each episode, so give it several steps of each.
            slices = min(_STEPS_OF_EACH * len(table.open_episodes) // steps + 1, _BLOCK_SLICES)
            stop, room = min(start + slices * steps, end), room - slices
            packed = table.store.hand_out(table.store.read(start, stop))
            yield Kind.ROWS, layout.rows_to_parts(start, packed)
            start = stop
        self.snapshot.blocks[name] = min(start, end)

    def _entries(self) -> Iterator[Entry | IO[bytes]]:
        yield Kind.STATE, [self.snapshot.model_dump_json().encode()]
        yield from self._schema
        yield self._moment
        table, start, end = self._table, 0, self.snapshot.inserted
        while table and table.masses is not None and (start := max(start, table.ring.tail)) < end:
            stop = min(start + _SLICE_BYTES // 8, end)
            yield (
                Kind.MASSES,
                [layout.NUMBER.pack(start), table.ring.read(table.masses, start, stop)],
            )
            start = stop

    async def _write_file(self, name: str, entries: Iterator[Entry | IO[bytes]]) -> None:
        """Each entry is made on the event loop, and written on a thread."""
        self._made.append(path := self._directory / name)
        with await asyncio.to_thread(path.open, "wb") as file:
            for entry in entries:
                await asyncio.to_thread(_put, file, entry)
            await asyncio.to_thread(_put, file, (Kind.END, []))
        await asyncio.to_thread(layout.sync_path, path)


def _put(file: IO[bytes], entry: Entry | IO[bytes]) -> None:
    if isinstance(entry, tuple):
        file.writelines(encode(*entry))
    else:
        entry.seek(0)
        shutil.copyfileobj(entry, file)
    file.flush()
