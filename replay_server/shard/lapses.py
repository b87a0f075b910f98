"""Notices the leases whose clients have not been heard for too long."""

import asyncio
import collections
import time
from collections.abc import Callable, Iterable

_LONGEST_TICK = 0.25  # seconds
_GRACE_AFTER_RESTART = 2.0  # seconds more, for clients to connect again


class Lapses:
    """Its clock stops while the shard is frozen or busy, since no client can be heard then."""

    def __init__(
        self,
        seconds: float,
        restored: Iterable[int],
        lapse: Callable[[list[int]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._seconds, self._lapse, self._clock = seconds, lapse, clock
        self._tick = min(seconds / 10, _LONGEST_TICK)
        self._heard = collections.OrderedDict.fromkeys(restored, _GRACE_AFTER_RESTART)
        self._now, self._read_at = 0.0, clock()
        self._timer: asyncio.TimerHandle | None = None
        self._keep_ticking()

    def heard(self, leases: Iterable[int]) -> None:
        now = self._advance()
        for lease in leases:
            self._heard[lease] = now
            self._heard.move_to_end(lease)
        self._keep_ticking()

    def restart(self, seconds: float) -> None:
        """With another length of lease, which clients must first connect again to learn."""
        self._seconds, self._tick = seconds, min(seconds / 10, _LONGEST_TICK)
        self._heard = collections.OrderedDict.fromkeys(self._heard, _GRACE_AFTER_RESTART)
        self._now, self._read_at = 0.0, self._clock()

    def forget(self, lease: int) -> None:
        self._heard.pop(lease, None)

    def check(self) -> None:
        """Runs by itself, several times in each lease."""
        now, lapsed = self._advance(), []
        in_grace = now <= _GRACE_AFTER_RESTART + self._seconds  # so the order may not hold yet
        for lease, heard in self._heard.items():
            if now - heard > self._seconds:
                lapsed.append(lease)
            elif not in_grace:
                break
        if lapsed:
            self._lapse(lapsed)

    def close(self) -> None:
        self._heard.clear()

    def _advance(self) -> float:
        before, self._read_at = self._read_at, self._clock()
        self._now += min(self._read_at - before, 2 * self._tick)
        return self._now

    def _keep_ticking(self) -> None:
        if self._heard and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._tick, self._ticked)

    def _ticked(self) -> None:
        self._timer = None
        self.check()
        self._keep_ticking()
