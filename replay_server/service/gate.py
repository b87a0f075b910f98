"""Who waits on a table: draws for a change, and inserts for the ratio."""

import asyncio
import collections
import secrets

from replay_server.core.state import TableState
from replay_server.service.meters import Waiters

_ASKS_AGAIN_WITHIN = 0.1  # seconds, for a learner that was woken and still can't draw


class Gate:
    def __init__(self, state: TableState) -> None:
        self._state = state
        self.version = secrets.randbits(48)  # so that a restart is a change too
        self._draws: dict[asyncio.Future[None], str] = {}  # and why each waits
        self._starving: set[asyncio.Future[None]] = set()
        self.actors, self.learners = Waiters(), Waiters()
        self._sampled_at_last_wait = 0
        self._queue = asyncio.Lock()  # only its first insert watches the ratio
        self._loosened = asyncio.Event()

    @property
    def holds_inserts(self) -> bool:
        spec = self._state.spec
        too_far = spec.samples_per_insert > 0 and self._state.lead > spec.tolerance
        return too_far and not self._starving

    async def admit_insert(self) -> None:
        """The caller must insert before it awaits anything else."""
        if not self.actors.count and not self.holds_inserts:
            return
        with self.actors.waiting():
            async with self._queue:
                while self.holds_inserts:
                    self._loosened.clear()
                    await self._loosened.wait()

    async def wait_for_change(self, version: int, lacks_data: bool, reason: str) -> None:
        in_vain = self._sampled_at_last_wait == self._state.sampled
        self._sampled_at_last_wait = self._state.sampled
        with self.learners.waiting(bridge=_ASKS_AGAIN_WITHIN * in_vain):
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
        """Wakes the draws. Those that still lack data come back, and let one more insert in."""
        self.version += 1
        for change in self._draws:
            if not change.done():
                change.set_result(None)
        self._draws.clear()
        self._starving.clear()

    def drew(self) -> None:
        self._loosened.set()

    def waiting(self) -> list[str]:
        reasons = collections.Counter(self._draws.values()).most_common(8)
        lines = [f"{_some(count, 'learner')}: {reason}" for reason, count in reasons]
        if self.actors.count and self.holds_inserts:
            why = self._state.spec.why_inserts_wait(self._state.lead)
            lines.append(f"{_some(self.actors.count, 'actor')}: {why}")
        return lines


def _some(count: int, who: str) -> str:
    return f"1 {who} is waiting" if count == 1 else f"{count:,} {who}s are waiting"
