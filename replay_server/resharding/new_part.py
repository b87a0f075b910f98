"""Writes a new shard's part of a table, without holding its steps."""

import dataclasses
import shutil
from collections.abc import Iterable
from pathlib import Path

from replay_common.arrays import Array, picked
from replay_common.limits import MIB
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_server.core.records import NUMBER, Buffers, Code, Encoded
from replay_server.core.store.store import Store
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.files import frame, sync_path
from replay_server.storage.ring.changes import SetCounters, SetLedger
from replay_server.storage.ring.snapshot import RingState, schema_records, stored_settings
from replay_server.storage.segments.changes import segment_records
from replay_server.storage.segments.files import SegmentFiles

_BLOCK_BYTES = 32 * MIB  # a block is deleted only once all its rows are evicted
_END: Encoded = Code.END, []


class _KeptSegments(SegmentFiles):
    def release(self, references: Array) -> None:
        """The chunks still count once the table forgets them, so segments get their usual size."""


class NewPart:
    def __init__(self, folder: Path, table: TableShard, schema: Schema) -> None:
        """`table` is new. It is there for the counters, and never gets a step."""
        self._folder, self.table, self.size = folder, table, 0
        self._segments = table.segments = _KeptSegments(folder, table)
        if schema:
            table.set_schema(schema)
        self._last_filed: Steps | None = None
        self._blocks: dict[str, int] = {}
        self._block: Path | None = None  # the one that has no end yet
        self._masses = folder / "masses"  # They follow the state, which is known only at the end.
        folder.mkdir()
        self._masses.touch()

    @property
    def inserted(self) -> int:
        return self.table.evicted + self.size

    def append(self, steps: Steps, store: Store) -> None:
        """`store` holds their chunks. Their `priorities` are masses."""
        if self._block is None:
            self._block = self._folder / layout.block_name(0, self.inserted)
            _append(self._block, schema_records(self.table))
        _append(self._block, [(Code.ROWS, self._encoded(steps, store))])
        if steps.priorities is not None:
            masses = picked(steps.priorities, steps.order())
            _append(self._masses, [(Code.MASSES, [NUMBER.pack(self.inserted), masses])])
        self.size += steps.count
        self._blocks[self._block.name] = self.inserted
        if self._block.stat().st_size >= _BLOCK_BYTES:
            self._end_block()

    def _encoded(self, steps: Steps, store: Store) -> Buffers:
        """A disk table's chunks go to its segments, and the record only refers to them."""
        if not (own := self.table.store).filed:
            return store.encode(self.inserted, steps)
        filed = own.take_in(store.hand_out(steps))
        if self._last_filed is not None:  # only now, so a chunk that both have is written once
            own.release(self._last_filed)
        self._last_filed = filed
        return own.encode(self.inserted, filed)

    def finish(self, with_ratio: bool) -> None:
        """With no keys in the snapshot, the shard's first start draws new ones at random."""
        self._end_block()
        self._segments.seal()
        table, snapshot = self.table, self._folder / layout.SNAPSHOT
        state = RingState(
            name=table.spec.name,
            settings=stored_settings(table),
            generation=0,
            epoch=table.epoch,
            inserted=self.inserted,
            counters=dataclasses.astuple(SetCounters.of(table)),
            key_starts=[],
            ledger=(table.ledger.inserted, table.ledger.sampled),
            newest=table.newest,
            blocks=self._blocks,
        )
        ledger = [SetLedger.of(table).record(table)] if with_ratio else []
        first: Encoded = Code.STATE, [state.model_dump_json().encode()]
        _append(snapshot, [first, *schema_records(table), *ledger, *table.save()])
        _append(snapshot, segment_records(table))
        with self._masses.open("rb") as masses, snapshot.open("ab") as file:
            shutil.copyfileobj(masses, file)
        self._masses.unlink()
        _append(snapshot, [_END])
        (self._folder / layout.journal_name(0)).touch()
        for path in *self._folder.iterdir(), self._folder:
            sync_path(path)

    def _end_block(self) -> None:
        if self._block is not None:
            _append(self._block, [_END])
            self._block = None


def _append(path: Path, records: Iterable[Encoded]) -> None:
    with path.open("ab") as file:
        for record in records:
            file.writelines(frame(*record))
