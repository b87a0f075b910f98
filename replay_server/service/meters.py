"""What a table measures about its requests. Each note costs a microsecond or so."""

import bisect
import contextlib
import time
from collections.abc import Iterator

import numpy as np

from replay_client.data.arrays import Array
from replay_client.wire import replay_pb2 as pb


def round_numbers(first: int, last: int) -> list[float]:
    """1, 2, 5, 10, 20... from 10 ** first to 10 ** last."""
    numbers = [float(f"{digit}e{power}") for power in range(first, last) for digit in (1, 2, 5)]
    return [*numbers, float(f"1e{last}")]


class Histogram:
    """prometheus_client's own takes a lock for each value, and can't take an array."""

    def __init__(self, bounds: list[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0.0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_all(self, values: Array, weights: Array) -> None:
        added = np.bincount(np.searchsorted(self._bounds, values), weights, len(self._counts))
        self._counts = (added + self._counts).tolist()
        self._sum += float(values @ weights)

    def message(self) -> pb.Histogram:
        return pb.Histogram(bounds=self._bounds, counts=self._counts, sum=self._sum)


class Waiters:
    """How many wait now, and for how long there has been at least one."""

    def __init__(self) -> None:
        self.count = 0
        self._seconds = self._changed = 0.0

    @contextlib.contextmanager
    def waiting(self, bridge: float = 0) -> Iterator[None]:
        """If the last wait ended less than `bridge` seconds ago, the gap counts as waiting."""
        self._settle(bridge)
        self.count += 1
        try:
            yield
        finally:
            self._settle()
            self.count -= 1

    def message(self) -> pb.Waiters:
        going_on = time.monotonic() - self._changed if self.count else 0
        return pb.Waiters(count=self.count, seconds=self._seconds + going_on)

    def _settle(self, bridge: float = 0) -> None:
        now = time.monotonic()
        if self.count or now - self._changed < bridge:
            self._seconds += now - self._changed
        self._changed = now
