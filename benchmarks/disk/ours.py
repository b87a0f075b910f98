"""A disk table. Its shard, its actor and its learner are all under the one limit."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.disk.contender import BATCH, Contender, Items, obey
from replay_client import Actor, Learner
from replay_server import Server, Table

TABLE = "items"


class Ours(Contender):
    def __init__(self, folder: str, capacity: int) -> None:
        super().__init__(folder, capacity)
        self._start()

    def _start(self) -> None:
        table = Table(TABLE, capacity=self.capacity, storage="disk")
        self._server = Server([table], data_dir=self.folder)
        self._actor, self._learner = Actor(self._server.address), Learner(self._server.address)

    def insert(self, batch: Items) -> None:
        self._actor.insert_batch(TABLE, batch)

    def flush(self) -> None:
        self._actor.flush()

    def batches(self, prefetch: int) -> Iterator[Items]:
        while not prefetch:
            yield self._learner.sample(TABLE, BATCH).data
        batches: Any = self._learner.batches(TABLE, BATCH, prefetch=prefetch)
        with contextlib.closing(batches):
            yield from (batch.data for batch in batches)

    def sizes(self) -> tuple[int, int, int]:
        """The shard's resident bytes, those of its files, and all that it has written."""
        [shard], files = psutil.Process().children(), 0
        for path in Path(self.folder).rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                files += path.stat().st_size
        return shard.memory_info().rss, files, shard.io_counters().write_bytes

    def restart(self) -> float:
        """Returns the seconds from the start of a new shard until it answers."""
        before = self._actor.info(TABLE).size
        self._actor.close()
        self._learner.close()
        self._server.stop()
        start = time.perf_counter()
        self._start()
        if self._learner.info(TABLE).size != before:
            raise RuntimeError("the table has lost steps in a restart")
        return time.perf_counter() - start


if __name__ == "__main__":
    obey(Ours)
