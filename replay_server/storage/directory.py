"""Where a shard keeps its catalogue and its tables: in the data directory, or nowhere."""

import asyncio
import contextlib
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from replay_common.errors import InvalidInputError
from replay_server.catalogue import Saved
from replay_server.config import ShardConfig
from replay_server.core.queue.queue import Queue
from replay_server.core.table import TableShard
from replay_server.storage import labels
from replay_server.storage.catalogue import CATALOGUE, read_catalogue, write_catalogue
from replay_server.storage.change_log import ChangeLog
from replay_server.storage.checkpoints import Checkpoints, Part
from replay_server.storage.copying import link
from replay_server.storage.disk_log import DiskLog
from replay_server.storage.files import FORMAT, sync_path
from replay_server.storage.queue.log import QueueLog
from replay_server.storage.queue.restore import QueueRestore
from replay_server.storage.restore import Restore
from replay_server.storage.ring.log import RingLog
from replay_server.storage.ring.rebuild import Fit
from replay_server.storage.ring.restore import RingRestore
from replay_server.storage.segments.log import SegmentLog
from replay_server.storage.weights import WEIGHTS

log = logging.getLogger("replay_server")

_RING_LOGS = {"memory": RingLog, "disk": SegmentLog}
_TRASH = "trash-"  # before the name of a folder that is being deleted
FIRST_WITH_CATALOGUE = 3  # a format


class NoDirectory:
    """Tables are in memory only. The launcher keeps the catalogue, for a shard that it restarts."""

    def __init__(self, config: ShardConfig, keep: Callable[[str], None]) -> None:
        self._config, self._keep = config, keep

    @property
    def checkpoints(self) -> Checkpoints:
        raise _no_checkpoints()

    def load(self) -> Saved | None:
        """None if the shard has never started."""
        text = self._config.catalogue
        return Saved.model_validate_json(text) if text else None

    async def save(self, saved: Saved) -> None:
        self._keep(saved.model_dump_json(exclude_defaults=True))

    async def open(
        self, tables: Sequence[TableShard | Queue], fit: Fit, saved: Saved
    ) -> list[ChangeLog]:
        """Restores these tables, saves `saved`, numbers their keys, and gives each its log."""
        await self.save(saved)
        for table in tables:
            _begin_keys(table)
        return [ChangeLog() for _ in tables]

    async def delete(self, name: str, id: int) -> None:
        """The files of a table that was dropped, and whose log is closed."""

    async def save_checkpoint(
        self, name: str, id: str, logs: Mapping[tuple[str, int], ChangeLog], saved: Saved
    ) -> Part:
        """`logs` are by each table's name and id."""
        raise _no_checkpoints()


class Directory(NoDirectory):
    def __init__(self, config: ShardConfig, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._format, self._known = labels.read_label(folder)
        self._is_first_open = True

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self._folder.parent, self._config.index, len(self._config.peers))

    def load(self) -> Saved | None:
        with labels.explained(self._folder.parent):
            saved = read_catalogue(self._folder, self._config.salvage)
        if saved is None and self._known and self._format >= FIRST_WITH_CATALOGUE:
            labels.missing(self._folder / CATALOGUE, self._config.salvage)
        return saved or (Saved() if any(self._folder.glob("table-*")) else None)

    async def save(self, saved: Saved) -> None:
        with labels.explained(self._folder.parent):
            await asyncio.to_thread(write_catalogue, self._folder, saved)

    async def open(
        self, tables: Sequence[TableShard | Queue], fit: Fit, saved: Saved
    ) -> list[ChangeLog]:
        paths = [self._folder / labels.table_folder(t.spec.name, t.spec.id) for t in tables]
        with labels.explained(self._folder.parent):
            if self._is_first_open:
                self._look_over(paths, saved)
            # Everything is read before anything is written, so that a refusal changes nothing.
            restores = [
                self._restore(path, table, fit, saved.catalogue.entry(table.spec.name).epoch)
                for path, table in zip(paths, tables, strict=True)
            ]
            await self.save(saved)
            if self._format < FORMAT:  # before any file gets what an earlier release can't read
                await self._label(self._known)
            async with contextlib.AsyncExitStack() as on_failure:
                logs: list[ChangeLog] = []
                for make_log, restore in restores:
                    restore.directory.mkdir(exist_ok=True)
                    _begin_keys(restore.table)
                    logs.append(changes := make_log(restore, self._config.fsync))
                    on_failure.push_async_callback(changes.close)
                    await changes.start()
                await asyncio.to_thread(sync_path, self._folder)
                await self._label(self._known | {path.name for path in paths})
                on_failure.pop_all()
        self._is_first_open = False
        await self._empty_trash()
        return logs

    def _look_over(self, paths: list[Path], saved: Saved) -> None:
        dropped = {self._folder / labels.table_folder(*each) for each in saved.dropped.items()}
        for other in sorted(set(self._folder.glob("table-*")) - set(paths) - dropped):
            log.warning("%s holds a table that is not being served; it is left as it is", other)
        for path in paths:
            if path.name in self._known and not (path.is_dir() and any(path.iterdir())):
                labels.missing(path, self._config.salvage)

    def _restore(
        self, path: Path, table: TableShard | Queue, fit: Fit, epoch: int
    ) -> tuple[Callable[..., DiskLog[Any]], Restore[Any, Any]]:
        salvage = self._config.salvage and self._is_first_open
        found: tuple[Callable[..., DiskLog[Any]], Restore[Any, Any]] = (
            (QueueLog, QueueRestore(path, table, salvage))
            if isinstance(table, Queue)
            else (
                _RING_LOGS[table.spec.storage],
                RingRestore(path, table, salvage, fit, epoch, may_move=True),
            )
        )
        if path.exists():
            found[1].run()
        return found

    async def delete(self, name: str, id: int) -> None:
        path = self._folder / labels.table_folder(name, id)
        with labels.explained(self._folder.parent):
            if path.exists():  # Renamed, since a cancelled snapshot may still be adding a file.
                path.rename(path.with_name(_TRASH + path.name))
                await self._empty_trash()
            await self._label(self._known - {path.name})

    async def save_checkpoint(
        self, name: str, id: str, logs: Mapping[tuple[str, int], ChangeLog], saved: Saved
    ) -> Part:
        checkpoints, config = self.checkpoints, self._config
        async with checkpoints.saving(name, id) as folder:
            names = [labels.table_folder(*table) for table in logs]
            for table, changes in zip(names, logs.values(), strict=True):
                assert isinstance(changes, DiskLog)
                await changes.save_to(folder / table)

            def finish() -> Part:
                write_catalogue(folder, saved)
                labels.write_label(folder, config.index, len(config.peers), names)
                if (weights := checkpoints.shard_folder / WEIGHTS).exists():
                    link(weights, folder / WEIGHTS)
                return checkpoints.seal(folder, id)

            return await asyncio.to_thread(finish)

    async def _empty_trash(self) -> None:
        for path in list(self._folder.glob(f"{_TRASH}table-*")):
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)

    async def _label(self, known: set[str]) -> None:
        if known != self._known or self._format < FORMAT:
            place = self._config.index, len(self._config.peers)
            await asyncio.to_thread(labels.write_label, self._folder, *place, known)
            self._format, self._known = FORMAT, known


@contextlib.contextmanager
def open_directory(config: ShardConfig, keep: Callable[[str], None]) -> Iterator[NoDirectory]:
    if config.data_dir is None:
        yield NoDirectory(config, keep)
        return
    with contextlib.ExitStack() as stack:
        with labels.explained(config.data_dir):
            claim = labels.claimed(config.data_dir, config.index, len(config.peers))
            directory = Directory(config, stack.enter_context(claim))
        yield directory


def _no_checkpoints() -> InvalidInputError:
    return InvalidInputError("checkpoints need a server with a data_dir (--data-dir)")


def _begin_keys(table: TableShard | Queue) -> None:
    table.begin_keys(secrets.randbits(52), time.time_ns())
