"""Keeps the old shards' steps in files, so that they can be merged by age in little memory.

Steps carry no time. But actors deal them to the shards in turn, so a step's *age* can be taken from
its place in its shard: it rises from 0 for the oldest to `_NEWEST`. Every shard's part is cut into
the same number of *rounds*, and so the slices of one round are of about the same ages.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from replay_common.arrays import Array
from replay_common.codecs import Plain
from replay_common.errors import ReplayError
from replay_common.limits import MIB
from replay_common.steps import ChunkedSteps, Steps
from replay_server.core.records import Code
from replay_server.core.select.prioritized import Prioritized
from replay_server.core.store.columns import BlobColumn
from replay_server.core.store.episodes import EpisodeStore
from replay_server.core.store.filed import Filed
from replay_server.core.store.segments import Segments
from replay_server.core.table import TableShard
from replay_server.storage.files import StoredRecord, frame, read_records

_NEWEST = 1 << 32
_ROUND_BYTES = 16 * MIB
_STEP_BYTES = 64  # of the arrays that are worked out for each step of a round
_UNEVENNESS = 3  # A slice is cut again if it is so many times as large as expected.


def ages_of(table: TableShard, slots: Array) -> Array:
    ranks = table.ring.position_of(slots.astype(np.int64)) - table.evicted
    ages: Array = (ranks + 1) * _NEWEST // max(len(table.ring), 1)
    return ages


class Spool:
    """In its steps, `stamps` are ages, `priorities` are masses, and a run's episode is its entry.

    An entry's number counts on from the `first_entry` of its part. A disk table's chunks are not
    copied here: they stay in the source's segments until their turn.
    """

    def __init__(self, folder: Path, segments: Sequence[Segments]) -> None:
        """`segments` are each old shard's."""
        self._folder, self._segments = folder, segments
        self._slice_bytes = _ROUND_BYTES // len(segments)
        self._rounds = 0
        self._slices: dict[tuple[int, int], list[Path]] = collections.defaultdict(list)

    def add(self, table: TableShard, first_entry: int, done: Callable[[float], None]) -> None:
        """Add the largest part first: it decides the number of rounds.

        `done` is told of each further fraction of the part.
        """
        if not (count := len(table.ring)):
            return done(1)
        step_bytes = table.stored_bytes // count + _STEP_BYTES
        self._rounds = self._rounds or count * step_bytes // self._slice_bytes + 1
        # An episodic table's episodes must stay in one stretch, so its rounds end where they do.
        cuts = (table.evicted + count * n // self._rounds for n in range(self._rounds + 1))
        most_bytes = _UNEVENNESS * self._slice_bytes
        most_steps = most_bytes // step_bytes + 1
        rounds = itertools.pairwise(map(table.intake.eviction_end, cuts))
        for round, (start, end) in enumerate(rounds):
            while start < end:
                stop = min(start + most_steps, end)
                stop = start + table.store.steps_within(
                    start, stop, most_bytes, BlobColumn.first_sizes
                )
                stop = start + table.store.steps_filed_within(start, stop, most_bytes)
                if steps := _read(table, start, stop, first_entry):
                    self._write(table, round, steps)
                done((stop - start) / count)
                start = stop

    def _write(self, table: TableShard, round: int, steps: Steps) -> None:
        slices = self._slices[round, table.shard]
        slices.append(path := self._folder / f"slice-{round}-{table.shard}-{len(slices)}")
        masses = b"" if steps.priorities is None else steps.priorities
        with path.open("wb") as file:
            file.writelines(frame(Code.ROWS, [masses, *table.store.encode(0, steps)]))

    def drain(self, table: TableShard, shards: list[int]) -> Iterator[Steps]:
        """Oldest first. `table` is in memory, and holds each batch's chunks until the next.

        Steps of equal age come in the order of `shards`. Files go as they are read.
        """
        for round in range(self._rounds):
            slices = [(shard, path) for shard in shards for path in self._slices[round, shard]]
            fits_at_once = len(dict(slices)) == len(slices) > 0  # no shard's slice was cut again
            for batch in [slices] if fits_at_once else [[each] for each in slices]:
                steps = Steps.concatenate([self._take(table, *each) for each in batch])
                yield steps
                table.store.release(steps)

    def _take(self, table: TableShard, shard: int, path: Path) -> Steps:
        record = next(read_records(path), None)
        if not isinstance(record, StoredRecord):
            raise ReplayError(f"{path} was damaged after it was written: check that disk")
        path.unlink()
        masses, *rows = record.buffers
        _, packed = table.store.decode(rows)
        _load_filed(packed, self._segments[shard], table)
        steps = table.store.take_in(packed)
        steps.priorities = np.frombuffer(masses, "<f8") if len(masses) else None
        return steps


def _load_filed(packed: ChunkedSteps, segments: Segments, table: TableShard) -> None:
    """Gives each filed field the form that it has in memory."""
    columns = packed.steps.columns
    for number, filed in list(packed.chunks.items()):
        if isinstance(filed, Filed):
            packed.chunks[number] = filed.holding(segments.read(filed.references))
            if isinstance(table.spec.codec(field := table.schema.fields[number]), Plain):
                [columns[number]] = field.unpack(packed.chunks.pop(number), [columns[number]])
    packed.steps = packed.steps.with_columns(columns)


def _read(table: TableShard, start: int, stop: int, first_entry: int) -> Steps | None:
    """None if all of these steps were deleted."""
    store, slots = table.store, table.ring.slots_between(start, stop)
    steps = store.read(start, stop)
    slots = slots if steps.stamps is None else slots[steps.stamps]
    steps.stamps = ages_of(table, slots)
    if isinstance(table.selector, Prioritized):
        steps.priorities = table.selector.masses[slots]
    if isinstance(store, EpisodeStore):
        assert steps.runs is not None
        lengths = steps.runs["length"]
        steps.runs["episode"] = first_entry + store.episode[slots[np.cumsum(lengths) - 1]]
        if table.spec.traits.whole_episodes:  # With one age, no other episode comes between.
            steps.stamps = ages_of(table, store.entries["newest"][store.episode[slots]])
    if (deleted := store.deleted.flags[slots]).any():
        return None if deleted.all() else steps.select(np.flatnonzero(~deleted))
    return steps
