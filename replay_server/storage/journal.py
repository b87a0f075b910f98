"""The journal: records appended to a file, which is swapped for a new one at each snapshot."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from replay_server.core.records import NUMBER, Buffers, Code, Encoded
from replay_server.storage.files import frame, sync_file, sync_path
from replay_server.storage.layout import JOURNAL_PLACE, SYNCED, journal_name

_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")  # in one call


class Journal:
    def __init__(self, directory: Path, generation: int, length: int) -> None:
        """Goes on in an existing file, without what follows its first `length` bytes."""
        self._directory, self.generation, self.length = directory, generation, length
        self._file = self._open(generation, length)
        self._retired: list[int] = []  # files that are not synced yet
        self._written, self._synced = 1, 0
        self._syncing = asyncio.Lock()
        self.sync_first: Callable[[], Awaitable[None]] | None = None  # what the records refer to

    @property
    def name(self) -> str:
        return journal_name(self.generation)

    def append(self, code: Code, buffers: Buffers) -> int:
        """Returns the record's size. If it raises instead, none of the record is left."""
        size = write_at(self._file, self.length, frame(code, buffers))
        self.length += size
        self._written += 1
        return size

    def rotate(self, opening: list[Encoded]) -> None:
        file, length = self._open(self.generation + 1, 0), 0
        try:
            for code, buffers in [(Code.BEGIN, [NUMBER.pack(self.length)]), *opening]:
                length += write_at(file, length, frame(code, buffers))
        except OSError:
            os.close(file)
            (self._directory / journal_name(self.generation + 1)).unlink()
            raise
        self._retired.append(self._file)
        self._file, self.length = file, length
        self.generation += 1
        self._written += 1

    async def sync(self) -> None:
        """Makes all that was appended survive a power cut. Callers that overlap share the work."""
        if self._synced < self._written:
            await asyncio.shield(self._sync(self._written))

    async def _sync(self, needed: int) -> None:
        async with self._syncing:
            if self._synced >= needed:
                return
            written, retired = self._written, list(self._retired)
            place = JOURNAL_PLACE.pack(self.generation, self.length)
            files = [*retired, self._file]
            if self.sync_first is not None:
                await self.sync_first()
            for file in files:
                await asyncio.to_thread(sync_file, file)
            if retired:
                await asyncio.to_thread(sync_path, self._directory)
            for file in retired:
                self._retired.remove(file)
                os.close(file)
            self._synced = written
            self._note_synced(place)

    def _note_synced(self, place: bytes) -> None:
        """So that a restore can tell a journal that was cut short later from a power cut.

        The note itself need not be synced: one that is old or torn only promises less.
        """
        with contextlib.suppress(OSError):
            file = os.open(self._directory / SYNCED, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.pwritev(file, frame(Code.SYNCED, [place]), 0)
            finally:
                os.close(file)

    def close(self) -> None:
        for file in [*self._retired, self._file]:
            os.close(file)
        self._retired, self._file = [], -1  # a late write must not reach the number's next owner

    def _open(self, generation: int, length: int) -> int:
        file = os.open(self._directory / journal_name(generation), os.O_WRONLY | os.O_CREAT, 0o666)
        os.ftruncate(file, length)
        return file


def write_at(file: int, offset: int, buffers: Buffers) -> int:
    """Returns their size. If it raises instead, the file ends at `offset`."""
    size = sum(map(len, buffers))
    try:
        done = os.pwritev(file, buffers[:_MOST_BUFFERS], offset)
        while done < size:  # the other buffers; or a disk that fills took a part, and now says why
            done += os.pwrite(file, b"".join(buffers)[done:], offset + done)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(file, offset)
        raise
    return size
