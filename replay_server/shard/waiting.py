"""Who waits on a table: draws for a change, and inserts for the ratio."""

import asyncio
import collections
import contextlib
import secrets
import time
from collections.abc import Iterator

from replay_server.core.table import TableShard

_ASKS_AGAIN_WITHIN = 0.1  # seconds, for a learner that was woken and still can't draw


class Waiters:
    """How many calls wait now, and for how long there has been at least one."""

    def __init__(self) -> None:
        self.count = 0
        self._seconds = self._changed = 0.0

    @property
    def seconds(self) -> float:
        return self._seconds + (time.monotonic() - self._changed if self.count else 0)

    @contextlib.contextmanager
    def waiting(self, bridge: float = 0) -> Iterator[None]:
        """If the last wait ended less than `bridge` seconds ago, the gap counts as waiting."""
        self._count_time(bridge)
        self.count += 1
        try:
            yield
        finally:
            self._count_time()
            self.count -= 1

    def _count_time(self, bridge: float = 0) -> None:
        now = time.monotonic()
        if self.count or now - self._changed < bridge:
            self._seconds += now - self._changed
        self._changed = now


class Waiting:
    def __init__(self, table: TableShard) -> None:
        self._table = table
        self.version = secrets.randbits(48)  # so that a restart is a change too
        self._draws: dict[asyncio.Future[None], str] = {}  # and why each waits
        self._starving: set[asyncio.Future[None]] = set()  # the draws that lack data
        self.actors, self.learners = Waiters(), Waiters()
        self._sampled_at_last_wait = 0
        self._queue = asyncio.Lock()  # only the first insert in it watches the ratio
        self._loosened = asyncio.Event()

    def _why_inserts_wait(self) -> str | None:
        ratio = self._table.spec.ratio
        if not ratio or self._starving:
            return None
        return ratio.why_inserts_wait(self._table.ledger.lead)

    async def wait_for_ratio(self) -> float:
        """Returns the seconds it took. The caller must insert before it awaits anything else."""
        if not self.actors.count and not self._why_inserts_wait():
            return 0
        start = time.perf_counter()
        with self.actors.waiting():
            async with self._queue:
                while self._why_inserts_wait():
                    self._loosened.clear()
                    await self._loosened.wait()
        return time.perf_counter() - start

    async def wait_for_change(self, version: int, lacks_data: bool, reason: str) -> None:
        woken_in_vain = self._sampled_at_last_wait == self._table.sampled
        self._sampled_at_last_wait = self._table.sampled
        with self.learners.waiting(bridge=_ASKS_AGAIN_WITHIN if woken_in_vain else 0):
            if version == self.version:
                await self._next_change(lacks_data, reason)

    async def _next_change(self, lacks_data: bool, reason: str) -> None:
        change = asyncio.get_running_loop().create_future()
        self._draws[change] = reason
        if lacks_data:
            self._starving.add(change)
            self._loosened.set()
        try:
            await change
        finally:
            self._draws.pop(change, None)
            self._starving.discard(change)

    def grew(self) -> None:
        """Wakes the draws. One that still lacks data waits again, and lets one more insert in."""
        self.version += 1
        for change in self._draws:
            if not change.done():
                change.set_result(None)
        self._draws.clear()
        self._starving.clear()

    def drew(self) -> None:
        self._loosened.set()

    def reasons(self) -> list[str]:
        """Who is waiting, and why."""
        reasons = collections.Counter(self._draws.values()).most_common(8)
        lines = [f"{some_wait(count, 'learner')}: {reason}" for reason, count in reasons]
        if self.actors.count and (why := self._why_inserts_wait()):
            lines.append(f"{some_wait(self.actors.count, 'actor')}: {why}")
        return lines


def some_wait(count: int, who: str) -> str:
    return f"1 {who} is waiting" if count == 1 else f"{count:,} {who}s are waiting"
