"""The part of a ring's restore that concerns segments. As a rule it reads none of them.

Each record says which of its fields are filed. Where the table's settings now say otherwise, the
chunks move as the record is applied, and the start ends with a snapshot in the new form. The old
files stay whole until then, so a move that is interrupted only begins again.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replay_common.arrays import Array
from replay_common.chunks import Chunks
from replay_common.codecs import Plain
from replay_common.errors import ReplayError
from replay_server.core.records import Code
from replay_server.core.store.filed import Filed
from replay_server.core.store.segments import OFFSET_BITS, segments_of
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.files import StoredRecord, read_records
from replay_server.storage.restore import NONSENSE
from replay_server.storage.segments.changes import KeepSegments, MoveChunks, rows_of
from replay_server.storage.segments.files import DamagedChunkError, SegmentFiles, unsound


class _Outcome(NamedTuple):
    """What the files say of the segments by their end."""

    last: KeepSegments | None  # None if the table has not been on disk
    origins: Array  # of the chunks that have moved, rising
    places: Array


class SegmentRestore:
    def __init__(
        self, directory: Path, table: TableShard, epoch: int, salvage: bool, may_move: bool
    ) -> None:
        self._directory, self._table, self._epoch = directory, table, epoch
        self._salvage, self._may_move = salvage, may_move
        self.files = table.segments = SegmentFiles(directory, table)
        self.outdated = False  # the blocks no longer have the form that the table writes
        self._records: list[Path] = []
        self._newest = 0  # the highest origin so far
        self._is_writing = False

    def begin(self, records: list[Path]) -> None:
        """`records` are the snapshot and the journals that follow it."""
        self._records = records

    @functools.cached_property
    def _outcome(self) -> _Outcome:
        last, moves = None, [MoveChunks(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for path in filter(Path.is_file, self._records):
            for record in read_records(path, only={Code.SEGMENTS, Code.MOVED}):
                with contextlib.suppress(*NONSENSE):  # it is reported when its turn comes
                    if isinstance(record, StoredRecord) and record.code == Code.MOVED:
                        moves.append(MoveChunks.read(record.buffers))
                    elif isinstance(record, StoredRecord):
                        last = KeepSegments.read(record.buffers)
        origins = np.concatenate([each.origins for each in moves])[::-1]
        origins, latest = np.unique(origins, return_index=True)
        return _Outcome(last, origins, np.concatenate([e.places for e in moves])[::-1][latest])

    # While the records are applied.

    def adapt(
        self, number: int, cells: Array, chunks: Chunks | None
    ) -> tuple[Array, Chunks | None]:
        """A record's field, in a form that its column takes."""
        is_filed = number in self._table.store.filed
        if not isinstance(chunks, Filed):
            if is_filed and not self._is_writing:
                self._begin_writing()
            return cells, chunks
        self._newest = max(self._newest, int(chunks.references["origin"].max(initial=0)))
        self._follow_moves(chunks.references)
        return (cells, chunks) if is_filed else self._loaded(number, cells, chunks)

    def is_torn(self, record: StoredRecord) -> bool:
        """Whether a power cut has left this record, which was not synced, without its chunks."""
        if record.code != Code.FILED_INSERT or not (rows := rows_of(record.buffers)):
            return False
        try:
            fields = self._table.store.decode(rows)[1].chunks.values()
        except NONSENSE:
            return False
        for references in (each.references for each in fields if isinstance(each, Filed)):
            self._follow_moves(references)
            written = references[(references["origin"] > self._newest) & ~self._is_gone(references)]
            if unsound(written, self.files.read_unchecked(written)).any():
                return True
            self.files.unsynced.update(segments_of(written).tolist())
        return False

    def _follow_moves(self, references: Array) -> None:
        _, origins, places = self._outcome
        if len(origins):
            nearest = origins.searchsorted(references["origin"]).clip(max=len(origins) - 1)
            moved = origins[nearest] == references["origin"]
            references["place"][moved] = places[nearest[moved]]

    def _is_gone(self, references: Array) -> Array:
        """Whether each one's segment was let go of, which means that later records evict it."""
        last, numbers = self._outcome.last or KeepSegments(0, 0, []), segments_of(references)
        gone: Array = (numbers < last.next_number) & ~np.isin(numbers, last.kept)
        return gone | self._is_cleared

    @property
    def _is_cleared(self) -> bool:
        """Whether the steps so far are from before a clear, which deletes segments at once."""
        return self._table.epoch < self._epoch

    def _loaded(self, number: int, cells: Array, filed: Filed) -> tuple[Array, Chunks | None]:
        self.outdated = True
        spec, field = self._table.spec, self._table.schema.fields[number]
        references, is_plain = filed.references, isinstance(spec.codec(field), Plain)
        references["place"][gone := self._is_gone(references)] = 0
        if spec.is_mutable(field):  # it is unpacked at once, so zeros must pass for raw rows
            references["size"][gone] = filed.rows[gone] * field.row_bytes
        try:
            chunks = filed.holding(self.files.read(references))
        except DamagedChunkError as error:
            if self._salvage:
                raise ValueError(error) from None
            raise ReplayError(
                f"{error}. So the table can't move, and nothing was changed. Salvage it under its "
                f"earlier settings first, which loses only the damaged steps"
            ) from None
        return (field.unpack(chunks, [cells])[0], None) if is_plain else (cells, chunks)

    def _begin_writing(self) -> None:
        if not self._may_move:
            raise ReplayError(
                f"{self._directory} has yet to move to storage='disk': start its server first"
            )
        if self._outcome.last is None and not self._salvage:
            self.delete_all()  # which a move that was interrupted has left
        self._number_segments()
        self.outdated = self._is_writing = True

    def _number_segments(self) -> None:
        """No number is given twice, since an origin names a chunk for good."""
        stored = self._outcome.last.next_number if self._outcome.last else 0
        known = max(self._newest, int(self._outcome.places.max(initial=0))) >> OFFSET_BITS
        after = max([known, *layout.segments_in(self._directory)]) + 1
        self.files.next_number = max(self.files.next_number, stored, after)

    # Afterwards.

    def finish(self) -> None:
        """Sizes count only from now on, since halfway through the files much looks like waste."""
        if self._table.spec.storage == "disk":
            self._number_segments()
            for number, path in layout.segments_in(self._directory).items():
                self.files.grew(number, path.stat().st_size - self.files.sizes[number])

    def incomplete(self) -> Iterator[tuple[Path, str]]:
        """The segments that lack some of their chunks, and what is wrong with each."""
        if self._is_cleared:
            return
        numbers = np.array(sorted(self.files.used), np.int64)
        ends = (numbers << OFFSET_BITS) + np.fromiter(
            map(self.files.sizes.__getitem__, numbers), int
        )
        short: set[int] = set()
        for column in self._table.store.filed.values():
            held = column.references[column.references["place"] != 0]
            beyond = held["place"] + held["size"] > ends[numbers.searchsorted(segments_of(held))]
            short.update(segments_of(held[beyond]).tolist())
        for path in map(self.files.path, sorted(short)):
            yield path, "is cut short" if path.exists() else "is missing"

    def delete_all(self) -> None:
        for path in layout.segments_in(self._directory).values():
            path.unlink()
