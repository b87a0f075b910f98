"""The tables that a shard serves, kept as its catalogue says they should be."""

import asyncio
import base64
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

import numpy as np

from replay_common.errors import ReplayError
from replay_common.settings import TableSpec
from replay_server.catalogue import Catalogue, Saved, Task
from replay_server.config import ShardConfig, Table, spec_of
from replay_server.core.queue.queue import Queue
from replay_server.core.table import TableShard
from replay_server.shard.budget import Budget
from replay_server.shard.served_queue import ServedQueue
from replay_server.shard.served_table import ServedTable
from replay_server.storage.checkpoints import Part
from replay_server.storage.directory import NoDirectory, open_directory

log = logging.getLogger("replay_server")

AnyServed = ServedTable | ServedQueue
T = TypeVar("T")

_RETRY_PAUSE = 1.0  # seconds, after a change could not be applied


class Tables:
    """A change is saved in the catalogue first, and applied after. A start applies what is left."""

    def __init__(self, config: ShardConfig, directory: NoDirectory) -> None:
        self.config, self.directory = config, directory
        self._configured = {table.name: table for table in config.tables}
        saved = directory.load()
        self.is_new = saved is None
        self._saved = (saved or Saved()).started_with(config.tables, time.time_ns() // 1000)
        self.budget = Budget(config)
        self.served: dict[str, AnyServed] = {}  # replaced, never changed: others iterate
        self.applied = b""  # the digest of the last catalogue that was applied whole
        self.trouble = ""  # why a later one was not
        self.on_change: Callable[[], None] = lambda: None
        self._turn = asyncio.Lock()
        self._updates: set[asyncio.Task[None]] = set()
        self._saves: set[asyncio.Task[Part]] = set()
        self._retry: asyncio.TimerHandle | None = None

    @property
    def catalogue(self) -> Catalogue:
        return self._saved.catalogue

    @property
    def is_busy(self) -> bool:
        return bool(self._updates)

    def described(self, catalogue: Catalogue | None = None) -> dict[str, Table]:
        """Each table with its settings, by this catalogue or by the shard's."""
        return (catalogue or self.catalogue).tables(self._configured)

    def spec(self, table: Table) -> TableSpec:
        return spec_of(table, len(self.config.peers), self.catalogue.entry(table.name).id)

    async def start(self) -> None:
        for name in self._configured.keys() - self.described().keys():
            log.warning(
                "table %r is in the config, but was dropped and stays so. To have it back, create "
                "it, or start once without it",
                name,
            )
        self.budget.plan(self.described().values())
        await self._open(list(self.described().values()))
        await self.update(lambda catalogue: catalogue)

    async def close(self) -> None:
        tasks = [*self._updates, *self._saves]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._retry is not None:
            self._retry.cancel()
        for served in self.served.values():
            served.close()
            await served.changes.close()

    def update(self, change: Callable[[Catalogue], Catalogue]) -> asyncio.Future[None]:
        """Fails, and changes nothing, if `change` raises or its result can't be saved.

        If the result can't be applied, `trouble` says why. It goes on if its waiter is cancelled.
        """
        return self._shielded(self._update(change), self._updates)

    def save_checkpoint(self, name: str, id: str) -> asyncio.Future[Part]:
        """This goes on too, since a snapshot must not stop halfway."""
        return self._shielded(self._save_checkpoint(name, id), self._saves)

    @staticmethod
    def _shielded(work: Coroutine[Any, Any, T], tasks: set[asyncio.Task[Any]]) -> asyncio.Future[T]:
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(tasks.discard)
        return asyncio.shield(task)

    async def _save_checkpoint(self, name: str, id: str) -> Part:
        async with self._turn:
            if self.trouble:
                raise ReplayError(
                    f"shard {self.config.index} has a change to apply: {self.trouble}"
                )
            logs = {(n, served.spec.id): served.changes for n, served in self.served.items()}
            return await self.directory.save_checkpoint(name, id, logs, self._saved)

    async def _update(self, change: Callable[[Catalogue], Catalogue]) -> None:
        async with self._turn:
            await self._save(change(self.catalogue))
            try:
                await self._apply()
                self.trouble, self.applied = "", self.catalogue.digest
            except (ReplayError, OSError) as error:
                if str(error) != self.trouble:
                    log.error("a change can't be applied yet: %s", error)
                self.trouble = str(error)
                if self._retry is not None:
                    self._retry.cancel()
                loop = asyncio.get_running_loop()
                self._retry = loop.call_later(_RETRY_PAUSE, self.update, lambda same: same)
            self.on_change()

    async def _save(self, catalogue: Catalogue) -> None:
        if catalogue != self.catalogue:
            dropped = {name: self.served[name].spec.id for name in self._dropped_by(catalogue)}
            saved = self._saved.but(catalogue=catalogue, dropped=self._saved.dropped | dropped)
            await self.directory.save(saved)
            self._saved = saved

    def _dropped_by(self, catalogue: Catalogue) -> list[str]:
        entries = (
            (name, catalogue.entry(name), each.spec.id) for name, each in self.served.items()
        )
        return [name for name, entry, id in entries if entry.dropped or entry.id != id]

    async def _apply(self) -> None:
        """What frees room comes first, since the rest may need it."""
        for name in self._dropped_by(self.catalogue):
            served = self.served[name]
            self.served = {n: each for n, each in self.served.items() if n != name}
            await served.drop()
        for name, id in self._saved.dropped.items():
            await self.directory.delete(name, id)
        self._saved = self._saved.but(dropped={})
        await self._clear()
        for id, task in self._tasks_left():
            if task.kind != "delete":
                await asyncio.to_thread(self._change_checkpoints, task)
                await self._finish(id, 0)

        tables = self.described()
        self.budget.plan(tables.values())
        failures = []  # One table's must not hold up the others.
        for name, table in tables.items():
            try:
                if name in self.served:
                    await self._alter(self.served[name], self.spec(table))
                else:
                    await self._open([table])
                    await self._clear()
            except ReplayError as error:
                failures.append(error)
        for id, task in self._tasks_left():
            await self._finish(id, await self._delete(task))
        if failures:
            raise failures[0]

    async def _open(self, tables: list[Table]) -> None:
        parts = [self._new_part(table) for table in tables]
        try:
            logs = await self.directory.open(parts, self.budget.enforce, self._saved)
        except BaseException:
            list(map(self.budget.forget, parts))
            raise
        self.served = self.served | {
            part.spec.name: ServedQueue(part, changes, self.budget)
            if isinstance(part, Queue)
            else ServedTable(part, changes, self.budget)
            for part, changes in zip(parts, logs, strict=True)
        }
        self.on_change()

    def _new_part(self, table: Table) -> TableShard | Queue:
        spec, config = self.spec(table), self.config
        max_bytes = self.budget.max_bytes(spec)
        if spec.traits.queue:
            return Queue(spec, config.index, max_bytes)
        seed = None if config.seed is None else [config.seed, config.index, *table.name.encode()]
        return TableShard(spec, config.index, max_bytes, np.random.default_rng(seed))

    async def _clear(self) -> None:
        for name, served in self.served.items():
            if served.part.epoch < (epoch := self.catalogue.entry(name).epoch):
                async with served.changes.between_snapshots():
                    served.clear(epoch)
                    await served.changes.free_room()

    async def _alter(self, served: AnyServed, spec: TableSpec) -> None:
        max_bytes, before = self.budget.max_bytes(spec), served.spec
        if (spec, max_bytes) != (before, served.part.max_bytes):
            async with served.changes.between_snapshots():
                served.alter(spec, max_bytes)
            if spec != before:
                served.end_streams()

    def _tasks_left(self) -> list[tuple[int, Task]]:
        tasks = self.catalogue.tasks.items()
        return [(id, task) for id, task in tasks if self.config.index in task.left]

    async def _finish(self, id: int, deleted: int) -> None:
        task = self.catalogue.tasks[id].done_by(self.config.index, deleted)
        await self._save(self.catalogue.with_task(id, task))

    async def _delete(self, task: Task) -> int:
        """The keys of a table that was cleared or dropped since name nothing."""
        if (served := self.served.get(task.name)) is None:
            return 0
        keys = np.frombuffer(base64.b64decode(task.left[self.config.index]), "<i8")
        async with served.changes.between_snapshots():
            deleted = served.delete(keys)
        await served.changes.sync()
        return deleted

    def _change_checkpoints(self, task: Task) -> None:
        if self.config.data_dir is None:
            return
        checkpoints = self.directory.checkpoints
        if task.kind == "publish":
            checkpoints.publish(task.name, task.target)
        elif task.kind == "abandon":
            checkpoints.abandon(task.target)
        else:
            checkpoints.remove(task.name)


@contextlib.asynccontextmanager
async def open_tables(
    config: ShardConfig, keep: Callable[[str], None] = lambda catalogue: None
) -> AsyncIterator[Tables]:
    """With no data directory, `keep` is given the catalogue whenever it changes."""
    with open_directory(config, keep) as directory:
        tables = Tables(config, directory)
        try:
            await tables.start()
            yield tables
        finally:
            await tables.close()
