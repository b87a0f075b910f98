"""Writes a snapshot's files, and puts them in the place of the last snapshot's."""

import abc
import asyncio
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from replay_server.core.records import Code, Encoded
from replay_server.storage import layout
from replay_server.storage.files import frame, sync_path


class SnapshotWriter(abc.ABC):
    """Make it as a journal begins: it saves the table as it was at that moment."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._made: list[Path] = []

    @abc.abstractmethod
    async def write(self) -> None:
        """Leaves it beside the last one, for `commit`."""

    def commit(self) -> None:
        """The journal must be synced first: it accounts for all that was evicted meanwhile."""
        sync_path(self._directory)
        self._made = []
        (self._directory / layout.NEW_SNAPSHOT).replace(self._directory / layout.SNAPSHOT)
        sync_path(self._directory)

    def discard(self) -> None:
        for path in self._made:
            path.unlink(missing_ok=True)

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
