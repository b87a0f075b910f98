"""Which writers are connected to a table, so that the episodes of one that is gone can end."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Iterator

from replay_server.core.episodes import Name
from replay_server.core.state import TableState

# Seconds that a writer may be without a stream before its open episodes are closed as truncated.
_GRACE = 3.0
_GRACE_AFTER_RESTART = 10.0


class Presence:
    def __init__(self, state: TableState, dismiss: Callable[[int, list[Name]], bool]) -> None:
        """If `dismiss` returns False, it is tried again later."""
        self._state, self._dismiss = state, dismiss
        self._streams: collections.Counter[int] = collections.Counter()  # by writer
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._lingering, self._searches = state.lingering(), 0
        for writer in self._lingering:
            self._await_return(writer, _GRACE_AFTER_RESTART)

    @contextlib.contextmanager
    def connected(self, writer: int) -> Iterator[None]:
        self._streams[writer] += 1
        if writer in self._timers:
            self._timers.pop(writer).cancel()
        try:
            yield
        finally:
            self._streams[writer] -= 1
            if not self._streams[writer]:
                del self._streams[writer]
                self._await_return(writer, _GRACE)

    def _await_return(self, writer: int, delay: float) -> None:
        loop = asyncio.get_running_loop()
        self._timers[writer] = loop.call_later(delay, self._give_up, writer, self._searches)

    def _give_up(self, writer: int, searches_before: int) -> None:
        del self._timers[writer]
        # A writer that is gone opens no episode, so one search serves all that left before it.
        if self._searches == searches_before:
            self._lingering, self._searches = self._state.lingering(), self._searches + 1
        names = self._lingering.pop(writer, None)
        if names is not None and not self._dismiss(writer, names):
            self._await_return(writer, _GRACE)
