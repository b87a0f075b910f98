"""A table's segments as files: chunks end to end, with nothing between them."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from replay_common.arrays import Array, sizes_of
from replay_common.errors import ReplayError
from replay_common.recycling import recycled
from replay_server.core import file_limits
from replay_server.core.store.filed import digests_of
from replay_server.core.store.segments import OFFSET_BITS, Segments, segments_of
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.change_log import DiskError
from replay_server.storage.files import sync_path
from replay_server.storage.journal import write_at

_OFFSET_MASK = (1 << OFFSET_BITS) - 1
_advise = getattr(os, "posix_fadvise", None)  # macOS lacks it

Views = list[Any]  # memoryviews, which pass for blobs wherever they are only joined or unpacked


class DamagedChunkError(ReplayError):
    pass


class SegmentFiles(Segments):
    """Only the newest segment grows, and only until it is sealed. A start begins a new one."""

    def __init__(self, directory: Path, table: TableShard) -> None:
        super().__init__()
        self.directory, self._table = directory, table
        self.growing: int | None = None  # the number of the segment that is not sealed
        self.retired: dict[int, int] = {}  # the sizes of those that are yet to be deleted
        self.total_bytes = 0  # with those
        self.unsynced: set[int] = set()
        self._file = -1
        self._names_are_synced = True
        self._syncing = asyncio.Lock()

    def path(self, number: int) -> Path:
        return self.directory / layout.segment_name(number)

    def grew(self, number: int, size: int) -> None:
        super().grew(number, size)
        self.total_bytes += size

    # Writing, on the event loop as the journal is.

    def write(self, blobs: list[bytes]) -> Array:
        sizes, full = sizes_of(blobs), file_limits.segment_bytes(self._table)
        offsets, start = np.cumsum(sizes) - sizes, 0
        places = np.empty(len(blobs), np.int64)
        try:
            while start < len(blobs):
                number = self._segment_with_room(full)
                length = self.sizes[number]
                stop = int(offsets.searchsorted(offsets[start] + full - length))
                first_place = number << OFFSET_BITS | length
                places[start:stop] = first_place + offsets[start:stop] - offsets[start]
                self.unsynced.add(number)
                self.grew(number, write_at(self._file, length, blobs[start:stop]))
                start = stop
        except OSError as error:
            raise DiskError(
                f"shard {self._table.shard} can't write table {self._table.spec.name!r} to its "
                f"disk ({error.strerror}: {self.directory}). Make room there, or lower the "
                f"table's max_bytes"
            ) from None
        return places

    def _segment_with_room(self, full: int) -> int:
        if self.growing is None or self.sizes[self.growing] >= full:
            self.seal()
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file = os.open(self.path(self.next_number), flags, 0o666)
            self.growing, self._names_are_synced = self.next_number, False
            self.next_number += 1
            self.grew(self.growing, 0)
        return self.growing

    def seal(self) -> None:
        """No file that exists now is ever changed again."""
        if self.growing is not None:
            os.close(self._file)
            self.growing, self._file = None, -1

    async def sync(self) -> None:
        async with self._syncing:
            numbers, names_were_synced = self.unsynced, self._names_are_synced
            self.unsynced, self._names_are_synced = set(), True
            paths = [*map(self.path, numbers), *([] if names_were_synced else [self.directory])]
            try:
                if paths:
                    await asyncio.to_thread(_sync_all, paths)
            except BaseException:
                self.unsynced |= numbers
                self._names_are_synced &= names_were_synced
                raise

    def retire_unused(self) -> list[int]:
        """Returns all that are to be deleted. No chunk can come to be in them any more."""
        for number in self.sizes.keys() - self.used.keys():
            self.retired[number] = self.sizes.pop(number)
        if self.growing in self.retired:
            self.seal()
        return list(self.retired)

    async def delete(self, numbers: list[int]) -> None:
        for number in numbers:
            await asyncio.to_thread(functools.partial(self.path(number).unlink, missing_ok=True))
            self.total_bytes -= self.retired.pop(number)

    # Reading, on any thread.

    def read(self, references: Array) -> list[bytes]:
        return list(map(bytes, self.read_views(references)))

    def read_views(self, references: Array) -> Views:
        try:
            blobs = self.read_unchecked(references)
        except OSError as error:
            raise DamagedChunkError(
                f"shard {self._table.shard} can't read table {self._table.spec.name!r} from its "
                f"disk ({error.strerror}: {self.directory})"
            ) from None
        for place in references["place"][unsound(references, blobs)][:1].tolist():
            raise DamagedChunkError(
                f"{self.path(place >> OFFSET_BITS)} is damaged, cut short or missing at byte "
                f"{place & _OFFSET_MASK:,}, so some steps of table {self._table.spec.name!r} "
                f"can't be read. Put back a copy of the file, or restart without those steps "
                f"with --salvage (salvage=True)"
            )
        return blobs

    def read_unchecked(self, references: Array) -> Views:
        """What a file lacks comes as zeros."""
        views, order = _room_for(references), np.argsort(references["place"])
        lengths = np.zeros(len(views), np.int64)
        numbers, firsts = np.unique(segments_of(references)[order], return_index=True)
        for number, which in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            with contextlib.suppress(FileNotFoundError):  # as segment 0 always is
                targets = [[views[each]] for each in which.tolist()]
                lengths[which] = _read_file(self.path(number), references[which], targets)
        for short in np.flatnonzero(lengths < references["size"]).tolist():
            views[short][:] = bytes(len(views[short]))
        return views


def _room_for(references: Array) -> Views:
    """In one buffer of a round size, which is used again: fresh memory costs more than a read."""
    ends = np.cumsum(references["size"], dtype=np.int64).tolist()
    buffer = recycled((1 << max(ends, default=0).bit_length(),)).data
    return [buffer[start:end] for start, end in itertools.pairwise([0, *ends])]


def unsound(references: Array, blobs: Views) -> Array:
    """Whether each blob is not the one that was written."""
    digests = np.frombuffer(b"".join(digests_of(blobs, references["rows"])), "V16")
    differs: Array = (digests != references["digest"]) & (references["place"] != 0)
    return differs


def _read_file(path: Path, references: Array, targets: list[Views]) -> list[int]:
    """Returns how many bytes it got of each chunk."""
    offsets = (references["place"] & _OFFSET_MASK).tolist()
    file = os.open(path, os.O_RDONLY)
    try:
        if _advise:  # or the system would read ahead, which a random draw has no use for
            _advise(file, 0, 0, os.POSIX_FADV_RANDOM)
        return list(map(os.preadv, [file] * len(targets), targets, offsets))
    finally:
        os.close(file)


def _sync_all(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # all its chunks were evicted
            sync_path(path)
