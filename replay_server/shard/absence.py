"""Notices a sender that has stayed away, so that its open episodes can be truncated."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Iterator

from replay_common.steps import Name
from replay_server.core.table import TableShard
from replay_server.storage.change_log import DiskError

# Seconds that a sender may be without a stream.
_GRACE = 3.0
_GRACE_AFTER_RESTART = 10.0


class Absence:
    def __init__(self, table: TableShard, dismiss: Callable[[int, list[Name]], None]) -> None:
        self._table, self._dismiss = table, dismiss
        self._streams: collections.Counter[int] = collections.Counter()  # by sender
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._unfinished, self._searches = table.unfinished_senders(), 0
        for sender in self._unfinished:
            self._await_return(sender, _GRACE_AFTER_RESTART)

    @contextlib.contextmanager
    def connected(self, sender: int) -> Iterator[None]:
        self._streams[sender] += 1
        if sender in self._timers:
            self._timers.pop(sender).cancel()
        try:
            yield
        finally:
            self._streams[sender] -= 1
            if not self._streams[sender]:
                del self._streams[sender]
                self._await_return(sender, _GRACE)

    def close(self) -> None:
        self._dismiss = lambda sender, episodes: None

    def _await_return(self, sender: int, delay: float) -> None:
        loop = asyncio.get_running_loop()
        self._timers[sender] = loop.call_later(delay, self._give_up, sender, self._searches)

    def _give_up(self, sender: int, searches_when_it_left: int) -> None:
        del self._timers[sender]
        # Reuse the last search if it ran after this sender left, since it can't have written since.
        if self._searches == searches_when_it_left:
            self._unfinished, self._searches = self._table.unfinished_senders(), self._searches + 1
        if sender in self._unfinished:
            try:
                self._dismiss(sender, self._unfinished.pop(sender))
            except DiskError:
                self._await_return(sender, _GRACE)
