"""What a shard's admin asks of every kind of table that it serves."""

import abc
from collections.abc import Callable
from typing import Generic

from replay_common.arrays import Array
from replay_common.settings import TableSpec
from replay_server.shard.budget import Budget
from replay_server.storage.change_log import ChangeLog, T


class Served(abc.ABC, Generic[T]):
    """Call `alter`, `clear` and `delete` within `changes.between_snapshots()`."""

    def __init__(self, part: T, changes: ChangeLog, budget: Budget) -> None:
        self.part, self.changes, self._budget = part, changes, budget
        self.is_dropped = False
        self.streams: set[Callable[[], object]] = set()  # for each that is open, what ends it

    @property
    def spec(self) -> TableSpec:
        return self.part.spec

    def check(self, spec: TableSpec, max_bytes: int) -> None:
        """Raises if `alter` would."""
        return None

    @abc.abstractmethod
    def alter(self, spec: TableSpec, max_bytes: int) -> None: ...

    @abc.abstractmethod
    def clear(self, epoch: int) -> None: ...

    @abc.abstractmethod
    def delete(self, keys: Array) -> int:
        """Returns the number of steps."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops its timers."""

    def end_streams(self) -> None:
        """Their clients open new ones, and so learn what has changed."""
        for end in list(self.streams):
            end()

    async def drop(self) -> None:
        changes, self.changes, self.is_dropped = self.changes, ChangeLog(), True
        self.end_streams()
        self.close()
        await changes.close()
        self.clear(self.part.epoch)  # The collector would be late to free its memory.
        self._budget.forget(self.part)
