"""Time, CPU and memory of this process (the client) and of its children (the server)."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

_IDLE_SPAN, _IDLE_CPU = 0.05, 0.005  # seconds: under a tenth of a core counts as idle
_MOST_IDLE_SPANS = 60


@dataclass(frozen=True)
class Span:
    items: int
    seconds: float
    client_cpu: float
    server_cpu: float

    @property
    def rate(self) -> float:
        return self.items / self.seconds

    @property
    def client_us(self) -> float:
        return 1e6 * self.client_cpu / self.items

    @property
    def server_us(self) -> float:
        return 1e6 * self.server_cpu / self.items


class Meter:
    """Takes the children that exist when it is made to be the server."""

    def __init__(self) -> None:
        self.servers = psutil.Process().children(recursive=True)
        self.restart()

    def restart(self) -> None:
        self._start = self._clocks()

    def read(self, items: int) -> Span:
        return Span(
            items, *(now - then for now, then in zip(self._clocks(), self._start, strict=True))
        )

    def time(self, work: Callable[[], int], flush: Callable[[], None], seconds: float) -> Span:
        """Repeats `work`, which returns its number of items, and waits until all are confirmed."""
        self.restart()
        items, deadline = work(), time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            items += work()
        flush()
        return self.read(items)

    def wait_until_idle(self) -> None:
        """Gives prefetching and snapshots a few seconds to finish, and then restarts."""
        for _ in range(_MOST_IDLE_SPANS):
            self.restart()
            time.sleep(_IDLE_SPAN)
            span = self.read(items=0)
            if span.client_cpu + span.server_cpu < _IDLE_CPU:
                break
        self.restart()

    def resident_bytes(self) -> int:
        """Of the server or, where there is none, of this process."""
        return sum(process.memory_info().rss for process in self.servers or [psutil.Process()])

    def _clocks(self) -> tuple[float, float, float]:
        server_cpu = sum(sum(process.cpu_times()[:2]) for process in self.servers)
        return time.perf_counter(), time.process_time(), server_cpu
